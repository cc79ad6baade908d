"""Turn data sets with a nested layout of their own into the flat JSON Lines rows that the trainers read.

    python examples/prepare.py arc ARC-Easy-Train.jsonl --out data/arc/train.jsonl
    python examples/prepare.py super-ni tasks --splits splits/default --out data/super_ni

docs/recipes.md lists every set, its native fields and the flags to train on it.
"""

import argparse
import bisect
import gzip
import io
import json
import os
import random
import re
import string
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

Row = dict[str, Any]
Records = Iterator[tuple[str, Any]]  # each with its place, such as "dev.jsonl, line 3"
Lines = list[bytes | None]  # of an output; None stands for a dropped row
Fits = Callable[[str], bool]  # Is this text within the maximum length?

_WORDS = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # a word, a mark, or one Chinese or Japanese character
_NUMERALS = "一二三四五六七八九十"


# --- Reading. A mistake in the input is a ValueError, which ends the run with one message. ---


@contextmanager
def _at(place: object) -> Iterator[None]:
    """Name the file and the line or record in any complaint about its content."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{place}: not UTF-8 text; unpack or convert the file first") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc else ""
        raise ValueError(f"{place}: broken JSON at {line}column {error.colno} ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{place}: lists or objects are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """A JSON object. Of two values for one key, the parser alone would keep the last and say nothing."""
    found: Row = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r:.60} is given twice, as {found[key]!r:.60} and {value!r:.60}; keep one")
        found[key] = value
    return found


def _read_json(path: Path) -> Any:
    with _at(path):
        return json.loads(path.read_text("utf-8-sig"), object_pairs_hook=_object)


def _read_lines(path: Path) -> Records:
    """The lines that aren't blank."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            place = f"{path}, line {number}"
            with _at(place):
                text = line.decode("utf-8-sig").strip()
            if text:
                yield place, text


def _read_records(path: Path) -> Records:
    """The records of a JSON array or of JSON Lines."""
    for count, (place, line) in enumerate(_read_lines(path)):
        if count == 0 and line.startswith("["):
            yield from ((f"{path}, record {number}", record) for number, record in enumerate(_read_json(path), 1))
            return
        with _at(place):
            record = json.loads(line, object_pairs_hook=_object)
        yield place, record


def _read_labelled(path: Path, labels_path: Path) -> Records:
    """The records of one file, each with a `label` of "0" or "1" from its line in the other."""
    records = list(_read_records(path))
    labels = list(_read_lines(labels_path))
    if len(records) != len(labels):
        raise ValueError(f"{labels_path} has {len(labels)} labels, but {path} has {len(records)} records")
    for (place, record), (label_place, label) in zip(records, labels, strict=True):
        if label not in ("0", "1"):
            raise ValueError(f"{label_place}: expected 0 or 1, found {label!r:.60}")
        if isinstance(record, dict):
            record["label"] = label
        yield place, record


def get(record: Any, field: str, *kinds: type, default: Any = None) -> Any:
    """A field of one of these types, by default a string. Only a field with a default may be absent."""
    kinds = kinds or (str,)
    if type(record) is not dict:
        raise ValueError(f"expected an object with the field {field!r}, found {record!r:.60}")
    value = record.get(field)
    if value is None:
        value = default
    if value is None:
        raise ValueError(f"{field!r} is missing or null; the fields are {list(record)}")
    if type(value) not in kinds:
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{field!r} should be {wanted}, found {value!r:.60}")
    return value


def get_texts(record: Any, field: str, optional: bool = False) -> list[str]:
    """A field that holds a string or a list of strings, as a list."""
    default: list[str] | None = [] if optional else None
    value = get(record, field, str, list, default=default)
    if isinstance(value, str):
        return [value]
    all_strings = all(isinstance(text, str) for text in value)
    if not all_strings or not (value or optional):
        raise ValueError(f"{field!r} should hold one or more strings, found {value!r:.60}")
    return value


def _length_check(tokenizer_name: str | None, limit: int) -> Fits:
    if tokenizer_name is None:
        print(f"No --tokenizer: the maximum length of {limit} counts words, marks and Chinese characters.")
        return lambda text: len(_WORDS.findall(text)) <= limit
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    except (ImportError, OSError, ValueError) as error:
        on_one_line = " ".join(str(error).split())
        raise ValueError(f"--tokenizer {tokenizer_name}: {on_one_line}") from None
    return lambda text: len(tokenizer.encode(text, verbose=False)) <= limit


