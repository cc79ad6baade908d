"""Gets data and models in and out for plainkd's scripts. It computes no loss, picks no token and steps no optimizer.

1. Flags, ranks and the log       4. Loading and wrapping models      6. The cached forward pass for decoding
2. Rows, templates and batches    5. The parameter-efficient modes    7. The run's folder and its checkpoints
3. Scores against references
"""

from __future__ import annotations

import argparse
import copy
import csv
import fcntl
import glob
import gzip
import hashlib
import importlib.util
import inspect
import json
import math
import os
import re
import resource
import shutil
import signal
import string
import sys
import time
import unicodedata
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import cache, lru_cache, partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from types import SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, TextIO, TypeVar, get_args, get_origin, get_type_hints

import datasets
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from datasets.arrow_writer import ArrowWriter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from transformers.activations import NewGELUActivation
from transformers.integrations import hub_kernels
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

FORMAT_VERSION = 1  # of run folders, checkpoints and saved models

T = TypeVar("T")
Row = dict[str, Any]
Scores = dict[str, float]

# ======================================================================================================================
# 1. Flags, ranks and the log
# ======================================================================================================================


class Mistake(Exception):
    """Something for the user to put right. `launch` shows it once, with no traceback, and exits with status 2."""


@contextmanager
def _blame(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report a Mistake, or an error of the given kinds, as a Mistake about `what`."""
    kinds = (Mistake, *kinds)
    try:
        yield
    except kinds as error:
        text = str(error).strip().replace("the argument `trust_remote_code=True`", "--trust-remote-code")
        raise Mistake(f"{what}: {text[:800]}") from None


def flag(default: Any, help: str, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A dataclass field that is a flag. Numbers lie in [low, high]. A free flag may change when a run resumes."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "free": free})


def _flags(kind: type) -> dict[str, Mapping[str, Any]]:
    """What `flag` was told about each field. A subclass may change a default without repeating the rest."""
    declared = [f for parent in reversed(kind.__mro__[:-1]) for f in fields(parent)]
    return {f.name: f.metadata for f in declared if f.metadata}


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (see --help)")


def _help(text: str, default: Any) -> str:
    if default is MISSING:
        return f"{text} (required)"
    typed = " ".join(map(str, default)) if isinstance(default, tuple) else "off" if default is False else str(default)
    return text if "(default: " in text else f"{text} (default: {typed or 'none'})"


def parse_flags(kind: type[T], argv: Sequence[str] | None = None, description: str | None = None) -> T:
    """Fill a dataclass of flags from the command line."""
    parser = _Parser(description=description, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
    hints, flags = get_type_hints(kind), _flags(kind)
    for name, about in flags.items():
        hint, default, options = hints[name], getattr(kind, name, MISSING), dict[str, Any]()
        if type(None) in get_args(hint) or isinstance(hint, UnionType):
            hint = get_args(hint)[0]
        if get_origin(hint) is tuple:
            hint, options["nargs"] = get_args(hint)[0], "+" if ... in get_args(hint) else len(get_args(hint))
        if get_origin(hint) is Literal:
            options["choices"] = get_args(hint)
        else:
            options |= {"action": "store_true"} if hint is bool else {"type": hint}
        text = _help(about["help"], default).replace("%", "%%")
        parser.add_argument(_option(name), default=default, required=default is MISSING, help=text, **options)
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(parser.parse_args(argv)).items()}
    for name, value in values.items():
        low, high = flags[name]["low"], flags[name]["high"]
        for number in value if isinstance(value, tuple) else [value]:
            if type(number) in (int, float) and not (low <= number <= high and math.isfinite(number)):
                limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                raise Mistake(f"{_option(name)} is {number}, but must be {limit}")
    return kind(**values)


def launch(main: Callable[[T], None], kind: type[T]) -> None:
    """Join the other ranks, if torchrun started any, and run `main` on the command line's flags."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        if "RANK" in os.environ:
            _join_ranks()
        main(parse_flags(kind, description=sys.modules[main.__module__].__doc__))
    except Mistake as mistake:
        _stop(str(mistake), status=2)
    except (RuntimeError, MemoryError, OSError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            sys.exit(
                "error: out of memory. Lower --micro-batch-size or --eval-batch-size, or add --parallel fsdp or "
                "--activation-checkpointing, and the run resumes. In a new run, lower --batch-size, "
                "--max-prompt-length or --max-new-tokens, or use --tune lora."
            )
        if isinstance(error, OSError):
            sys.exit(f"error: {error}. What was saved before is whole, and the same command resumes the run.")
        raise
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _stop(message: str, status: int) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":  # Rank 0 almost surely stops too, and torchrun then ends this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)


_patient_group = None  # for waiting while a rank tokenises, downloads or saves


def _join_ranks(**options: Any) -> None:
    if torch.cuda.is_available():
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpus := torch.cuda.device_count()):
            raise Mistake(f"--nproc_per_node is over the {gpus} GPUs here. Lower it, or set CUDA_VISIBLE_DEVICES=''")
        torch.cuda.set_device(device())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"  # Python objects travel over gloo.
    seconds = float(os.environ.get("PLAINKD_TIMEOUT_SECONDS", 600))  # A collective that takes longer has hung.
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds), **options)
    global _patient_group
    _patient_group = dist.new_group(backend="gloo", timeout=timedelta(hours=12))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def sum_over_ranks(sums: Mapping[str, Any]) -> Scores:
    """Add up each named number over the ranks. A rank may lack a name."""
    parts = gather(dict(sums))
    return {name: sum(part.get(name, 0.0) for part in parts) for name in dict.fromkeys(chain(*parts))}


def token_means(sums: Mapping[str, Any]) -> Scores:
    """Each sum over all ranks, divided by the one named "tokens". With no tokens there is nothing to report."""
    totals = sum_over_ranks(sums)
    tokens = totals.pop("tokens", 0)
    return {name: total / tokens for name, total in totals.items() if tokens}


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 while the others wait. Every rank gets its result, or its Mistake."""
    result: list[Any] = [None]
    if rank() == 0:
        try:
            result = [work()]
        except Mistake as mistake:
            result = [mistake]
    if world_size() > 1:
        dist.broadcast_object_list(result, group=_patient_group)
    if isinstance(result[0], Mistake):
        raise result[0]
    return result[0]


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    if rank() == 0:
        tqdm.write(f"warning: {message}", file=sys.stderr)


# ======================================================================================================================
# 2. Rows, templates and batches
# ======================================================================================================================


@dataclass(kw_only=True)
class DataArgs:
    # The three sources are free because the rows themselves are hashed: data may move, but not change.
    train: tuple[str, ...] = flag((), "files, folders, globs or name[:config][:split] (default: a sample)", free=True)
    dev: str = flag("", "scored during training, to pick best/ (default: a slice held out of --train)", free=True)
    test: tuple[str, ...] = flag((), "scored once at the end, with best/ if there is one", free=True)
    train_limit: float | None = flag(None, "use only the first N rows; under 1, a share (default: all)", low=1e-9)
    eval_limit: float | None = flag(None, "the same for --dev and each --test (default: all)", low=1e-9)
    template: str = flag("auto", "the prompt: auto, alpaca, chat, cot, or a format string over the row's fields")
    target: str = flag("auto", "the answer: auto, or a format string over the row's fields")
    labels: tuple[str, ...] = flag((), "words for a target that is a class index or a boolean, such as: no yes")
    columns: tuple[str, ...] = flag((), "rename fields, each as NEW=OLD")
    max_prompt_length: int = flag(256, "token budget of a prompt", low=1)
    max_new_tokens: int = flag(256, "token budget of an answer, in training and in sampling", low=1)

    def __post_init__(self) -> None:
        for option, text in (("--template", self.template), ("--target", self.target)):
            with _blame(f"{option} {text!r}", ValueError):
                if text not in ("auto", "alpaca", "chat", "cot") and not _template_fields(text):
                    raise Mistake("give auto, alpaca, chat, cot, or a format string with a field, like '{question}'")
        if not all(re.fullmatch(r"[^=]+=.+", pair) for pair in self.columns):
            raise Mistake(f"--columns {' '.join(self.columns)}: write each as NEW=OLD")


_SUFFIXES = (*(kind + gz for kind in (".jsonl", ".json", ".csv", ".tsv") for gz in ("", ".gz")), ".parquet")
_MAX_ROW_CHARACTERS = 4_000_000
_ANSWER_FIELDS = {  # each layout's prompt field and its answer's names, in order of precedence
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response"),
    "question": ("answer_value", "answer"),
    "source": ("target",),
}
_GROUP_FIELDS = ("task_name", "category", "topic")
_HEADER_NAMES = {*_ANSWER_FIELDS, *chain(*_ANSWER_FIELDS.values()), "messages", "text", "query", "document", "pos"}
_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
COT_MARKER = "\nTherefore, the answer is: "


def _find_files(source: str) -> list[str]:
    """The files that a path, folder or glob stands for. Any other name is left for the Hub."""
    if Path(source).is_file():
        return [source]
    found = Path(source).iterdir() if Path(source).is_dir() else glob.glob(source, recursive=True)
    if files := sorted(str(path) for path in found if str(path).lower().endswith(_SUFFIXES)):
        return files
    if Path(source).exists() or source.lower().endswith(_SUFFIXES) or not re.fullmatch(r"\w[\w:.-]*/?[\w:.-]*", source):
        raise Mistake(f"{source}: no such data file. Give a path to files ending in {', '.join(_SUFFIXES)}")
    return [source]


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, _MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > _MAX_ROW_CHARACTERS:
            raise Mistake(f"line {number} is over the limit of {_MAX_ROW_CHARACTERS:,} characters a row; split it")
        yield line


def _read_json(file: TextIO) -> Iterator[tuple[str, Any]]:
    parse = partial(json.loads, parse_int=str, parse_float=str, parse_constant=lambda _: None)  # 1.50 stays "1.50"
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("["):  # one array, whatever the file is called
        yield from ((f"row {n}", row) for n, row in enumerate(parse(file.read()), 1))
        return
    for number, line in enumerate(_lines(file), 1):
        try:
            row = parse(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            advice = "give one object a line, or one array of objects"
            raise Mistake(f"line {number} is not JSON ({error.msg}, column {error.colno}); {advice}") from None
        lengths = {len(x) if isinstance(x, list) else 0 for x in row.values()} if isinstance(row, dict) else {0}
        if number == 1 and len(lengths) == 1 and max(lengths) > 1 and row.keys() & _ANSWER_FIELDS:
            raise Mistake("line 1 seems to hold whole columns; give one object for each row")
        yield f"line {number}", row


def _read_table(file: TextIO, separators: str, known: set[str]) -> Iterator[tuple[str, Any]]:
    """CSV or TSV. The header and the separator are those that give the most field names that we know."""
    csv.field_size_limit(_MAX_ROW_CHARACTERS)
    lines = _lines(file)
    top = list(islice(lines, 30))

    def names(place: int, separator: str) -> list[str]:
        return [cell.strip().lower() for cell in next(csv.reader([top[place]], delimiter=separator))]

    guesses = [(place, separator) for place, line in enumerate(top) if line.strip() for separator in separators]
    if not guesses:
        return
    first, separator = max(guesses, key=lambda guess: len(known & set(names(*guess))))
    header = names(first, separator)
    if not known & set(header):
        raise Mistake(f"no header names a field that we know; found {top[first].strip()[:200]!r}. See --columns")
    if len(set(named := list(filter(None, header)))) < len(named):
        raise Mistake(f"the header has a field twice: {header}; rename one")
    spaced = top[first].count(separator + " ") == len(header) - 1 > 0  # typed as `prompt, completion`
    reader = csv.reader(chain(top[first + 1 :], lines), delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        where = f"line {first + reader.line_num + 2}"
        with _blame(f"{where} has a stray or unclosed quote, or a huge cell", csv.Error):
            cells = next(reader, None)
        if cells is None:
            return
        if not "".join(cells).strip() or [cell.strip().lower() for cell in cells] == header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise Mistake(f"{where} has {len(cells)} cells, the header {len(header)}; quote cells with {separator!r}")
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise Mistake(f"{where} opens a quote that swallows the next rows; close it, or save as JSON Lines")
        yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _read_source(source: str, known: set[str], split: str) -> Iterator[tuple[str, Any]]:
    """Text files are read here, because `datasets` would retype them: NA to None, 007 to 7."""
    name = source.lower().removesuffix(".gz")
    if not Path(source).is_file():
        name, *parts = source.split(":")
        if parts and (len(parts) > 1 or parts[-1].startswith(("train", "valid", "dev", "test"))):
            split = parts.pop()
        with _blame("not a file or folder, nor a data set that the Hub could give", Exception):
            table = datasets.load_dataset(name, *parts, split=split)
        yield from ((f"row {n}", row) for n, row in enumerate(table, 1))
    elif name.endswith(".parquet"):
        table = datasets.IterableDataset.from_parquet(glob.escape(source))
        yield from ((f"row {n}", row) for n, row in enumerate(table, 1))
    elif name.endswith(_SUFFIXES):
        with (gzip.open if source.lower().endswith(".gz") else open)(source, "rt", encoding="utf-8-sig") as file:
            separators = "\t,;|" if name.endswith(".tsv") else ",;\t|"
            yield from _read_table(file, separators, known) if name.endswith("sv") else _read_json(file)
    else:
        raise Mistake(f"unknown kind of file. Its name must end in one of {', '.join(_SUFFIXES)}")


def _tidy_row(found: Any, renamed: dict[str, str]) -> Row:
    if not isinstance(found, dict):
        raise Mistake("this is not an object with named fields; see examples/prepare.py")
    row = {name.strip().lower(): value for name, value in found.items()}
    if len(row) < len(found):
        raise Mistake(f"a field stands twice among {list(found)}; rename one")
    if sum(len(str(value)) for value in row.values()) > _MAX_ROW_CHARACTERS:
        raise Mistake(f"this is over the limit of {_MAX_ROW_CHARACTERS:,} characters a row; split it")
    kept = {name: value for name, value in row.items() if name not in renamed}
    return kept | {new: row[old] for old, new in renamed.items() if old in row}


def read_rows(sources: Iterable[str], args: DataArgs, split: str = "train") -> Iterator[tuple[str, Row]]:
    """Each row that isn't blank, with lower-case field names, and where it stands."""
    renamed = {old.strip(): new.strip() for new, old in (pair.lower().split("=", 1) for pair in args.columns)}
    known = {*_HEADER_NAMES, *renamed, *_template_fields(args.template), *_template_fields(args.target)}
    for source in chain.from_iterable(map(_find_files, sources)):
        with _blame(source, OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error):
            try:
                for where, found in _read_source(source, known, split):
                    with _blame(where):
                        row = _tidy_row(found, renamed)
                    if any(value is not None and str(value).strip() for value in row.values()):
                        yield f"{source}, {where}", row
            except UnicodeDecodeError:
                raise Mistake("this is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8')") from None