# --- One function for each set: a native record in, its rows out ---


def self_instruct(record: Any) -> Iterator[Row]:
    """Self-Instruct's seed tasks and user-oriented instructions."""
    for instance in get(record, "instances", list):
        row = {
            "instruction": get(record, "instruction"),
            "input": get(instance, "input", default=""),
            "output": get(instance, "output"),
        }
        if "motivation_app" in record:
            row["category"] = get(record, "motivation_app")
        yield row


def _answer_mark(marks: str, choices: list[str], answer: object, keys: Sequence[object]) -> str:
    """The letter or numeral, out of `marks`, of the right choice. `keys` are the set's own names for the choices."""
    keys = list(keys)
    if len(keys) != len(choices) or len(choices) > len(marks):
        raise ValueError(f"{len(choices)} choices with {len(keys)} labels; expected one each, at most {len(marks)}")
    if answer not in keys:
        raise ValueError(f"the answer {answer!r} is not one of {keys}")
    return marks[keys.index(answer)]


def _lettered(question: str, choices: list[str], answer: object, keys: Sequence[object]) -> Row:
    options = [f"{letter}. {choice}" for letter, choice in zip(string.ascii_uppercase, choices, strict=False)]
    return {
        "instruction": "Answer with the letter of the best option.",
        "input": "\n".join([question, *options]),
        "output": _answer_mark(string.ascii_uppercase, choices, answer, keys),
    }


def _numbered(question: str, passage: str, choices: list[str], answer: object, keys: Sequence[object]) -> Row:
    listed = "".join(f"{numeral}、{choice}；" for numeral, choice in zip(_NUMERALS, choices, strict=False))
    return {
        "source": f"{question}选项：{listed}文章：{passage}",
        "target": _answer_mark(_NUMERALS, choices, answer, keys),
    }


def arc(record: Any) -> Iterator[Row]:
    """ARC science questions, in AI2's layout or the Hub's."""
    question = get(record, "question", str, dict)
    if isinstance(question, dict):
        stem = get(question, "stem")
        choices = get(question, "choices", list)
        texts = [get(choice, "text") for choice in choices]
        labels = [get(choice, "label") for choice in choices]
    else:
        stem = question
        choices = get(record, "choices", dict)
        texts = get_texts(choices, "text")
        labels = get_texts(choices, "label")
    yield _lettered(stem, texts, get(record, "answerKey"), labels)


def piqa(record: Any) -> Iterator[Row]:
    """PIQA goals and solutions, with their labels file."""
    goal = get(record, "goal")
    solutions = [get(record, "sol1"), get(record, "sol2")]
    yield _lettered(goal, solutions, record["label"], keys="01")


def c3(record: Any) -> Iterator[Row]:
    """C3 reading comprehension."""
    if not isinstance(record, list) or len(record) < 2:
        raise ValueError(f"expected [passage parts, questions, ...], found {record!r:.60}")
    parts = {"passage": record[0], "questions": record[1]}
    passage = " ".join(get_texts(parts, "passage"))
    for item in get(parts, "questions", list):
        choices = get_texts(item, "choice")
        question = "问题：" + get(item, "question")
        answer = get(item, "answer")
        yield _numbered(question, passage, choices, answer, keys=choices)


def ccpm(record: Any) -> Iterator[Row]:
    """CCPM: match a modern translation to its line of classical poetry."""
    choices = get_texts(record, "choices")
    translation = get(record, "translation")
    answer = get(record, "answer", int)
    yield _numbered("", translation, choices, answer, keys=range(len(choices)))


def math23k(record: Any) -> Iterator[Row]:
    """Math23K word problems."""
    problem = get(record, "text")
    equation = get(record, "equation")
    expression = re.sub(r"^\s*[xX]\s*=\s*", "", equation)
    yield {"source": problem, "target": expression}


def _feature(pair: Any) -> str:
    match pair:
        case [str() | int() | float() as key, str() | int() | float() as value]:
            return f"{key}：{value}"
    raise ValueError(f"'feature' should hold [key, value] pairs, found {[pair]!r:.60}")