def as_text(value: Any) -> str:
    """A field as text. A list of sentences is joined by spaces."""
    if isinstance(value, dict):
        raise Mistake(f"found the nested fields {list(value)} where text belongs; see --template")
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    with _blame("the text holds half of a character", UnicodeEncodeError):
        return text.encode().decode()


@cache
def _template_fields(template: str) -> list[str]:
    return [name.split("[")[0].strip().lower() for _, name, _, _ in string.Formatter().parse(template) if name]


def _look_up(name: str, row: Row) -> Any:
    """The value of a template's field, such as `question` or `choices[text][0]`."""
    first, *keys = name.replace("]", "").split("[")
    try:
        value = row[first.strip().lower()]
        for key in keys:
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise Mistake(f"--template or --target asks for {{{name}}}, but the fields are {list(row)}") from None
    return value


def fill_template(template: str, row: Row) -> str:
    """A format string over a row's fields. A typed \\n is a new line."""
    parts = string.Formatter().parse(template.replace("\\n", "\n"))
    return "".join(text + ("" if name is None else as_text(_look_up(name, row))) for text, name, _, _ in parts)


def _alpaca(instruction: str, context: str) -> str:
    head = _ALPACA.format(", paired with an input that provides further context" if context else "")
    middle = f"### Input:\n{context}\n\n" if context else ""
    return f"{head}\n\n### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def _turns(row: Row) -> list[Row]:
    """A conversation in OpenAI's or ShareGPT's layout, as role and content."""
    with _blame("a conversation is a list of turns with role and content", ValueError, LookupError, TypeError):
        found = row.get("messages") or row["conversations"]
        preamble = [as_text(row.get("system")), as_text(row.get("tools"))]
        system = "\n\n".join(text for text in preamble if text not in ("", "[]"))
        turns = [{"role": "system", "content": system}] if system else []
        for turn in json.loads(found) if isinstance(found, str) else found:
            turn = {name.strip().lower(): value for name, value in dict(turn).items()}
            role = as_text(turn.get("role") or turn["from"]).strip().lower()
            content = as_text(turn["content"] if "content" in turn else turn["value"]).strip()
            if _ROLES.get(role, role) not in ("system", "user", "assistant", "tool") or turn.get("tool_calls"):
                raise Mistake(f"can't read the turn by {role!r}; give text by system, user, assistant or tool")
            if as_text(turn.get("weight")) not in ("", "1"):
                raise Mistake("a turn has a `weight`, but every assistant turn carries loss here; remove it")
            turns.append({"role": _ROLES.get(role, role), "content": content})
    return turns


def _label_word(answer: str, labels: Sequence[str]) -> str:
    words = {"false": 0, "true": 1} | {name: i for i in range(len(labels)) for name in (str(i), f"{i}.0")}
    words |= {word.lower(): i for i, word in enumerate(labels) if word.lower() not in words and not word.isdigit()}
    if words.get(answer.strip().lower(), len(labels)) >= len(labels):
        raise Mistake(f"the target {answer[:50]!r} is not an index into --labels {' '.join(labels)}")
    return labels[words[answer.strip().lower()]]


def _layout(row: Row, args: DataArgs) -> str:
    """How to read a row: template, messages, text, cot, or the name of its prompt's field."""
    if _template_fields(args.template):
        return "template"
    if row.get("messages") or row.get("conversations"):
        return "messages"
    answered = [name for name, answers in _ANSWER_FIELDS.items() if name in row and row.keys() & answers]
    layout = next((name for name in (*answered, "text", *_ANSWER_FIELDS) if name in row), None)
    if layout is None:
        raise Mistake(
            f"found the fields {list(row)}, but no prompt, instruction, question, source, text or messages. "
            "Rename them with --columns NEW=OLD, or use --template and --target"
        )
    if layout == "text" and (args.labels or "text" not in (_template_fields(args.target) or ["text"])):
        raise Mistake("a row of `text` has no prompt for --target or --labels to answer; add --template '{text}'")
    has_value = "answer_value" in row or re.search(r"####[^\w\n]*\d[\d,.]*\s*$", str(row.get("answer")))
    return "cot" if layout == "question" and has_value else layout


def _prompt_of(row: Row, layout: str, args: DataArgs) -> Row:
    """Any layout's prompt as `prompt`, as `messages`, as `instruction` and `input`, or for plain text, as `text`."""
    if layout == "template":
        return {"prompt": fill_template(args.template, row)}
    if layout == "messages":
        return {"messages": _turns(row)}
    if layout == "text":
        return {"text": ""}
    question = as_text(row["question" if layout == "cot" else layout])
    context = as_text(row.get("input") or row.get("context")).strip()
    if not (question + context).strip():
        return {"prompt": ""}
    if args.template == "cot" or (args.template == "auto" and layout == "cot"):
        return {"prompt": f"Question:\n{question.strip()}\nAnswer reasoning:\n"}
    if args.template == "alpaca":
        return {"prompt": _alpaca(question, context)}
    if args.template == "chat" or layout in ("instruction", "question"):
        return {"instruction": question, "input": context}
    return {"prompt": question}


def _answer_names(layout: str, args: DataArgs) -> Sequence[str]:
    """The fields that may hold a layout's answer, the first one found being it."""
    if layout == "template":
        names = dict.fromkeys([*chain(*_ANSWER_FIELDS.values()), "label"])
        return [name for name in names if name not in _template_fields(args.template)]
    return _ANSWER_FIELDS.get("question" if layout == "cot" else layout, [layout])


def _standardise(row: Row, args: DataArgs, needs_answer: bool) -> tuple[Row, list[str]]:
    """A row's prompt in a standard form, with the fields that weigh, group or judge its answer; and its answers."""
    layout = _layout(row, args)
    standard = _prompt_of(row, layout, args)
    names = _template_fields(args.target) or _answer_names(layout, args)
    answer = next((row[name] for name in names if name in row), None)
    if layout == "messages":
        turns = standard["messages"]
        answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    elif not row.keys() & names:
        if needs_answer:
            raise Mistake(f"training needs an answer ({' or '.join(names)}), but found {list(row)}; see --target")
    elif _template_fields(args.target):
        lone = re.fullmatch(r"\{([^{}]+)\}", args.target)  # A lone field may be a list of references.
        answer = _look_up(lone[1], row) if lone else fill_template(args.target, row)
    elif layout == "cot":
        reasoning, _, value = as_text(answer).rpartition("####")
        reasoning, standard["value"] = (as_text(row.get("answer_cot")) or reasoning).strip(), value.strip()
        in_words = reasoning and "def solution(" not in reasoning
        answer = reasoning + COT_MARKER + standard["value"] if in_words else reasoning
    standard |= {name: as_text(row.get(name)) for name in (*_GROUP_FIELDS, "response_split") if as_text(row.get(name))}
    with _blame("the field `weights` must be a number", ValueError):
        standard["weights"] = float(as_text(row.get("weights")) or 1)
    answers = map(as_text, answer if isinstance(answer, list) and layout != "text" else [answer])
    return standard, [_label_word(text, args.labels) if args.labels else text for text in answers if text.strip()]


@dataclass
class Example:
    prompt: list[int]
    answer: list[int]  # with its end token, unless it was cut
    learned: list[int] = field(default_factory=list)  # places in the prompt that carry loss, such as earlier replies
    text: str = ""  # the prompt
    references: list[str] = field(default_factory=list)
    row: Row = field(default_factory=dict)  # the prompt's fields, and those that weigh, group or judge the answer
    place: int = 0  # in the step's global batch, or in the split being scored

    def with_answer(self, answer: list[int]) -> Example:
        return replace(self, answer=answer, learned=[])


@dataclass
class Encoder:
    """Turns a row into token ids. Prompt and answer are tokenised apart, so training and sampling see the same ids."""

    model: Model
    args: DataArgs
    needs_answer: bool = True  # to train on a row
    needs_prompt: bool = False  # refuse rows of plain text

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        """The row's example, or none if it is dropped. What was cut or dropped is counted in `notes`."""
        standard, answers = _standardise(row, self.args, training and self.needs_answer)
        example, end = self._prompt(standard)
        budget = self.args.max_new_tokens
        if answers:
            example.answer = self._ids(answers[0]) + ([] if row.get("unfinished") is True else [end])
        if "text" in standard:
            if self.needs_prompt:
                raise Mistake("a row of plain `text` has no prompt to answer; try --columns prompt=text")
            ids = self._ids((answers or [""])[0], special=True)
            ids += [end] * (ids[-1:] != [end])
            example.prompt, example.answer, budget = ids[:1], ids[1:], budget + self.args.max_prompt_length - 1
        else:
            example.references = [standard["value"]] if standard.get("value") else answers
        if not example.text.strip() and "text" not in standard:
            raise Mistake("the prompt is empty; fill it in or remove the row")
        if training and self.needs_answer and not example.answer and not example.learned:
            notes["dropped for an empty answer"] += 1
            return []
        if (extra := len(example.prompt) - self.args.max_prompt_length) > 0:
            if training and not self.model.seq2seq:
                notes[f"dropped for a prompt over --max-prompt-length {self.args.max_prompt_length}"] += 1
                return []
            notes["with the prompt shortened"] += 1
            head = self.args.max_prompt_length // 2  # The middle goes, so that the task and the closing cue stay.
            del example.prompt[head : head + extra]
            example.learned = [i if i < head else i - extra for i in example.learned if not head <= i <= head + extra]
        if len(example.answer) > budget:
            notes["with the answer cut"] += 1
            del example.answer[budget:]
        if not example.answer and not example.references:
            notes["with no answer"] += 1
        return [example]

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.model.tokenizer.encode(text, add_special_tokens=special)

    def _prompt(self, row: Row) -> tuple[Example, int]:
        """The example without its answer, and the token that is to end the answer."""
        tokenizer, end = self.model.tokenizer, self.model.tokenizer.eos_token_id
        turns = row.get("messages", [])
        if "instruction" in row and (tokenizer.chat_template or self.args.template == "chat"):
            turns = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
        if not turns:
            text = _alpaca(row["instruction"], row["input"]) if "instruction" in row else row.get("prompt", "")
            return Example(self._ids(text, special=True), [], text=text, row=row), end

        # A marker stands in for each earlier reply, to show where the template puts it.
        replies = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        marked = [turn | {"content": "\ue000\ue001"} if turn["role"] == "assistant" else turn for turn in turns]
        if tokenizer.chat_template:
            with _blame("the tokenizer's chat template refuses this conversation", Exception):
                frame = tokenizer.apply_chat_template(marked, tokenize=False, add_generation_prompt=True)
            end = self.model.end_of_turn
        else:
            frame = "".join(f"<|{turn['role']}|>\n{turn['content']}\n" for turn in marked) + "<|assistant|>\n"
            frame = frame.replace("\ue001", "\ue001" + tokenizer.eos_token)
        text, *gaps = frame.split("\ue000\ue001")
        if len(gaps) != len(replies):
            raise Mistake("the tokenizer's chat template leaves out or repeats a reply")
        ids, learned = self._ids(text, special=not tokenizer.chat_template), list[int]()
        for reply, gap in zip(replies, gaps, strict=True):
            reply_ids, gap_ids = self._ids(reply), self._ids(gap)
            closing = gap_ids.index(end) + 1 if end in gap_ids[:2] else 0  # Some templates put a space before it.
            learned += range(len(ids), len(ids) + len(reply_ids) + closing)
            ids, text = ids + reply_ids + gap_ids, text + reply + gap
        if self.model.seq2seq:
            ids, learned = self._ids(text, special=True), []
        return Example(ids, [], learned, text, row=row), end


@dataclass
class Split:
    """Examples in a memory-mapped file, which every rank reads."""

    table: datasets.Dataset
    order: np.ndarray  # which of the table's rows belong to this split
    digest: str

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        return Example(**json.loads(self.table[int(self.order[index])]["example"]) | {"place": index})

    def step_share(self, step: int, args: RunArgs) -> list[Example]:
        return [replace(self[index], place=place) for place, index in step_indices(len(self), step, args)]

    def shares(self, size: int, start: int = 0) -> Iterator[list[Example]]:
        """This rank's part of the split, at most `size` at a time. All ranks get as many lists, if need be empty."""
        firsts = range(start, len(self), size * world_size())
        for first in tqdm(firsts, unit="batch", leave=False, delay=5, disable=None if rank() == 0 else True):
            yield [self[i] for i in range(first + rank(), min(first + firsts.step, len(self)), world_size())]


@lru_cache(maxsize=1)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def step_indices(size: int, step: int, args: RunArgs) -> list[tuple[int, int]]:
    """This rank's part of a step, as (place in the global batch, index). Only the seed and the step decide it."""
    epoch, batch = divmod(step - 1, math.ceil(size / args.batch_size))
    order = range(size) if args.no_shuffle else _permutation(size, args.seed, epoch)
    chosen = map(int, order[batch * args.batch_size : (batch + 1) * args.batch_size])
    return list(enumerate(chosen))[rank() :: world_size()]


Encode = Callable[[Row, bool, Counter[str]], list[Example]]


def load_split(name: str, sources: Sequence[str], encode: Encode, args: DataArgs, scratch: Path) -> Split:
    """Tokenise rows once, on rank 0. `name` is train, dev or test; only training may drop rows."""
    limit = args.train_limit if name == "train" else args.eval_limit
    read = partial(read_rows, sources, args, "validation" if name == "dev" else name)

    def write() -> tuple[str, str]:
        count = limit and (int(limit) if limit >= 1 else math.ceil(limit * sum(1 for _ in read())))
        path = str(scratch / f"{len(os.listdir(scratch))}.arrow")
        digest, notes, kept = hashlib.sha256(), Counter[str](), 0
        features = datasets.Features({"example": datasets.Value("large_string"), "key": datasets.Value("int64")})
        with ArrowWriter(path=path, features=features, writer_batch_size=1000) as writer:
            for where, row in islice(read(), count or None):
                with _blame(where):
                    examples = encode(row, name == "train", notes)
                for example in examples:
                    prompt = example.row if example.text else [example.row, example.prompt]  # Templates may date it.
                    digest.update(json.dumps([prompt, example.references, example.answer]).encode())
                    key = example.row.get("query") or example.text or str(example.answer)
                    writer.write({"example": json.dumps(vars(example)), "key": zlib.crc32(key.encode())})
                    kept += 1
            writer.finalize()
        counts = ", ".join([f"{kept:,} kept", *(f"{number:,} {note}" for note, number in notes.items())])
        if not kept:
            raise Mistake(f"--{name} {' '.join(sources)} has no rows to use: {counts}")
        files = list(chain.from_iterable(map(_find_files, sources)))
        say(f"{name} rows ({' '.join(files[:5])}{' ...' * (len(files) > 5)}): {counts}")
        return path, digest.hexdigest()

    path, digest = on_rank_zero(write)
    with _blame("every node must see the same --out folder", FileNotFoundError):
        table = datasets.Dataset.from_file(path)
    gather(None)  # Rank 0 must not remove the file before all have it open.
    return Split(table, np.arange(len(table)), digest)


def _hold_out(split: Split, limit: float | None) -> tuple[Split, Split | None]:
    """Set aside a twentieth of the different prompts (or queries), at most 100, the same ones for every seed."""
    keys = split.table.data.column("key").to_numpy()
    different = np.unique(keys)
    if len(different) < 10:
        say("Too few rows to hold any out, so there will be no dev scores and no best/. Give --dev for them.")
        return split, None
    held = np.isin(keys, different[: min(100, math.ceil(len(different) / 20))])
    say(f"No --dev: {held.sum():,} rows are held out of --train.")
    count = limit and (int(limit) if limit >= 1 else math.ceil(limit * held.sum()))
    return replace(split, order=split.order[~held]), replace(split, order=split.order[held][: count or None])


class Data(NamedTuple):
    train: Split  # empty with --steps 0
    dev: Split | None
    tests: dict[str, Split]


def load_data(args: Args, encode: Encode, scratch: Path, sample: str) -> Data:
    """Every split that the flags name. `sample` is the bundled file that stands in for --train."""
    load = partial(load_split, encode=encode, args=args, scratch=scratch)
    files = list(dict.fromkeys(chain.from_iterable(map(_find_files, args.test))))
    stems = [re.sub(r"\.(jsonl?|[ct]sv|parquet)(\.gz)?$", "", os.path.abspath(file), flags=re.I) for file in files]
    names = [Path(stem).name for stem in stems]
    taken = names + ["dev"] * bool(args.dev and os.path.abspath(args.dev) not in map(os.path.abspath, files))
    names = [f"{Path(s).parent.name}_{n}" if taken.count(n) > 1 else n for s, n in zip(stems, names, strict=True)]
    if len(set(names)) < len(names):
        raise Mistake(f"--test: two files would share a name in the results, among {names}; rename one")
    tests = {name: load("test", [file]) for name, file in zip(names, files, strict=True)}
    dev = load("dev", [args.dev]) if args.dev else None
    if args.steps == 0:
        nothing = Split(datasets.Dataset.from_dict({}), np.arange(0), "")
        return Data(nothing, None, ({"dev": dev} if dev else {}) | tests)
    if not args.train:
        say(f"No --train: using the bundled sample {sample}, which is model-written and only good for a trial.")
    train = load("train", args.train or [str(Path(__file__).parent / "examples" / sample)])
    if dev is None and args.eval_every != 0:
        train, dev = _hold_out(train, args.eval_limit)
    return Data(train, dev, tests)


def show_example(example: Example, tokenizer: Any) -> None:
    """Print an example as the model sees it. Most silent faults show here."""
    ids, learned = example.prompt + example.answer, set(example.learned)
    marks = [False, *(i >= len(example.prompt) or i in learned for i in range(len(ids))), False]
    edges = [0, *(i for i in range(len(ids) + 1) if marks[i] != marks[i + 1]), len(ids)]
    pieces = [repr(tokenizer.decode(ids[start:end]))[1:-1] for start, end in pairwise(edges)]
    text = "".join(f"⟦{piece}⟧" if i % 2 else piece for i, piece in enumerate(pieces))
    about = "example, with the tokens that carry loss in ⟦ ⟧" if any(marks) else "prompt, which the student will answer"
    say(f"The first {about}:\n  {text}")


class Batch:
    """Examples for one forward pass, and the N positions that are scored. These come from lengths, never from ids."""

    def __init__(self, examples: Sequence[Example], whole_prompt: bool = False) -> None:
        self.examples = examples or [Example([0], [])]  # A rank with nothing to do must still join every pass.
        scored = []
        for row, example in enumerate(self.examples):
            ids, learned = example.prompt + example.answer, set(example.learned)
            learned.update(range(len(example.prompt), len(ids)))
            scored += [(row, i - 1, ids[i], i in learned) for i in range(1, len(ids)) if whole_prompt or i in learned]
        table = torch.tensor(scored, dtype=torch.long, device=device()).view(-1, 4)
        self.row, self.column, self.labels = table[:, 0], table[:, 1], table[:, 2]  # [N] each
        self.in_answer = table[:, 3].bool()  # all true, unless the whole prompt is scored too
        self.answer_tokens = sum(position[3] for position in scored)


def split_in_step(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Lists of at most `size` items: as many lists on every rank, since the ranks run their passes together."""
    count = max(1, math.ceil(max(gather(len(items))) / size))
    return [items[i * size : (i + 1) * size] for i in range(count)]


def micro_batches(examples: Sequence[Example], size: int, whole_prompt: bool = False) -> list[Batch]:
    """Sorted by length, which leaves little padding to the models that can't pack their rows."""
    ordered = sorted(examples, key=lambda example: -len(example.prompt) - len(example.answer))
    return [Batch(part, whole_prompt) for part in split_in_step(ordered, size)]


# ======================================================================================================================
# 3. Scores against references
# ======================================================================================================================

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"


def words(text: str) -> list[str]:
    """Split at spaces; but Chinese, Japanese, Thai and their like, which have none, by character."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def _any_script_words(text: str) -> list[str]:
    return words("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower()))


@cache
def _rouge_scorer(kind: str, latin: bool) -> Any:
    from rouge_score import rouge_scorer, tokenize, tokenizers  # slow to import, and not every run scores text

    stemmer = SimpleNamespace(stem=lru_cache(2**18)(tokenizers.porter.PorterStemmer().stem))  # most of ROUGE's time
    split = partial(tokenize.tokenize, stemmer=stemmer) if latin else _any_script_words
    return rouge_scorer.RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def rouge(prediction: str, reference: str, kind: str = "rougeL") -> float:
    """rouge-score's F-measure. Its own tokenizer keeps only a-z and digits, so other scripts get one of ours."""
    letters = [c.isascii() or "LATIN" in unicodedata.name(c, "") for c in reference if c.isalpha()]
    return _rouge_scorer(kind, 2 * sum(letters) >= len(letters)).score(reference, prediction)[kind].fmeasure


def _f1(prediction: str, reference: str) -> float:
    ours, theirs = Counter(words(prediction)), Counter(words(reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _normalise(text: str) -> str:
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def score_text(prediction: str, references: Sequence[str], task: str = "") -> Scores:
    """Scores from 0 to 100 against the best reference. BiLD's MultiRC and ReCoRD have rules of their own."""
    if task.lower() in ("multirc", "record"):
        references = [part for reference in references for part in reference.split("★")]
    references = [reference.strip() for reference in references]
    right, f1s = prediction in references, [_f1(prediction, reference) for reference in references]
    if task.lower() == "multirc":
        lines = {line.strip() for line in prediction.splitlines() if line.strip()}
        right, f1s = lines == set(references), [_f1(prediction, " ".join(references))]
    elif task.lower() == "record" and not right:
        f1s = [sum(f1s) / len(f1s)]
    return {
        "rougeL": 100.0 * max(rouge(prediction, reference) for reference in references),
        "exact_match": 100.0 * (_normalise(prediction) in map(_normalise, references)),
        "accuracy": 100.0 * right,
        "f1": 100.0 * max(f1s),
    }


class Prediction(NamedTuple):
    place: int
    shown: Row  # with the scores, its line in the predictions file
    scores: Scores


def predict(example: Example, answer: Sequence[int], model: Model, seed: int) -> Prediction:
    """Decode an answer, and score it if the example has references."""
    marker = example.row.get("response_split")
    text, *references = (t.rpartition(marker)[2] if marker else t for t in (model.decode(answer), *example.references))
    final = text.rpartition(COT_MARKER.strip())[2] if example.row.get("value") else text  # Reasoning isn't scored.
    scores = score_text(final.strip(), references, example.row.get("task_name", "")) if references else {}
    shown = {"prompt": example.text, "prediction": text.strip(), "references": references, "seed": seed}
    shown |= {"value": final.strip()} if example.row.get("value") else {}
    shown |= {name: example.row[name] for name in _GROUP_FIELDS if name in example.row}
    return Prediction(example.place, shown, scores | {"length": sum(token not in model.stop_ids for token in answer)})


def gather_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Every rank's predictions, in the file's order."""
    return sorted(chain(*gather(predictions)), key=lambda prediction: prediction.place)


def mean_scores(predictions: Sequence[Prediction]) -> Scores:
    """Means over rows and seeds: overall, and per group under names like `rougeL/category/open_qa`."""
    values = defaultdict(list)
    for _, shown, scores in predictions:
        for group in ("", *(f"/{name}/{shown[name]}" for name in _GROUP_FIELDS if name in shown)):
            for name, value in scores.items():
                values[name + group].append(value)
    return {name: math.fsum(numbers) / len(numbers) for name, numbers in sorted(values.items())}


# ======================================================================================================================
# 4. Loading and wrapping models
# ======================================================================================================================


@dataclass(kw_only=True)
class ModelArgs:
    tokenizer: str = flag("", "Hub name or folder (default: the model's own)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "of the computation; auto is bf16 where native")
    dropout: float | None = flag(None, "overrides every dropout of the trained model (default: its own)", high=1)
    parallel: Literal["ddp", "fsdp"] = flag("ddp", "fsdp shards the models and the optimizer", free=True)
    cpu_offload: bool = flag(False, "with fsdp on GPUs, keep the shards in main memory", free=True)
    activation_checkpointing: bool = flag(False, "recompute each layer in the backward pass, to save memory", free=True)
    compile: bool = flag(False, "torch.compile each layer for training", free=True)
    trust_remote_code: bool = flag(False, "run the code in a model's repository", free=True)


def _compute_dtype(name: str) -> torch.dtype:
    if name == "auto" and torch.cuda.is_available():
        name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    elif name == "auto":
        name = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name]


def _autocast(weights_on: torch.device, dtype: torch.dtype) -> Any:
    return torch.autocast(weights_on.type, dtype) if dtype.itemsize == 2 else nullcontext()


def _linear(linear: Any, x: Tensor) -> Tensor:
    """A linear layer's output. For a few rows on an x86 CPU, torch's own x @ W.T takes up to four times as long."""
    plain = x.is_cpu and x.dtype == linear.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    rows, matrix = x.shape[:-1].numel(), _matrix(linear)
    if not plain or not 0 < rows <= 64 or not torch.backends.mkl.is_available() or torch.is_grad_enabled():
        return type(linear).forward(linear, x)
    if 1 < rows <= 8 and matrix.numel() <= 2**21 and matrix.is_contiguous():  # too little work to pay oneDNN's set-up
        y = (matrix @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if linear.bias is None else y + linear.bias
    return torch.ops.mkldnn._linear_pointwise(x, matrix, linear.bias, "none", [], "")  # oneDNN, in place of MKL


def _pad(rows: Sequence[list[int]], on: torch.device, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, [B, L] each. The padding repeats a token of the row, so no pad token is needed."""
    width = max(map(len, rows))
    ids = [row[-1:] * (width - len(row)) + row if left else row + row[-1:] * (width - len(row)) for row in rows]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(ids, device=on), (mask.flip(1) if left else mask).long().to(on)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Row) -> Tensor:
    """[B, heads, Q, D] over [B, key heads, K, D] -> [B, Q, heads, D]. With no mask it is causal."""
    scale, dropout, cap = options.get("scaling") or q.shape[-1] ** -0.5, options["dropout"], options.get("softcap")
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale).transpose(1, 2)
    scores = (q @ k.mT * scale / cap).tanh() * cap
    mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if mask is None else mask
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (F.dropout(scores.float().softmax(-1), dropout).to(v.dtype) @ v).transpose(1, 2)


class _PackedRows:
    """Rows laid end to end with no padding, as a batch of one. Each attends only to itself.

    Rows that begin alike, under one template or soft prompt, may `share` that beginning, and the model reads it once.
    """

    def __init__(self, rows: Sequence[list[int]], on: torch.device, share: bool = True) -> None:
        self.lengths = [len(row) for row in rows]
        self.starts = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=on)
        self.ids = torch.tensor([list(chain(*rows))], device=on)
        self.positions = torch.cat([torch.arange(length) for length in self.lengths])[None].to(on)
        self.indices = self._firsts = torch.arange(sum(self.lengths), device=on)
        if share:
            known: dict[tuple[int, int], int] = {}  # a token's index in the batch, by the index before it and its id
            indices = []
            for row in rows:
                index = -1
                for token in row:
                    indices.append(index := known.setdefault((index, token), len(known)))
            self.indices = torch.tensor(indices, device=on)  # of each of the rows' tokens, in the batch
            self._firsts = torch.tensor(np.unique(indices, return_index=True)[1], device=on)  # each one's first copy
            self.ids, self.positions = self.ids[:, self._firsts], self.positions[:, self._firsts]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        if len(self._firsts) == len(self.indices):
            return self._attend_by_row(q, k, v, options)
        return self._attend_by_row(self._spread(q), self._spread(k), self._spread(v), options)[:, self._firsts]

    def _spread(self, x: Tensor) -> Tensor:
        """Give each row its copy of the shared tokens. Their gradients add up in fp32, and on a CPU in fixed order."""
        tokens = (x.float() if x.requires_grad else x).transpose(1, 2)
        return tokens.index_select(1, self.indices).transpose(1, 2).to(x.dtype)

    def _attend_by_row(self, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        window, longest = options.get("sliding_window") or math.inf, max(self.lengths)
        plain = not options["dropout"] and not options.get("softcap") and window >= longest
        plain = plain and q.shape[3] == v.shape[3] and q.shape[3] in range(8, 257, 8)  # what flash attention takes
        if plain and q.is_cuda and v.dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0):
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
            q, k, v = (x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))  # [tokens, heads, D]
            causal: Row = {"scale": options.get("scaling"), "window_size": (-1, 0)}
            out: Any = varlen_attn(q, k, v, self.starts, self.starts, longest, longest, **causal)
            return out[None]
        outputs = []
        for row_q, row_k, row_v in zip(*(x.split(self.lengths, 2) for x in (q, k, v)), strict=True):
            mask, length = None, row_q.shape[2]
            if length > window:
                mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - int(window))
            outputs.append(_attention(row_q, row_k, row_v, mask, options))
        return torch.cat(outputs, 1)