def adgen(record: Any) -> Iterator[Row]:
    """AdGen: advertising text from a product's features."""
    pairs = get(record, "feature", list)
    features = [_feature(pair) for pair in pairs]
    tags = get_texts(record, "tags", optional=True)
    title = get(record, "title")
    source = "".join(f"{group}；" for group in (title, "，".join(tags), "，".join(features)) if group)
    yield {"source": source, "target": get(record, "desc")}


def _dialogue_row(history: list[str], facts: list[str], response: str) -> Row:
    said = " ".join(history)
    known = "；".join(facts)
    return {"source": f"历史：{said} 图谱：{known}", "target": response}


def kdconv(record: Any) -> Iterator[Row]:
    """KdConv dialogues: the native files, or CPM-2's history/kg/response lines."""
    if isinstance(record, dict) and "messages" not in record:
        history = get_texts(record, "history")
        facts = get_texts(record, "kg", optional=True)
        yield _dialogue_row(history, facts, get(record, "response"))
        return
    history = []
    turns = get(record, "messages", list)
    if len(turns) > 2000:  # Each reply's row has all the turns before it.
        raise ValueError(f"the dialogue has {len(turns):,} turns, over the limit of 2,000; split it")
    for turn in turns:
        message = get(turn, "message")
        if history:  # The opening turn answers nothing.
            triples = get(turn, "attrs", list, default=[])
            facts = ["，".join(get(triple, part) for part in ("name", "attrname", "attrvalue")) for triple in triples]
            yield _dialogue_row(history, facts, message)
        history.append(message)


def _spaced(record: Any, field: str) -> str:
    """A text, with ordinary spaces for its ideographic ones."""
    return get(record, field).replace("\u3000", " ")


def sogou_log(record: Any, fits: Fits) -> Iterator[Row | None]:
    """Sogou-Log: pairs of titles to train on, or each query's candidates to rank."""
    query = _spaced(record, "query")
    if "doc" in record:  # No candidate is dropped, since that would change the metrics.
        for document in get(record, "doc", list):
            row = {
                "query_id": get(record, "query_id", str, int),
                "query": query,
                "document_id": get(document, "sogou_id", str, int),
                "document": _spaced(document, "title"),
            }
            if "label" in document:
                row["label"] = get(document, "label", int, float)
            yield row
        return
    pos = _spaced(record, "pos_doc")
    neg = _spaced(record, "neg_doc")
    garbled = "\ufffd" in query or "锟斤拷" in query
    start = f"查询：{query}标题："
    if pos != neg and not garbled and fits(start + pos) and fits(start + neg):
        yield {"query": query, "pos": pos, "neg": neg}
    else:
        yield None  # counted as dropped


# --- Super-NaturalInstructions (Wang et al., arXiv 2204.07705) ---


class _Shown(NamedTuple):
    """What a prompt shows of its task, before the instance."""

    definition: bool = True
    positives: int = 0
    negatives: int = 0
    explanations: bool = False


_MIXED = [  # Tk-Instruct's five encodings
    _Shown(),
    _Shown(definition=False, positives=2),
    _Shown(positives=2),
    _Shown(positives=2, negatives=2),
    _Shown(positives=2, explanations=True),
]


def _sentence(text: str) -> str:
    text = text.strip()
    if text.endswith(tuple(string.punctuation)):
        return text
    return text + "."


def _example(kind: str, number: int, example: Any, explain: bool) -> str:
    text = f" {kind} Example {number} -\n"
    text += f"Input: {_sentence(get(example, 'input'))}\n"
    text += f" Output: {_sentence(get(example, 'output'))}\n"
    if explain:
        text += f" Explanation: {_sentence(get(example, 'explanation'))}\n"
    return text + "\n"