def _attend_by_layout(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: None, **options: Any) -> Any:
    """What transformers calls for attention on the fast path. `layout` is packed rows, or the decoder's cache."""
    hidden_window = "sliding_window" not in options and getattr(layer.config, "sliding_window", None)
    if hidden_window or options.get("s_aux") is not None:  # A few tokens would not show these, so refuse them.
        raise NotImplementedError("attention sinks, or a window that only the mask knows of")
    return options["layout"].attend(layer, q, k, v, {"dropout": 0.0} | options).contiguous(), None


transformers.AttentionInterface.register("plainkd_packed", _attend_by_layout)


class _Network(nn.Module):
    """A transformers model and its tuning, cut in two before the output head. This is what DDP and FSDP wrap."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self.hf, self.seq2seq = hf, hf.config.is_encoder_decoder
        self.tuning = nn.ModuleList()
        self.soft_prompts = nn.ParameterDict()  # of --tune prompt: "input", and perhaps "decoder"
        self.packed = self.split_head = False  # the fast paths, until _choose_paths has tried them
        self.decoder: type[Decoder] = Decoder
        self.has_dropout = True

    @property
    def device(self) -> torch.device:
        return self.hf.get_input_embeddings().weight.device

    def use_attention(self, name: str) -> None:
        for module in self.hf.modules():
            if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
                module.config._attn_implementation = name

    def soft_prompt(self, prefix: Tensor | None = None, side: str = "") -> tuple[Tensor | None, list[int]]:
        """The vectors that go before a row, and the ids -1, -2, ... that stand for them in it."""
        own = self.soft_prompts.get(side or ("decoder" if self.seq2seq else "input"))
        vectors = own if prefix is None else prefix if own is None else torch.cat([prefix, own])
        return vectors, [] if vectors is None else list(range(-1, -1 - len(vectors), -1))

    @contextmanager
    def _embedding(self, stack: Any, ids: Tensor, vectors: Tensor | None) -> Iterator[Tensor]:
        """Put the vectors in place of the negative ids' embeddings, whatever the model does with those next."""

        def replace_rows(_: nn.Module, __: Any, embedded: Tensor) -> Tensor | None:
            if vectors is None:
                return None
            return F.embedding((-1 - ids).clamp(min=0), vectors).to(embedded.dtype).where(ids[..., None] < 0, embedded)

        with stack.get_input_embeddings().register_forward_hook(replace_rows):
            yield ids.clamp(min=0)

    def context(self, example: Example) -> list[int]:
        """What the decoder reads before the answer."""
        return [self.hf.config.decoder_start_token_id] if self.seq2seq else example.prompt

    def encode(self, examples: Sequence[Example]) -> Row:
        """What an encoder-decoder's decoder needs of the prompts."""
        if not self.seq2seq:
            return {}
        vectors, lead = self.soft_prompt(side="input")
        ids, mask = _pad([lead + example.prompt for example in examples], self.device)
        with self._embedding(self.hf.get_encoder(), ids, vectors) as ids:
            return {
                "encoder_outputs": self.hf.get_encoder()(input_ids=ids, attention_mask=mask),
                "attention_mask": mask,
            }

    def run(self, ids: Tensor, vectors: Tensor | None = None, **inputs: Any) -> tuple[Tensor, Any]:
        """What the output head would read, [B, L, D], and the model's own output."""
        caught = []

        def catch(_: nn.Module, hidden: tuple[Tensor]) -> Tensor:
            caught.append(hidden[0])
            return hidden[0][:, :0]  # The head gets no positions, and so costs nothing.

        skip_head = self.linear_head.register_forward_pre_hook(catch) if self.linear_head else None
        stack, name = (self.hf.get_decoder(), "decoder_input_ids") if self.seq2seq else (self.hf, "input_ids")
        with skip_head or nullcontext(), self._embedding(stack, ids, vectors) as ids:
            output = self.hf(**{name: ids, "use_cache": False} | inputs)
        return caught[0] if self.split_head else output.logits, output

    def forward(self, batch: Batch, prefix: Tensor | None = None) -> Tensor:
        """Hidden states at the batch's scored positions, [N, D]."""
        vectors, lead = self.soft_prompt(prefix)
        rows = [lead + self.context(example) + example.answer[:-1] for example in batch.examples]
        on = self.device
        row, column = batch.row.to(on), batch.column.to(on) + len(lead)
        if self.packed:
            alike = not (self.training and self.has_dropout)  # Under dropout, each row draws masks of its own.
            layout = _PackedRows(rows, on, share=alike)
            hidden, _ = self.run(layout.ids, vectors, position_ids=layout.positions, layout=layout)
            return hidden[0].index_select(0, layout.indices[layout.starts[row] + column])
        if self.seq2seq:
            column = column - torch.tensor([len(example.prompt) - 1 for example in batch.examples], device=on)[row]
        hidden, _ = self.run(_pad(rows, on)[0], vectors, **self.encode(batch.examples))  # Causal, so no mask.
        return hidden[row, column]

    @property
    def linear_head(self) -> nn.Linear | None:
        """None on the general path, where `forward` gives the model's own logits in place of hidden states."""
        return self.hf.get_output_embeddings() if self.split_head else None

    def head(self, hidden: Tensor) -> Tensor:
        return self.after_head(self.linear_head(hidden)) if self.linear_head else hidden

    def after_head(self, logits: Tensor) -> Tensor:
        """What some models do to their logits: BART adds a bias, Cohere and Granite scale, Gemma 2 caps."""
        config = self.hf.config.get_text_config()
        if hasattr(self.hf, "final_logits_bias"):
            logits = logits + self.hf.final_logits_bias[0]
        if (scale := (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits


_PROBES = [Example([5, 3, 6], [4, 7, 5]), Example([5], [6, 3, 4])]  # They begin alike, to try sharing too.


def _agrees(attempt: Callable[[], Tensor], expected: Tensor, dtype: torch.dtype) -> bool:
    try:
        error = (attempt().float() - expected.float()).norm() / expected.float().norm()
    except Exception:  # A model can refuse a path in any way at all.
        return False
    return bool(error < (0.05 if dtype.itemsize == 2 else 1e-3))


def _decode_probes(net: _Network, kind: type[Decoder]) -> Tensor:
    decoder, tokens = kind(net, _PROBES, 3, None), torch.tensor([e.answer for e in _PROBES], device=net.device)
    return torch.stack([decoder.next_logits(x) for x in (None, tokens[:, 0], tokens[:, 1])], 1).flatten(0, 1)


@torch.no_grad()
def _choose_paths(net: _Network, dtype: torch.dtype) -> list[str]:
    """Turn on each fast path that agrees with the model's own forward pass on a few tokens. Returns the others."""
    own = torch.cat([net(Batch([example])) for example in _PROBES])  # [6, V], a row at a time
    agrees = partial(_agrees, expected=own, dtype=dtype)
    if not own.isfinite().all():
        raise Mistake(f"its logits are not finite in {dtype}; try --dtype bf16 or fp32")
    if not agrees(lambda: net(Batch([_PROBES[0].with_answer([4, 3, 3])]))[:1], expected=own[:1]):
        raise Mistake("it looks ahead at later tokens, so it is not a causal language model")
    if type(net.hf.get_output_embeddings()) is nn.Linear:  # Large logits show a soft cap that the model's might not.
        ramp = torch.linspace(-50, 50, own.shape[-1], device=net.device)
        with net.hf.get_output_embeddings().register_forward_hook(lambda _, __, out: ramp.expand_as(out).clone()):
            net.split_head = agrees(lambda: net.after_head(ramp), expected=net(Batch(_PROBES))[0])
    net.split_head = net.split_head and agrees(lambda: net.head(net(Batch(_PROBES))))

    attention, config = net.hf.config._attn_implementation, net.hf.config.get_text_config()
    usual_layers = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    if net.hf.is_backend_compatible() and usual_layers and not net.seq2seq and attention != "plainkd_prefix":
        net.packed = True
        net.use_attention("plainkd_packed")
        net.packed = agrees(lambda: net.head(net(Batch(_PROBES)))) and agrees(lambda: _decode_probes(net, _SlotDecoder))
        net.use_attention("plainkd_packed" if net.packed else attention)
    if net.packed:
        net.decoder = _SlotDecoder
    elif agrees(lambda: _decode_probes(net, _OwnCacheDecoder)):
        net.decoder = _OwnCacheDecoder
    paths = {"packed rows": net.packed or net.seq2seq, "a chunked output head": net.split_head}
    return [name for name, works in (paths | {"a decoding cache": net.decoder is not Decoder}).items() if not works]


def _layers(module: nn.Module) -> list[nn.Module]:
    """The transformer's blocks: the members of its outermost lists."""
    return list(module) if isinstance(module, nn.ModuleList) else [x for c in module.children() for x in _layers(c)]


def _load_tokenizer(source: str, args: ModelArgs) -> tuple[Any, int]:
    """A tokenizer, and the special token with which its chat template closes a reply: for most, the end token."""
    with _blame(f"can't load a tokenizer from {source} (see --tokenizer)", Exception):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=args.trust_remote_code)
        if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Mistake("it is empty, or has no end token")
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else ""
    ids = tokenizer.encode(text.partition("\ue000")[2].strip(), add_special_tokens=False)[:1]
    return tokenizer, ids[0] if ids and not tokenizer.decode(ids, skip_special_tokens=True) else tokenizer.eos_token_id


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    raise FileNotFoundError(f"it would fetch and run {name} from the Hub; to allow that, add --trust-remote-code")


def _load_pretrained(name: str, config: Any, dtype: torch.dtype, args: ModelArgs) -> Any:
    kind: Any = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not args.trust_remote_code:  # Some layers fetch a kernel whatever `use_kernels` says, all through this function.
        hub_kernels.get_kernel_hub = _refuse_kernel  # type: ignore[assignment]
    options: Row = {"dtype": dtype, "trust_remote_code": args.trust_remote_code, "use_kernels": False}
    options |= {"attn_implementation": None, "experts_implementation": None}  # A config may name a kernel for these.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default one ignores the cap.
    with _blame("can't load the weights", Exception):
        hf, report = kind.from_pretrained(_base_of(name), output_loading_info=True, **options)
    if report["missing_keys"]:
        raise Mistake(f"it lacks a language model's weights, such as {sorted(report['missing_keys'])[0]}")
    try:
        hf.generation_config.validate(strict=True)
    except ValueError:  # We never use these settings, but transformers would refuse to save a model with them.
        hf.generation_config = transformers.GenerationConfig.from_model_config(hf.config)
    _merge_peft_adapter(hf, name)
    return hf


def _dropouts(net: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module that keeps a dropout rate, and under what name."""
    settings = ((module, key, value) for module in net.modules() for key, value in vars(module).items())
    return [(m, key) for m, key, value in settings if type(value) in (int, float) and re.search("dropout|^p$", key)]


def _adjust_layers(hf: nn.Module, dropout: float | None) -> None:
    """Change the modules and not the config, so that a saved model keeps its own settings."""
    for module, key in _dropouts(hf) if dropout is not None else ():
        setattr(module, key, dropout)
    for module in hf.modules():
        for key, value in [*vars(module).items(), *module.named_children()]:
            if isinstance(value, NewGELUActivation):
                setattr(module, key, nn.GELU("tanh"))  # the same function, in one kernel
            elif key == "layerdrop":
                setattr(module, key, 0.0)  # Ranks that skip different layers would wait for each other forever.


class Logits(NamedTuple):
    """Logits that haven't been computed yet, since N x vocabulary is too much to hold. See `chunked`."""

    hidden: Tensor  # [N, D]
    model: Model


class Model:
    """A language model, however it is tuned and distributed. Making one checks it; `load` then reads the weights."""

    def __init__(
        self, name: str, args: Args, *, trained: bool = True, seq2seq: bool = False, prefix_length: int = 0
    ) -> None:
        self.name, self.args, self.trained, self.seq2seq = name, args, trained, seq2seq
        self.dtype = _compute_dtype(args.dtype)
        self.width: int | None = None  # where logits are cut, so that two models' agree in shape
        with _blame(f"can't load the model {name}", Exception):
            base = _base_of(name)
            self.config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=args.trust_remote_code)
        own = name if Path(name, "tokenizer_config.json").exists() else base
        self.tokenizer, self.end_of_turn = _load_tokenizer(args.tokenizer or own, args)
        if args.tokenizer and not trained:  # A teacher whose own ids differ keeps them, so that the difference shows.
            with suppress(Mistake):
                tokenizer, end = _load_tokenizer(own, args)
                if not self.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
                    self.tokenizer, self.end_of_turn = tokenizer, end
        self.stop_ids: list[int] = sorted({self.tokenizer.eos_token_id, self.end_of_turn})
        with _blame(name):
            self._check(prefix_length)

    def _check(self, prefix_length: int) -> None:
        args, config = self.args, self.config.get_text_config()
        if self.config.is_encoder_decoder and not self.seq2seq:
            raise Mistake("this script trains decoder-only models. For an encoder-decoder use seq2seq_ft.py")
        if self.seq2seq and not self.config.is_encoder_decoder:
            raise Mistake("this script trains encoder-decoders, such as T5. For a decoder-only model use sft.py")
        if args.cpu_offload and args.parallel != "fsdp":
            raise Mistake("--cpu-offload needs --parallel fsdp")
        if len(self.tokenizer) > config.vocab_size:
            raise Mistake(f"the tokenizer has {len(self.tokenizer)} tokens, the model only {config.vocab_size}")
        stored = _stored_tuning(self.name)
        if stored and self.trained and args.tune not in ("full", stored.tune):
            raise Mistake(f"it was tuned with --tune {stored.tune}. Go on in that mode, or with --tune full")
        self._tuning: TuneArgs = stored or (args if self.trained else TuneArgs())
        soft = prefix_length + (self._tuning.tune == "prompt") * (self._tuning.tune_size or _SIZES["prompt"])
        prompt, answer = args.max_prompt_length + soft, args.max_new_tokens + self._tuning.tune_decoder_size
        needed = max(prompt, answer) if self.seq2seq else prompt + answer
        if needed > (limit := getattr(config, "max_position_embeddings", None) or math.inf):
            raise Mistake(
                f"--max-prompt-length {args.max_prompt_length}, --max-new-tokens {args.max_new_tokens} and {soft} "
                f"soft tokens need {needed} positions, but the model has {limit}. Lower one of them"
            )

    def decode(self, answer: Sequence[int]) -> str:
        ids = [token for token in answer if token not in self.stop_ids]
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def single_token(self, word: str, option: str) -> int:
        """The id of a word that the flag `option` needs to be one token."""
        ids = self.tokenizer.encode(word, add_special_tokens=False)
        if len(ids) != 1 or ids[0] == self.tokenizer.unk_token_id:
            pieces = self.tokenizer.convert_ids_to_tokens(ids)
            raise Mistake(f"{option}: {word!r} must be one token of {self.name}, but is {pieces}; choose another word")
        return ids[0]

    def load(self, folder: Path | None = None) -> None:
        """Read the weights and distribute them. Given a `folder` that `save` wrote, read that one, only to score."""
        name, trained = (str(folder), False) if folder else (self.name, self.trained)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and ours keep changing.
        self._sharded = self.args.parallel == "fsdp"
        if self._sharded and not dist.is_initialized():
            _join_ranks(store=dist.HashStore(), rank=0, world_size=1)
        with _blame(name):
            net = self._receive(name, trained) if self._sharded else self._build(name, trained, device())
        for layer in _layers(net.hf):
            if self.args.activation_checkpointing:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
            if self.args.compile:
                layer.forward = torch.compile(layer.forward, dynamic=True)
        self._try_graph = net.packed and device().type == "cuda"
        self._net, self._wrapped, self._all_weights = net, net, dict(net.named_parameters())
        self.weights = {key: weight for key, weight in self._all_weights.items() if weight.requires_grad}
        if world_size() > 1:
            dist.barrier(_patient_group)
        if trained and not self._sharded and world_size() > 1:
            self._wrapped = DistributedDataParallel(net, gradient_as_bucket_view=True)  # type: ignore[assignment]
            # DDP lays out its buckets anew after one pass. Spend it now, so that a resumed step sums in the same order.
            chunked(lambda logits: {"loss": logits.sum(-1)}, self(Batch([])))["loss"].backward()
            net.zero_grad()

    def _build(self, name: str, trained: bool, on: torch.device) -> _Network:
        args, stored = self.args, _stored_tuning(name)
        tuning = stored or (args if trained else TuneArgs())
        whole = trained and args.tune == "full"
        hf = _load_pretrained(name, self.config, torch.float32 if trained else self.dtype, args)
        _adjust_layers(hf, args.dropout if trained else None)
        net = _Network(hf.requires_grad_(whole))
        torch.manual_seed(args.seed)
        with _blame(f"--tune {tuning.tune}"):
            _tune(net, tuning, self.tokenizer)
        net.has_dropout = any(getattr(module, key) for module, key in _dropouts(net))
        if stored:
            net.load_state_dict(load_file(Path(name, "tuning.safetensors")), strict=False)
        for key, weight in net.named_parameters():
            weight.requires_grad &= trained and (key.startswith("hf.") or not whole)
            if not weight.requires_grad and weight.ndim > 1:
                weight.data = weight.data.to(self.dtype)
        with _autocast(on, self.dtype):
            if missed := _choose_paths(net.to(on).eval(), self.dtype):
                say(f"{name} takes the general path, without {' or '.join(missed)}: same results, but slower.")
        total = sum(weight.numel() for weight in net.parameters())
        count = sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
        share = f"{count:,} trainable ({count / total:.3%})" if trained else "frozen"
        say(f"{name}: {total:,} parameters, {share}; {str(self.dtype)[6:]} on {world_size()} x {device().type}")
        # The model's structure with no weights in it, for `_plain_copy` to fill.
        self._shell = copy.deepcopy(net, {id(w): nn.Parameter(w.new_empty(0), False) for w in net.parameters()})
        for linear in self._shell.hf.modules():
            if type(linear) in (nn.Linear, Conv1D):
                linear.forward = partial(_linear, linear)
        return net

    def _receive(self, name: str, trained: bool) -> _Network:
        """FSDP: only rank 0 reads the model. It sends a layer at a time, of which each rank keeps its shard."""
        built = []

        def describe() -> tuple[_Network, list[tuple[torch.Size, bool]]]:
            built.append(self._build(name, trained, torch.device("cpu")))
            return self._shell, [(weight.shape, weight.requires_grad) for weight in built[0].parameters()]

        self._shell, shapes = on_rank_zero(describe)
        net = built[0] if built else copy.deepcopy(self._shell)
        pending = {id(weight): shape for weight, shape in zip(net.parameters(), shapes, strict=True)}
        offload = CPUOffloadPolicy(torch.cuda.is_available()) if self.args.cpu_offload else OffloadPolicy()
        options: Row = {"mesh": dist.device_mesh.init_device_mesh(device().type, (world_size(),))}
        if self.dtype != torch.float32:  # Otherwise autocast would keep a whole copy of each layer for the backward.
            options["mp_policy"] = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for block in (*_layers(net.hf), net):
            for weight in (weight for weight in block.parameters() if not isinstance(weight, DTensor)):
                shape, weight.requires_grad = pending[id(weight)]
                weight.data = (weight.data if built else weight.new_empty(shape)).to(device()).contiguous()
                dist.broadcast(weight.data, 0)
            # The root keeps the embedding and the head, which `chunked` needs after the forward pass has returned.
            fully_shard(block, reshard_after_forward=block is not net, offload_policy=offload, **options)
        return net

    def __call__(self, batch: Batch, prefix: Tensor | None = None, dropout: bool = False) -> Logits:
        """Logits at the batch's scored positions. `prefix`, [m, D], goes before every row's input embeddings."""
        if self._net.training != dropout:
            self._net.train(dropout)
        with _autocast(device(), self.dtype):
            return Logits((self._wrapped if torch.is_grad_enabled() else self._net)(batch, prefix), self)

    def head(self, hidden: Tensor) -> Tensor:
        """All the logits of a few positions, computed in float32: [n, D] -> [n, V]. For many, use `chunked`."""
        if linear := self._net.linear_head:
            bias = None if linear.bias is None else linear.bias.float()
            hidden = F.linear(hidden.float(), linear.weight.float(), bias)
        return self._logits(hidden)

    def _project(self, hidden: Tensor) -> Tensor:
        with torch.no_grad(), _autocast(device(), self.dtype):
            return _linear(self._net.linear_head, hidden.detach()) if self._net.linear_head else hidden.detach()

    def _logits(self, raw: Tensor) -> Tensor:
        logits = self._net.after_head(raw.float()) if self._net.split_head else raw.float()
        return logits if self.width is None else logits[:, : self.width]

    def accumulate(self, batches: Sequence[T]) -> Iterator[T]:
        """Go through a step's micro-batches, after which the gradients are averaged over the ranks."""
        for i, batch in enumerate(batches, 1):
            wait = isinstance(self._wrapped, DistributedDataParallel) and i < len(batches)
            with self._wrapped.no_sync() if wait else nullcontext():  # type: ignore[operator]
                yield batch

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        """The input embeddings of some tokens, [len(ids), D]."""
        net: Any = self._net
        if self._sharded:
            net.unshard()
        return net.hf.get_input_embeddings()(torch.tensor(ids, device=device()))

    @contextmanager
    def _plain_copy(self, dtype: torch.dtype, on: torch.device, wanted: bool = True) -> Iterator[_Network]:
        """The model with whole weights and no wrappers. Weights that need no cast or gathering are shared."""
        try:
            for key, slot in self._shell.to(on).named_parameters():
                weight = self._all_weights[key].detach()
                if isinstance(weight, DTensor):
                    weight = DTensor.full_tensor(weight.to(device(), dtype))  # type: ignore[arg-type]
                if wanted:
                    slot.data = weight.to(on, dtype)
            yield self._shell
        finally:
            for slot in self._shell.parameters():
                slot.data = slot.new_empty(0)

    @contextmanager
    def decoder(self, examples: Sequence[Example], steps: int) -> Iterator[Decoder]:
        """A decoder for these prompts. All ranks must enter; after that none waits for another, even under FSDP."""
        with self._plain_copy(self.dtype, device()) as net, torch.no_grad():
            if self._try_graph:  # Not at load, where under FSDP no GPU has the whole model.
                self._try_graph, eager = False, _decode_probes(net, _SlotDecoder)
                if _agrees(lambda: _decode_probes(net, _GraphDecoder), eager, self.dtype):
                    net.decoder = _GraphDecoder
                else:
                    say(f"{self.name} decodes without a CUDA graph: same results, but slower.")
            yield net.decoder(net, examples, steps, self.width)

    def save(self, folder: Path) -> None:
        """Write the model so that transformers loads it, or if its tuning can't be merged, so that we do."""
        with self._plain_copy(torch.float32, torch.device("cpu"), wanted=rank() == 0) as net:
            if rank() == 0:
                self.tokenizer.save_pretrained(folder)
                _save_tuned(net, self._tuning, self.name, folder)


def tokenizer_difference(teacher: Model, student: Model) -> str | None:
    """The first of the student's tokens that has another id for the teacher, in words."""
    theirs = teacher.tokenizer.get_vocab()
    for token, index in sorted(student.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != index:
            return f"{token!r} is id {index} to the student and {theirs.get(token, 'unknown')} to the teacher"
    return None


def pair_models(teacher: Model, student: Model) -> None:
    """Make sure that a token id means the same to both, and let them agree on where logits and answers end."""
    if difference := tokenizer_difference(teacher, student):
        raise Mistake(
            f"the tokenizers of --teacher and --student differ, so their logits can't be compared: {difference}. "
            "Choose models that share one, or go through text with kd.py --seqkd"
        )
    if teacher.config.get_text_config().vocab_size != student.config.get_text_config().vocab_size:
        teacher.width = student.width = len(student.tokenizer)
    if teacher.stop_ids != student.stop_ids:
        warn(f"the teacher's end tokens are {teacher.stop_ids}, the student's {student.stop_ids}; answers stop on any")
    teacher.stop_ids = student.stop_ids = sorted({*teacher.stop_ids, *student.stop_ids})


_CHUNK_LOGITS = {"cpu": 3 * 2**20, "cuda": 2**26}  # how many logits of one model exist at a time


class _KnownGradient(torch.autograd.Function):
    """A value whose gradients with respect to some tensors have been worked out already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # The loss may outlive this pass, but these must not.
        return None, None, *(gradient.mul_(upstream) for gradient in gradients)


def chunked(function: Callable[..., dict[str, Tensor]], learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Sum `function(learner, *fixed)` over all positions, with only a chunk of the logits in memory at a time.

    `function` gets [n, V] for each Logits and [n] for each tensor, and returns named values per position.
    The one named "loss" carries gradient, to the learner alone. It is taken chunk by chunk, so no logits are kept.
    """
    hidden, model = learner
    head, learns = model._net.linear_head, hidden.requires_grad and torch.is_grad_enabled()
    inputs = [hidden, *(weight for weight in (head.parameters() if head else ()) if weight.requires_grad)]
    gradients = {x: torch.zeros_like(x, dtype=torch.float32) for x in inputs if learns}
    size = max(1, _CHUNK_LOGITS[device().type] // model.config.get_text_config().vocab_size)
    sums: dict[str, Any] = Counter()
    for start in range(0, max(1, len(hidden)), size):
        chunk = slice(start, start + size)
        others = [
            x.model._logits(x.model._project(x.hidden[chunk])) if isinstance(x, Logits) else x[chunk] for x in fixed
        ]
        raw = model._project(hidden[chunk])
        if raw.dtype == torch.float16:  # The loss scale comes later, and until then small gradients would vanish.
            raw = raw.float()
        raw.requires_grad_(learns)
        values = function(model._logits(raw), *others)
        sums.update({name: value.detach().sum() for name, value in values.items()})
        if learns:
            (gradient,) = torch.autograd.grad(values["loss"].sum(), raw)
            gradients[hidden][chunk] = _through_head(head, hidden[chunk], gradient, gradients) if head else gradient
    if learns:
        sums["loss"] = _KnownGradient.apply(sums["loss"], list(gradients.values()), *gradients)
    return dict(sums)


@torch.no_grad()
def _through_head(head: nn.Linear, hidden: Tensor, upstream: Tensor, gradients: dict[Tensor, Tensor]) -> Tensor:
    """A linear layer's backward pass, adding in place where autograd would make a new [V, D] for every chunk."""
    if head.weight in gradients and upstream.dtype == torch.float32:
        gradients[head.weight].addmm_(upstream.T, hidden.float())
    elif head.weight in gradients:
        gradients[head.weight] += upstream.T @ hidden.to(upstream.dtype)
    if head.bias in gradients:
        gradients[head.bias] += upstream.sum(0)
    return upstream @ head.weight.to(upstream.dtype)


# ======================================================================================================================
# 5. The parameter-efficient modes
# ======================================================================================================================

_Place = Literal["q", "k", "v", "o", "gate", "up", "down"]


@dataclass(kw_only=True)
class TuneArgs:
    tune: Literal["full", "lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"] = (
        flag("full", "which weights are trained")
    )
    tune_size: int | None = flag(None, "rank, length or bottleneck (default: by mode, see docs/tuning.md)", low=1)
    tune_alpha: float | None = flag(None, "lora: the update is scaled by alpha / rank (default: the rank)")
    tune_targets: tuple[_Place, ...] = flag(("q", "v"), "lora: the projections that get an update")
    tune_dropout: float = flag(0.0, "lora: dropout on the update's input", high=1)
    tune_init: str = flag("random", "prompt: the text whose embeddings it starts from, or random")
    tune_decoder_size: int = flag(0, "prompt: length of a second one, in an encoder-decoder's decoder")
    tune_bottleneck: int = flag(0, "prefix: hidden width of the network that makes it; 0 is a free table")
    tune_factors: int = flag(2, "compacter: the number of Kronecker products in a weight", low=1)


_SIZES = {"lora": 8, "prompt": 16, "prefix": 16, "adapter": 64}
_LINEAR_NAMES = {  # what the model families call each projection
    "q": "q_proj|q|c_attn|query_key_value",
    "k": "k_proj|k|c_attn|query_key_value",
    "v": "v_proj|v|c_attn|query_key_value",
    "o": "o_proj|out_proj|o|attn.c_proj|attention.dense|self_attn.dense",
    "gate": "gate_proj|wi_0",
    "up": "up_proj|c_fc|fc1|dense_h_to_4h|wi|wi_1",
    "down": "down_proj|mlp.c_proj|fc2|dense_4h_to_h|wo",
}


def _matrix(linear: Any) -> Tensor:
    """A view of the weight as [out, in]. GPT-2 stores it transposed."""
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def _set_matrix(linear: Any, matrix: Tensor) -> None:
    linear.weight.data = (matrix.T if isinstance(linear, Conv1D) else matrix).to(linear.weight.dtype).contiguous()


def _find(hf: Any, place: str, cross_attention: bool = True) -> list[tuple[str, Any, Tensor]]:
    """Every projection of one kind: its name, its layer, and which of the layer's outputs are its own."""
    found = []
    for name, linear in hf.named_modules():
        if not isinstance(linear, nn.Linear | Conv1D) or not re.search(rf"\d\.(.*\.)?({_LINEAR_NAMES[place]})$", name):
            continue
        outputs, (width, inputs) = torch.arange(len(_matrix(linear))), _matrix(linear).shape
        if name.endswith(("c_attn", "query_key_value")):  # Q, K and V fused: end to end in GPT-2, by head in GPT-NeoX
            if width != 3 * inputs:
                raise Mistake(f"can't tell queries, keys and values apart in {name}; use --tune full")
            heads = 1 if name.endswith("c_attn") else hf.config.num_attention_heads
            outputs = outputs.view(heads, 3, -1)[:, "qkv".index(place)].flatten()
        if cross_attention or not re.search("EncDecAttention|encoder_attn", name):
            found.append((name, linear, outputs))
    if not found:
        raise Mistake(f"{type(hf).__name__} has no {place!r} projections that we know; use another mode")
    return found


class _LoRA(nn.Module):
    """y + (alpha / r) B A dropout(x)"""

    outputs: Tensor

    def __init__(self, name: str, linear: Any, outputs: Tensor, rank: int, args: TuneArgs) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, _matrix(linear).shape
        self.scale, self.dropout = (args.tune_alpha or rank) / rank, nn.Dropout(args.tune_dropout)
        self.a = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(len(outputs), rank))
        self.register_buffer("outputs", outputs, persistent=False)
        linear.register_forward_hook(self._add)

    def whole_b(self) -> Tensor:
        return self.b.new_zeros(self.width, len(self.a)).index_copy(0, self.outputs, self.b)

    def _add(self, _: nn.Module, x: tuple[Tensor], y: Tensor) -> Tensor:
        return y + F.linear(F.linear(self.dropout(x[0]), self.a), self.scale * self.whole_b())

    def merge(self, linear: Any) -> None:
        _set_matrix(linear, _matrix(linear) + self.scale * self.whole_b() @ self.a)


class _IA3(nn.Module):
    """A learned factor on each of a layer's `outputs`, or with none given, on each of its inputs."""

    outputs: Tensor | None

    def __init__(self, name: str, linear: Any, outputs: Tensor | None) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, _matrix(linear).shape
        self.factors = nn.Parameter(torch.ones(inputs if outputs is None else len(outputs)))
        self.register_buffer("outputs", outputs, persistent=False)
        if outputs is None:
            linear.register_forward_pre_hook(self._scale_input)
        else:
            linear.register_forward_hook(self._scale_output)

    def _scale_input(self, _: nn.Module, x: tuple[Tensor]) -> Tensor:
        return (x[0] * self.factors).to(x[0].dtype)

    def _scale_output(self, _: Any, __: Any, y: Tensor) -> Tensor:
        assert self.outputs is not None
        return (y * self.factors.new_ones(self.width).index_copy(0, self.outputs, self.factors)).to(y.dtype)

    def merge(self, linear: Any) -> None:
        if self.outputs is None:
            return _set_matrix(linear, _matrix(linear) * self.factors)
        _set_matrix(linear, self._scale_output(None, None, _matrix(linear).T).T)
        if linear.bias is not None:
            linear.bias.data = self._scale_output(None, None, linear.bias.data)


class _Adapter(nn.Module):
    """y + scale * up(activation(down(x))), where y leaves the layer `after`, and x is y or else enters `beside`."""

    def __init__(self, network: nn.Module, after: nn.Module, beside: nn.Module | None = None, scale: int = 1) -> None:
        super().__init__()
        self.network, self.scale, self.waiting = network, scale, list[Tensor]()
        after.register_forward_hook(self._add)
        if beside is not None:
            beside.register_forward_pre_hook(self._remember)

    def _remember(self, _: nn.Module, x: tuple[Tensor]) -> None:
        self.waiting = [x[0]]

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.scale * self.network(self.waiting.pop() if self.waiting else y).to(y.dtype)


class _KroneckerLinear(nn.Module):
    """Compacter's layer, whose weight is the sum over i of A_i ⊗ u_i v_iᵀ. All layers share the A_i."""

    def __init__(self, inputs: int, outputs: int, shared: nn.Parameter) -> None:
        super().__init__()
        self.shared, n = shared, len(shared)
        self.u, self.v = (  # Xavier-uniform, each vector on its own
            nn.Parameter(torch.empty(n, size).uniform_(-1, 1) * math.sqrt(6 / (size + 1)))
            for size in (inputs // n, outputs // n)
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ torch.einsum("nab,ni,no->aibo", self.shared, self.u, self.v).reshape(x.shape[-1], -1) + self.bias


class _Bias(nn.Module):
    """BitFit's new bias, for a layer that has none."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(linear.out_features))
        linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype)


class _Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width))

    def forward(self, _: None) -> Tensor:
        return self.table


def _attend_with_prefix(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attention with learned keys and values in front. They are never cached, so checkpointing can't lose them."""
    bias = q.new_zeros(1, 1, 1, k.shape[2]) + sum(x for x in (mask, options.get("position_bias")) if x is not None)
    for prefix in getattr(layer, "tuned_prefix", ()):
        rows = prefix(None).unflatten(1, (2, k.shape[1], -1)).permute(1, 2, 0, 3)  # [2, heads, m, D]
        k, v = (
            torch.cat([new.to(x.dtype).expand(len(x), -1, -1, -1), x], 2) for new, x in zip(rows, (k, v), strict=True)
        )
        bias = F.pad(bias, (rows.shape[2], 0))
    return _attention(q, k, v, bias.to(q.dtype), {"dropout": 0.0} | options).contiguous(), None


transformers.AttentionInterface.register("plainkd_prefix", _attend_with_prefix)
transformers.AttentionMaskInterface.register("plainkd_prefix", eager_mask)


def _add_prompts(net: _Network, args: TuneArgs, tokenizer: Any) -> None:
    if args.tune_decoder_size and not net.seq2seq:
        raise Mistake("--tune-decoder-size is for encoder-decoders")
    if not (ids := tokenizer.encode(args.tune_init, add_special_tokens=False)):
        raise Mistake("--tune-init has no tokens")
    for side, length in (("input", args.tune_size or _SIZES["prompt"]), ("decoder", args.tune_decoder_size)):
        if length:
            start = net.hf.get_input_embeddings()(torch.tensor((ids * length)[:length])).detach().float()
            net.soft_prompts[side] = nn.Parameter(torch.randn_like(start) if args.tune_init == "random" else start)


def _add_prefixes(net: _Network, args: TuneArgs) -> None:
    if not net.hf._can_set_attn_implementation():
        raise Mistake(f"{type(net.hf).__name__} computes attention in a way of its own; use another mode")
    net.use_attention("plainkd_prefix")
    length, hidden, width = args.tune_size or _SIZES["prefix"], args.tune_bottleneck, net.hf.config.hidden_size
    shared = nn.Sequential(_Table(length, width), nn.Linear(width, hidden), nn.Tanh()) if hidden else None
    for name, _, keys in _find(net.hf, "k", cross_attention=False):
        prefix = nn.Sequential(shared, nn.Linear(hidden, 2 * len(keys))) if shared else _Table(length, 2 * len(keys))
        net.tuning.append(prefix)
        net.hf.get_submodule(name.rpartition(".")[0]).tuned_prefix = (prefix,)  # in a tuple, so not a submodule


def _add_adapters(net: _Network, args: TuneArgs) -> None:
    downs = [linear for _, linear, _ in _find(net.hf, "down")]
    width, n = len(_matrix(downs[0])), args.tune_factors
    if args.tune == "parallel-adapter":
        size = args.tune_size or width // 2
        for (_, up, _), down in zip(_find(net.hf, "up"), downs, strict=True):
            first, second = nn.Linear(width, size), nn.Linear(size, width)
            for weight in (first.bias, second.weight, second.bias):
                nn.init.zeros_(weight)
            net.tuning.append(_Adapter(nn.Sequential(first, nn.ReLU(), second), down, beside=up, scale=4))
        return
    size = args.tune_size or _SIZES.get(args.tune) or n * max(1, width // 64 // n)
    if args.tune == "compacter" and (width % n or size % n):
        raise Mistake(f"--tune-factors {n} must divide the model's width, {width}, and --tune-size, {size}")
    shared = nn.Parameter(torch.randn(n, n, n) * 1e-4)
    for after in [linear for _, linear, _ in _find(net.hf, "o", cross_attention=False)] + downs:
        if args.tune == "compacter":
            network = [_KroneckerLinear(width, size, shared), nn.GELU(), _KroneckerLinear(size, width, shared)]
        else:
            network = [first := nn.Linear(width, size), nn.SiLU(), second := nn.Linear(size, width)]
            nn.init.normal_(first.weight, std=0.02)
            for weight in (first.bias, second.weight, second.bias):  # so that the model starts unchanged
                nn.init.zeros_(weight)
        net.tuning.append(_Adapter(nn.Sequential(*network), after))


def _tune(net: _Network, args: TuneArgs, tokenizer: Any) -> None:
    """Add a mode's weights. They act through hooks, so the model's own modules and their names stay as they were."""
    hf = net.hf
    if args.tune == "lora":
        size = args.tune_size or _SIZES["lora"]
        places = dict.fromkeys(args.tune_targets)
        net.tuning.extend(_LoRA(*found, size, args) for place in places for found in _find(hf, place))
    elif args.tune == "ia3":
        net.tuning.extend(_IA3(*found) for place in "kv" for found in _find(hf, place))
        net.tuning.extend(_IA3(name, linear, None) for name, linear, _ in _find(hf, "down"))
    elif args.tune == "bitfit":
        linears = [module for layer in _layers(hf) for module in layer.modules() if isinstance(module, nn.Linear)]
        net.tuning.extend(_Bias(linear) for linear in linears if linear.bias is None)
        for name, weight in hf.named_parameters():
            weight.requires_grad |= name.endswith(".bias")
    elif args.tune == "prompt":
        _add_prompts(net, args, tokenizer)
    elif args.tune == "prefix":
        _add_prefixes(net, args)
    elif args.tune != "full":
        _add_adapters(net, args)


def _save_tuned(net: _Network, args: TuneArgs, source: str, folder: Path) -> None:
    if args.tune == "lora":
        _save_peft_adapter(net, args, source, folder / "adapter")
    if args.tune in ("lora", "ia3"):
        for module in list[Any](net.tuning):
            module.merge(net.hf.get_submodule(module.target))
    elif own := {key: weight.data for key, weight in net.named_parameters() if not key.startswith("hf.")}:
        save_file(own, folder / "tuning.safetensors")
        flags = {f.name: getattr(args, f.name) for f in fields(TuneArgs)}
        _write_json(folder / "tuning.json", {"format_version": FORMAT_VERSION, "flags": flags})
        folder /= "base"  # Out of from_pretrained's sight, which would load it without the tuning and say nothing.
    net.hf.save_pretrained(folder)


def _save_peft_adapter(net: _Network, args: TuneArgs, source: str, folder: Path) -> None:
    """PEFT updates a fused layer as a whole, so our updates to its parts are stacked into one of higher rank."""
    parts = defaultdict(list)
    for module in list[Any](net.tuning):
        parts[module.target].append(module)
    rank, tensors = max(sum(len(m.a) for m in modules) for modules in parts.values()), {}
    for target, modules in parts.items():
        a, b = torch.cat([m.a for m in modules]), torch.cat([m.whole_b() for m in modules], 1)
        tensors[f"base_model.model.{target}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{target}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if net.seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(source) if Path(source).exists() else source,
        "target_modules": list(parts),
        "r": rank,
        "lora_alpha": rank * modules[0].scale,
        "lora_dropout": args.tune_dropout,
        "fan_in_fan_out": isinstance(net.hf.get_submodule(target), Conv1D),
    }
    _write_json(folder / "adapter_config.json", config)


def _stored_tuning(name: str) -> TuneArgs | None:
    return TuneArgs(**_read_stored(path)["flags"]) if (path := Path(name, "tuning.json")).exists() else None


def _base_of(name: str) -> str:
    """Where a model's pretrained weights are, if `name` holds only what was added to them."""
    if (path := Path(name, "adapter_config.json")).exists():
        return _base_of(json.loads(path.read_text("utf-8"))["base_model_name_or_path"])
    return str(Path(name, "base")) if Path(name, "tuning.json").exists() else name


def _merge_peft_adapter(hf: Any, name: str) -> None:
    if not (path := Path(name, "adapter_config.json")).exists():
        return
    config = json.loads(path.read_text("utf-8"))
    _merge_peft_adapter(hf, config["base_model_name_or_path"])
    with _blame("can't read the adapter", Exception):
        tensors = load_file(Path(name, "adapter_model.safetensors"))
    odd = [key for key in tensors if not re.search(r"\d\..*\.lora_[AB]\.weight$", key)]
    odd += [key for key in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens") if config.get(key)]
    if (
        config["peft_type"] != "LORA"
        or odd
        or str(config.get("init_lora_weights")) not in ("True", "False", "gaussian")
    ):
        raise Mistake(f"only a plain LoRA inside the layers can be read {odd[:1]}; merge it with peft first")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    for key in (key for key in tensors if key.endswith("lora_A.weight")):
        linear = hf.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        update = tensors[key.replace("lora_A", "lora_B")].float() @ tensors[key].float()
        _set_matrix(linear, _matrix(linear) + scale * update)


# ======================================================================================================================
# 6. The cached forward pass for decoding
# ======================================================================================================================


class Decoder:
    """Gives each row's next logits; the caller picks the tokens. This one has no cache, and so fits any model."""

    def __init__(self, net: _Network, examples: Sequence[Example], steps: int, width: int | None) -> None:
        self._net, self._examples, self._steps, self._width = net, examples, steps, width
        self.history = _pad([net.context(e) for e in examples] or [[0]], net.device, left=True)[0]  # [B, so far]
        self._taken = 0

    def next_logits(self, tokens: Tensor | None) -> Tensor:
        """[B, V] after the prompts (`tokens` is None) or after one more token for each row, [B]."""
        if tokens is not None:
            self.history, self._taken = torch.cat([self.history, tokens[:, None]], 1), self._taken + 1
        hidden = self._prefill() if tokens is None else self._step(tokens)
        return self._net.head(hidden)[:, : self._width].float()

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. A row may be named more than once."""
        self.history, self._examples = self.history[rows], [self._examples[row] for row in rows.tolist()]

    def drop_finished(self, running: Tensor) -> Tensor | slice:
        """Drop the rows that aren't running, when that pays. Returns the rows that stay, in their new order."""
        if running.is_cuda and self._taken % 16:  # Looking at `running` makes the host wait for the GPU.
            return slice(None)
        count = int(running.sum())
        if count > (len(running) // 2 if running.is_cuda else len(running) - 1):
            return slice(None)
        rows = torch.arange(count, device=running.device)
        rows[~running[:count]] = running[count:].nonzero()[:, 0] + count  # The last fill the holes, so few move.
        if count:
            self.keep(rows)
        return rows

    def _prefill(self) -> Tensor:
        answers = self.history[:, self.history.shape[1] - self._taken :].tolist()
        batch = Batch([e.with_answer([*answer, 0]) for e, answer in zip(self._examples, answers, strict=True)])
        return self._net(batch)[self._taken :: self._taken + 1]

    def _step(self, tokens: Tensor) -> Tensor:
        return self._prefill()


class _OwnCacheDecoder(Decoder):
    """The general path: rows padded on the left, and whatever cache the model makes for itself."""

    def _prefill(self) -> Tensor:
        net = self._net
        vectors, lead = net.soft_prompt()
        ids, self._mask = _pad([lead + net.context(example) for example in self._examples], net.device, left=True)
        self._carried = net.encode(self._examples)
        self._takes_positions = "position_ids" in inspect.signature(net.hf.forward).parameters
        return self._run(ids, vectors)

    def _step(self, tokens: Tensor) -> Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None], None)

    def _run(self, ids: Tensor, vectors: Tensor | None) -> Tensor:
        inputs = {"attention_mask": self._mask, "use_cache": True} | self._carried
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        hidden, output = self._net.run(ids, vectors, **inputs)
        name = next(key for key in output if key in ("cache", "past_key_values"))  # by the version of transformers
        self._cache = self._carried[name] = output[name]
        return hidden[:, -1]

    def keep(self, rows: Tensor) -> None:
        before = self._examples
        super().keep(rows)
        self._mask = self._mask[rows]
        if not self._net.seq2seq:
            return self._cache.reorder_cache(rows)
        self._cache.self_attention_cache.reorder_cache(rows)
        if list(map(id, before)) != list(map(id, self._examples)):  # Beams mostly swap within one prompt.
            self._cache.cross_attention_cache.reorder_cache(rows)
            encoded = self._carried["encoder_outputs"]
            self._carried["encoder_outputs"] = type(encoded)(last_hidden_state=encoded.last_hidden_state[rows])
            self._carried["attention_mask"] = self._carried["attention_mask"][rows]


class _SlotDecoder(Decoder):
    """The fast path: packed prompts, then a cache that is allocated once and has a position for each row."""

    def _prefill(self) -> Tensor:
        net = self._net
        vectors, lead = net.soft_prompt()
        packed = self._packed = _PackedRows([lead + example.prompt for example in self._examples], net.device)
        self._slots: dict[nn.Module, Tensor] = {}  # for each layer, [2, B, key heads, positions, D]
        self._position = packed.starts.diff().long()  # [B], where each row's next token goes
        self._rows = torch.arange(len(self._position), device=net.device)
        self._owner = self._rows.repeat_interleave(self._position)  # the row of each of the prompts' tokens
        hidden, _ = net.run(packed.ids, vectors, position_ids=packed.positions, layout=self)
        return hidden[0, packed.indices[packed.starts[1:] - 1]]

    def _step(self, tokens: Tensor) -> Tensor:
        return self._advance(tokens, int(self._position.max()) + 1)

    def _advance(self, tokens: Tensor, filled: int) -> Tensor:
        self._age = self._position[:, None, None, None] - torch.arange(filled, device=tokens.device)  # of each slot
        self._visible = self._age >= 0
        hidden, _ = self._net.run(tokens[:, None], position_ids=self._position[:, None], layout=self)
        self._position.add_(1)
        return hidden[:, 0]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        new = torch.stack([k.to(v.dtype), v])  # [2, B, key heads, tokens, D]
        if layer not in self._slots:
            length = max(self._packed.lengths) + self._steps
            self._slots[layer] = v.new_zeros(2, len(self._rows), v.shape[1], length, v.shape[3])
            indices = self._packed.indices
            prompts = new[:, 0].permute(2, 0, 1, 3)[indices]  # [tokens, 2, key heads, D]
            self._slots[layer][:, self._owner, :, self._packed.positions[0, indices]] = prompts
            return self._packed.attend(layer, q, k, v, options)
        self._slots[layer][:, self._rows, :, self._position] = new[:, :, :, 0].transpose(0, 1)
        keys, values = self._slots[layer][:, :, :, : self._age.shape[-1]]
        window = options.get("sliding_window")
        visible = self._visible & (self._age < window) if window else self._visible
        grouped = q.reshape(len(q), keys.shape[1], -1, q.shape[3])  # Heads that share keys pose as several queries.
        return _attention(grouped, keys, values, visible, options).transpose(1, 2).reshape(len(q), 1, q.shape[1], -1)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        grows, self._rows = len(rows) > len(self._rows), torch.arange(len(rows), device=rows.device)
        self._position, moved = self._position[rows], (rows != self._rows).nonzero()[:, 0]
        for layer, slots in self._slots.items():
            if not grows:
                slots[:, moved] = slots[:, rows[moved]]
            self._slots[layer] = slots[:, rows] if grows else slots[:, : len(rows)]


class _GraphDecoder(_SlotDecoder):
    """The same on a GPU, where launching a step's kernels takes longer than running them: record once, then replay."""

    _graph: torch.cuda.CUDAGraph | None = None

    def _step(self, tokens: Tensor) -> Tensor:
        if self._graph is not None:
            self._tokens.copy_(tokens)
            self._graph.replay()
            return self._hidden
        length = max(self._packed.lengths) + self._steps
        hidden = self._advance(tokens, length)  # A real step, which also warms up the kernels. Recording runs nothing.
        self._tokens: Tensor = tokens.clone()
        self._graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(self._graph, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), recording:  # A failed recording leaves its stream on.
            self._hidden: Tensor = self._advance(self._tokens, length)
        return hidden

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self._graph = None


# ======================================================================================================================
# 7. The run's folder and its checkpoints
# ======================================================================================================================


@dataclass(kw_only=True)
class RunArgs:
    out: str = flag("", "the run's folder; the same command resumes it (default: runs/<script>-<hash>)", free=True)
    epochs: int = flag(3, "passes over the training rows", low=1)
    steps: int | None = flag(None, "optimizer steps, in place of --epochs; 0 only scores (default: by --epochs)")
    batch_size: int = flag(16, "examples per optimizer step, over all ranks", low=1)
    micro_batch_size: int = flag(8, "examples per forward pass on one rank; never changes the result", low=1, free=True)
    eval_batch_size: int = flag(32, "examples that one rank decodes at once in scoring", low=1, free=True)
    seed: int = flag(0, "of the rows' order, sampling, dropout and new weights", high=2**32 - 1)
    no_shuffle: bool = flag(False, "train in the file's order")
    eval_every: int | None = flag(None, "steps between dev scores; 0 is never (default: an epoch)")
    save_every: int | None = flag(None, "steps between checkpoints; 0 is never (default: an epoch)", free=True)
    keep: int = flag(2, "how many checkpoints to keep; 0 is all", free=True)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "send the metrics there as well", free=True)


@dataclass(kw_only=True)
class Args(TuneArgs, ModelArgs, RunArgs, DataArgs):
    """The flags that every script has."""


def _write_json(path: Path, value: Any) -> None:
    _write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(path.name + ".partial"), "w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def _read_stored(path: Path) -> Row:
    stored = json.loads(path.read_text("utf-8"))
    if (version := stored["format_version"]) > FORMAT_VERSION:
        raise Mistake(f"{path} has format version {version}, and this plainkd reads up to {FORMAT_VERSION}; upgrade")
    return stored


def _checksum(path: Path) -> int:
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


def _peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


_Tracker = Callable[[Scores, int], None]  # takes scores and their step


@contextmanager
def _tensorboard(folder: Path, flags: Row, done: int) -> Iterator[_Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(scores: Scores, step: int) -> None:
        for name, value in scores.items():
            writer.add_scalar(name, value, step)
        writer.flush()  # or a kill would leave a gap before the checkpoint

    with SummaryWriter(str(folder), purge_step=done + 1) as writer:  # Steps that are taken again replace the old.
        yield track


@contextmanager
def _wandb(folder: Path, flags: Row, done: int) -> Iterator[_Tracker]:
    import wandb

    if not (folder / "id").exists():  # so that a resumed run goes on in the same charts
        _write_lines(folder / "id", [os.urandom(8).hex()])
    known_as: Row = {"id": (folder / "id").read_text().strip(), "name": folder.absolute().parent.name}
    project = os.environ.get("WANDB_PROJECT", "plainkd")
    run, status = wandb.init(project=project, dir=folder.parent, config=flags, resume="allow", **known_as), 1
    run.define_metric("*", step_metric="step")  # Its own count of steps can't go back to a checkpoint's.
    try:
        yield lambda scores, step: run.log(scores | {"step": step})
        status = 0
    finally:
        run.finish(status)


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}


class Run:
    """A run's folder, held for the length of a `with` block. Every rank calls every method; rank 0 writes."""

    def __init__(self, script: str, args: Args) -> None:
        self.args, self.total_steps = args, 0
        self._flags = json.loads(json.dumps(asdict(args)))
        self._defaults = json.loads(json.dumps({name: getattr(type(args), name, None) for name in self._flags}))
        self._binding = [name for name, about in _flags(type(args)).items() if not about["free"]]
        names = sorted([*self._binding, "train", "dev", "test"])  # Defaults are left out, so new flags move no run.
        given = {name: self._flags[name] for name in names if self._flags[name] != self._defaults[name]}
        self.out = Path(args.out or f"runs/{script}-{hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8]}")
        self.scratch = self.out / ".rows"  # tokenised rows, for as long as this process runs
        self._config: Row = {"format_version": FORMAT_VERSION, "script": script, "flags": self._flags}
        self._cleanup, self._results, self._signal = ExitStack(), dict[str, Scores](), 0
        self._trackers: list[_Tracker] = []

    def __enter__(self) -> Run:
        for name in self.args.report_to:
            if not getattr(importlib.util.find_spec(name), "origin", None):  # A folder of logs has that name too.
                raise Mistake(f"--report-to {name} needs a package: pip install {name}")

        def claim() -> Row:
            with _blame(f"--out {self.out}", OSError), ExitStack() as cleanup:
                stored = self._claim(cleanup)
                self._cleanup = cleanup.pop_all()
                return stored

        self._stored = on_rank_zero(claim)
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def _claim(self, cleanup: ExitStack) -> Row:
        """Lock the folder, and return its config if it holds work that a changed command would spoil."""
        stored: Row = {}
        contents = set(os.listdir(self.out) if self.out.exists() else ()) - {".lock", ".rows", "config.json.partial"}
        if contents:
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = _read_stored(self.out / "config.json")
            if not stored.keys() >= {"script", "flags", "data"}:
                raise Mistake("it holds files, but no run of ours; choose another")
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(cleanup.enter_context((self.out / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Mistake("another process is still writing this run; wait for it, or choose another") from None
        if contents <= {"config.json", *_TRACKERS}:  # Not a step was taken, so there is nothing to spoil.
            stored = {}
        elif stored["script"] != self._config["script"]:
            raise Mistake(f"it is a run of {stored['script']}.py; choose another")
        before, now = self._defaults | stored.get("flags", self._flags), self._flags
        if changed := [f"{_option(n)} was {before[n]}, now {now[n]}" for n in self._binding if before[n] != now[n]]:
            raise Mistake(f"{'; '.join(changed)}. Resume with the same command, or start anew in another folder")
        cleanup.callback(self._tidy)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        for name in ("best", "final"):  # A kill between two renames leaves only the old one.
            if (self.out / f".{name}.replaced").exists() and not (self.out / name).exists():
                (self.out / f".{name}.replaced").rename(self.out / name)
        return stored

    def _tidy(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        if os.listdir(self.out) == [".lock"]:  # A mistake leaves nothing behind.
            (self.out / ".lock").unlink()

    def begin(self, data: Data) -> None:
        """Record the flags and the data, or check them against the record. A finished run ends here."""
        digests = {"--train": data.train.digest, "--dev": data.dev.digest if self.args.dev and data.dev else ""}
        digests["--test"] = " ".join(f"{name}:{split.digest}" for name, split in data.tests.items())
        if changed := [name for name, digest in self._stored.get("data", {}).items() if digest != digests[name]]:
            raise Mistake(f"the data of {changed[0]} has changed since {self.out} began. Restore it, or change --out")
        if (self.out / "results.json").exists():
            say(f"{self.out} is finished: its scores are in results.json. For a new run, choose another --out.")
            sys.exit(0)
        versions = {module.__name__: module.__version__ for module in (torch, transformers, datasets, np)}
        if rank() == 0 and not self._stored:
            _write_json(self.out / "config.json", self._config | {"data": digests, "versions": versions})

    def steps(
        self, rows: int, weights: Mapping[str, Tensor], optimizers: Sequence[torch.optim.Optimizer], scaler: Any
    ) -> Iterator[int]:
        """The steps still to be taken, from 1, after the weights and optimizers have been restored."""
        self._epoch = math.ceil(rows / self.args.batch_size)
        self.total_steps = self._epoch * self.args.epochs if self.args.steps is None else self.args.steps
        self._weights, self._optimizers, self._scaler = weights, optimizers, scaler
        done = on_rank_zero(self._rewind)
        on_rank_zero(partial(self._open_trackers, done))
        if done:
            say(f"Resuming {self.out} after step {done}.")
            folder = self.out / "checkpoints" / f"step-{done}"
            with warnings.catch_warnings(action="ignore"):  # that there is only one process
                dcp.load(self._state(), checkpoint_id=folder)
            scaler.load_state_dict(_read_stored(folder / "step.json")["scaler"] or scaler.state_dict())
        self._bar = tqdm(initial=done, total=self.total_steps, unit="step", disable=rank() > 0 or not self.total_steps)
        with self._bar, ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                before = signal.signal(number, lambda caught, _: setattr(self, "_signal", caught))
                handlers.callback(signal.signal, number, before)
            for step in range(done + 1, self.total_steps + 1):
                # Dropout's masks follow from the step, which leaves no random state to store.
                torch.manual_seed(int(np.random.default_rng([self.args.seed, step, rank()]).integers(2**62)))
                self._started = time.perf_counter()
                yield step

    def _state(self) -> dict[str, Tensor]:
        """Everything that training changes, by names that don't depend on the ranks or on DDP or FSDP."""
        state = {name: weight.detach() for name, weight in self._weights.items()}
        owner = {id(weight): o for o in self._optimizers for group in o.param_groups for weight in group["params"]}
        for name, weight in self._weights.items():
            moments = owner[id(weight)].state[weight]
            if not moments:  # AdamW makes these at its first step, but loading needs them before.
                moments["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            state |= {f"{name}/{key}": value for key, value in moments.items()}
        return state

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.out.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return sorted(found, key=lambda path: -int(path.name[5:]))

    def _rewind(self) -> int:
        """Find the newest whole checkpoint, and cut metrics.jsonl back to it."""
        record = {"step": 0, "metrics_bytes": 0}
        for leftover in [*self.out.glob("checkpoints/.step-*.partial"), *self.out.glob("checkpoints/.step-*.replaced")]:
            shutil.rmtree(leftover)
        for folder in self._checkpoints():
            with suppress(OSError, ValueError, LookupError):
                stored = _read_stored(folder / "step.json")
                if all(_checksum(folder / name) == value for name, value in stored["checksums"].items()):
                    record = stored
                    break
            warn(f"{folder} is damaged, so it is set aside and the run falls back to what came before it")
            folder.rename(f"{folder}.damaged-{time.time_ns()}")
        with suppress(FileNotFoundError), open(self.out / "metrics.jsonl", "r+b") as file:
            file.truncate(min(record["metrics_bytes"], file.seek(0, os.SEEK_END)))
        return record["step"]

    def _open_trackers(self, done: int) -> None:
        for name in dict.fromkeys(self.args.report_to):
            with _blame(f"--report-to {name}", Exception):
                self._trackers.append(self._cleanup.enter_context(_TRACKERS[name](self.out / name, self._flags, done)))

    def _append(self, split: str, step: int, scores: Scores) -> None:
        if rank() == 0:
            finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
            with open(self.out / "metrics.jsonl", "a", encoding="utf-8") as file:
                file.write(json.dumps({"split": split, "step": step} | finite, ensure_ascii=False) + "\n")
                file.flush()
                os.fsync(file.fileno())
        for track in self._trackers:
            track({f"{split}/{name}": value for name, value in scores.items()}, step)

    def log(self, step: int, metrics: Scores) -> None:
        """Record a training step. One that isn't finite stops the run, before anything of it is saved."""
        for name, value in metrics.items():
            skipped = self._scaler.is_enabled() and name.endswith("grad_norm")  # fp16 overflows now and then.
            if not math.isfinite(value) and not skipped:
                advice = "Nothing of it was saved. Try a lower --lr, or in place of fp16, --dtype bf16 or fp32."
                _stop(f"{name} is not finite at step {step}. {advice}", status=1)
        seconds = time.perf_counter() - self._started
        self._append("train", step, metrics | {"seconds": seconds, "peak_gib": max(gather(_peak_gib()))})
        self._bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {metrics['tokens'] / seconds:,.0f} tokens/s", False)
        self._bar.update()

    def _due(self, step: int, every: int | None) -> bool:
        return every != 0 and (step % (every or self._epoch) == 0 or step == self.total_steps)

    def eval_due(self, step: int) -> bool:
        return self._due(step, self.args.eval_every)

    def report_dev(
        self, step: int, scores: Scores, predictions: Sequence[Prediction], name: str, save: Callable[[Path], None]
    ) -> None:
        """Record dev scores. If the one called `name` is the best so far, have `save` write the model into best/."""
        self._append("dev", step, scores)
        say(f"dev, step {step}: {_summary(scores)}")
        best = on_rank_zero(lambda: self.best and _read_stored(self.best / "scores.json")["scores"])
        sign = -1 if re.search("loss|divergence", name) else 1
        if not math.isfinite(scores.get(name, math.nan)):
            warn(f"the dev rows give no {name}, so no best/ is kept. See --dev and --best-metric")
            self._results["dev"] = scores
            self._write_predictions("dev", predictions)
        elif not best or sign * scores[name] > sign * best[name]:
            self._write_predictions("dev", predictions)
            with self._replacing(self.out / "best") as folder:
                save(folder)
                if rank() == 0:
                    record = {"format_version": FORMAT_VERSION, "step": step, "scores": scores}
                    _write_json(folder / "scores.json", record)

    @property
    def best(self) -> Path | None:
        return self.out / "best" if (self.out / "best").exists() else None

    def _write_predictions(self, split: str, predictions: Sequence[Prediction]) -> None:
        if rank() == 0 and predictions:
            lines = (json.dumps(shown | scores, ensure_ascii=False) for _, shown, scores in predictions)
            _write_lines(self.out / "predictions" / f"{split}.jsonl", lines)

    @contextmanager
    def _replacing(self, folder: Path) -> Iterator[Path]:
        """A folder to write into, which takes `folder`'s place only once it is whole and on the disk."""
        new, old = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.replaced")

        def prepare() -> None:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir(parents=True)

        def publish() -> None:
            for path in filter(Path.is_file, new.rglob("*")):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
            shutil.rmtree(old, ignore_errors=True)

        try:
            on_rank_zero(prepare)
            yield new
            on_rank_zero(publish)
        except (OSError, SafetensorError, dcp.CheckpointException) as error:
            if rank() == 0:
                shutil.rmtree(new, ignore_errors=True)
            cause = str(error).strip().rpartition("\n")[2]
            raise OSError(f"can't write {folder}, so the disk may be full ({cause})") from None

    def checkpoint(self, step: int) -> None:
        """End a step: save if that is due. After SIGTERM or SIGUSR1 to any rank, save and exit."""
        if not any(gather(self._signal)) and not self._due(step, self.args.save_every):
            return
        with self._replacing(self.out / "checkpoints" / f"step-{step}") as folder:
            with warnings.catch_warnings(action="ignore"):  # that there is only one process
                dcp.save(self._state(), checkpoint_id=folder)
            if rank() == 0:
                record = {"format_version": FORMAT_VERSION, "step": step, "scaler": self._scaler.state_dict()}
                record["metrics_bytes"] = (self.out / "metrics.jsonl").stat().st_size
                record["checksums"] = {path.name: _checksum(path) for path in folder.iterdir()}
                _write_json(folder / "step.json", record)
        for stale in self._checkpoints()[self.args.keep :] if rank() == 0 and self.args.keep else ():
            shutil.rmtree(stale.rename(stale.with_name(f".{stale.name}.replaced")))
        if caught := max(gather(self._signal)):
            say(f"Saved step {step} on {signal.Signals(caught).name}. The same command resumes the run.")
            sys.exit(128 + caught)

    def save_final(self, save: Callable[[Path], None]) -> None:
        with self._replacing(self.out / "final") as folder:
            save(folder)

    def report_test(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        self._results[name] = scores
        self._append(f"test/{name}" if name in ("train", "dev") else name, self.total_steps, scores)
        self._write_predictions(name, predictions)
        say(f"{name}: {_summary(scores)}")

    def finish(self) -> None:
        """Write results.json, which marks the run as finished."""
        if rank() == 0:
            best = {"dev": _read_stored(self.best / "scores.json")["scores"]} if self.best else {}
            _write_json(self.out / "results.json", best | self._results)
        say(f"Done. The model is in {self.best or self.out / 'final'}, the scores in {self.out / 'results.json'}.")


def _summary(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in scores.items() if "/" not in name)