def _source(task: Any, title: str, instance: str, shown: _Shown, fits: Fits) -> str:
    """The prompt for one instance. To fit, examples go first, then the definition's end; the instance stays whole."""
    definition = ""
    if shown.definition:
        definition = get_texts(task, "Definition")[0]
    ending = f"Now complete the following example -\nInput: {_sentence(instance)}\nOutput: "

    def source(definition: str, examples: str = "") -> str:
        if definition:
            definition = f"Definition: {_sentence(definition)}\n\n"
        return title + definition + examples + ending

    if not fits(source(definition)):  # Keep as many of the definition's first words as fit.
        ends = [word.end() for word in _WORDS.finditer(definition)]
        kept = bisect.bisect_left(ends, True, key=lambda end: not fits(source(definition[:end])))
        return source(definition[: ends[kept - 1]] if kept else "")
    examples = ""
    counts = {"Positive": shown.positives, "Negative": shown.negatives}
    for kind, count in counts.items():
        if not count:
            continue
        offered = get(task, f"{kind} Examples", list)
        for number, example in enumerate(offered[:count], 1):
            more = examples + _example(kind, number, example, shown.explanations)
            if not fits(source(definition, more)):
                break
            examples = more
    return source(definition, examples)


def _instances(path: Path, task: Any, split: str, args: argparse.Namespace) -> list[tuple[int, str, list[str]]]:
    """The number, the input and the references of each of the task's instances that belong to the split."""
    instances = []
    for number, instance in enumerate(get(task, "Instances", list), 1):
        with _at(f"instance {number}"):
            instances.append((number, get(instance, "input"), get_texts(instance, "output")))
    if split in ("unseen", "dev"):
        return instances[: args.eval_instances]
    random.Random(f"{args.seed} {path.stem}").shuffle(instances)
    trained = instances[: args.train_instances]
    if split == "train":
        return trained
    trained_inputs = {text for _, text, _ in trained}  # by text, since a task may repeat an input
    others = [(number, text, references) for number, text, references in instances if text not in trained_inputs]
    return others[: args.eval_instances]


def _split_lines(paths: list[Path], split: str, args: argparse.Namespace, fits: Fits) -> Iterator[bytes]:
    """One split's lines, from its task files."""
    shown = _Shown(args.definition, args.positives, args.negatives, args.explanations)
    too_long = 0
    for path in paths:
        task = _read_json(path)
        title = f"{path.stem}. " if args.task_name else ""
        with _at(path):
            category = get_texts(task, "Categories")[0]
            about = {"task_name": path.stem, "category": category.lower().replace(" ", "_")}
            for number, text, references in _instances(path, task, split, args):
                # Each instance has its own random numbers, so no limit or encoding changes its reference.
                rng = random.Random(f"{args.seed} {path.stem} {number}")
                target = rng.choice(references) if split == "train" else references
                if args.mixed:
                    shown = rng.choice(_MIXED)
                source = _source(task, title, text, shown, fits)
                too_long += not fits(source)
                yield _encode({"source": source, "target": target} | about)
    if too_long:
        print(f"{split}: {too_long} instances exceed the maximum length by themselves, and are not truncated.")


def _listed_tasks(folder: Path, listing: Path, training: Container[Path] = ()) -> list[Path]:
    paths = []
    for place, name in _read_lines(listing):
        path = folder / f"{name}.json"
        if not path.is_file():
            raise ValueError(f"{place}: there is no task file {path}")
        if path in training:
            raise ValueError(f"{place}: {path.stem} is also a training task; keep it in one list")
        if path not in paths:
            paths.append(path)
    return paths


def super_ni(args: argparse.Namespace) -> None:
    """Super-NaturalInstructions: train, seen, unseen and dev files from task files and split lists."""
    train = _listed_tasks(args.tasks, args.splits / "train_tasks.txt")
    unseen = _listed_tasks(args.tasks, args.splits / "test_tasks.txt", train)
    splits = {"train": train, "seen": train, "unseen": unseen}
    if (args.splits / "dev_tasks.txt").exists():
        splits["dev"] = _listed_tasks(args.tasks, args.splits / "dev_tasks.txt", train)
    fits = _length_check(args.tokenizer, args.max_source_length)
    outputs: dict[Path, Lines] = {}
    for split, paths in splits.items():
        outputs[args.out / f"{split}.jsonl"] = list(_split_lines(paths, split, args, fits))
    inputs = [*args.tasks.glob("*.json"), *args.splits.glob("*_tasks.txt")]
    _write(outputs, inputs, args.overwrite)


# --- Writing ---


def _visible(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and doesn't obey them."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _encode(row: Row) -> bytes:
    return json.dumps(row, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def _write(outputs: dict[Path, Lines], inputs: list[Path], overwrite: bool) -> None:
    """Write every file under a temporary name, and rename them only once all are complete and allowed."""
    drafts = {}
    try:
        for path, lines in outputs.items():
            content = b"".join(filter(None, lines))
            if path.suffix.lower() == ".gz":
                content = gzip.compress(content, mtime=0)
            if path.exists():
                if not path.is_file():
                    raise ValueError(f"{path} is not a file; choose another --out")
                if any(map(path.samefile, inputs)):
                    raise ValueError(f"{path} is an input; choose another --out")
                if not overwrite and path.read_bytes() != content:
                    raise ValueError(f"{path} exists with different content; add --overwrite or choose another --out")
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{path.name}.{os.getpid()}.tmp")
            drafts[path].write_bytes(content)
        for path, lines in outputs.items():
            drafts[path].replace(path)
            dropped = lines.count(None)
            print(_visible(f"{path}: {len(lines) - dropped} rows written, {dropped} dropped"))
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _convert_files(args: argparse.Namespace) -> None:
    """Join the inputs' rows in one output, for any set but Super-NaturalInstructions."""
    convert = args.convert
    files = [_read_records(path) for path in args.inputs]
    labels: list[Path] = []
    if convert is piqa:
        labels = args.labels or [path.parent / f"{path.stem}-labels.lst" for path in args.inputs]
        if len(labels) != len(args.inputs):
            raise ValueError(f"--labels names {len(labels)} files for {len(args.inputs)} inputs; give one for each")
        files = list(map(_read_labelled, args.inputs, labels))
    if convert is sogou_log:
        convert = partial(sogou_log, fits=_length_check(args.tokenizer, args.max_source_length))
    lines: Lines = []
    for path, records in zip(args.inputs, files, strict=True):
        place = ""
        for place, record in records:
            with _at(place):
                lines += [None if row is None else _encode(row) for row in convert(record)]
        if not place:
            raise ValueError(f"{path} holds no records")
    _write({args.out: lines}, args.inputs + labels, args.overwrite)


# --- The command line ---


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {_visible(message)}\n")  # argparse's own messages quote the arguments too.


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, found {text!r}")
    return int(text)


def _add_super_ni_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("tasks", type=Path, metavar="TASKS_DIR", help="one JSON file per task")
    add("--splits", type=Path, required=True, help="folder with train_tasks.txt and test_tasks.txt")
    add("--out", type=Path, required=True, metavar="DIR", help="folder to write the splits into")
    add("--task-name", action="store_true", help="begin with the task's name")
    add("--definition", action=argparse.BooleanOptionalAction, default=True, help="show the definition (on)")
    add("--positives", type=_count, default=2, help="positive examples (2)")
    add("--negatives", type=_count, default=0, help="negative examples (0)")
    add("--explanations", action="store_true", help="explain each example")
    add("--mixed", action="store_true", help="instead of the last four, draw one of Tk-Instruct's encodings")
    add("--train-instances", type=_count, default=100, help="training instances per task (100)")
    add("--eval-instances", type=_count, default=100, help="evaluation instances per task (100)")
    add("--seed", type=int, default=0, help="picks training instances, references and encodings (0)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(metavar="SET", required=True)
    for convert in (super_ni, self_instruct, arc, piqa, c3, ccpm, math23k, adgen, kdconv, sogou_log):
        name = convert.__name__.replace("_", "-")
        about = convert.__doc__
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(run=super_ni if convert is super_ni else _convert_files, convert=convert)
        add = command.add_argument
        if convert is super_ni:
            _add_super_ni_flags(command)
        else:
            add("inputs", type=Path, nargs="+", metavar="INPUT", help="a JSON array or JSON Lines")
            add("--out", type=Path, required=True, metavar="FILE", help="JSON Lines file to write")
        if convert is piqa:
            add("--labels", type=Path, nargs="+", help="one file per input (NAME-labels.lst beside NAME.jsonl)")
        if convert in (super_ni, sogou_log):
            limit = 1024 if convert is super_ni else 150
            add("--max-source-length", type=_count, default=limit, help=f"maximum prompt length, in tokens ({limit})")
            add("--tokenizer", help="Hub name or folder; without one, words and marks count as tokens")
        add("--overwrite", action="store_true", help="replace an output that has different content")
    return parser


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may not fit the terminal's encoding.
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"{error.filename or args.out}: {error.strerror}")


if __name__ == "__main__":
    main()
