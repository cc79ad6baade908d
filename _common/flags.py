"""The flags that scripts share, and the way from a dataclass of flags to a command line."""

import argparse
import copy
import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import date
from types import UnionType
from typing import Any, Literal, NoReturn, Self, get_args, get_origin, get_type_hints

import torch

from .errors import Mistake, blame
from .format_strings import template_fields
from .types import Row, T

UNLIMITED = 10**9  # tokens: the value of a maximum length that isn't given
LIMIT_WITHOUT_REFERENCES = 2048  # tokens of a sampled answer
_LARGEST_WHOLE_NUMBER = 2**63 - 1  # that torch and numpy take
_FIRST_RUN = ("model", "teacher", "student", "train", "dev", "test", "out", "epochs", "tune", "lr", "check")


def flag(default: Any, help: str, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A dataclass field that is a flag. Numbers lie in [low, high]. With `free`, it may change on resume."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "free": free})


def declared_flags(kind: type) -> dict[str, Mapping[str, Any]]:
    """What `flag` was told about each field. A subclass may change a default without repeating the rest."""
    declared: dict[str, Mapping[str, Any]] = {}
    for parent in reversed(kind.__mro__[:-1]):
        for member in fields(parent):
            if member.metadata:
                declared[member.name] = member.metadata
    return declared


def option(name: str) -> str:
    """A field's name as it is typed."""
    return "--" + name.replace("_", "-")


def as_command_line(args: Any, names: Sequence[str]) -> str:
    """Some flags as they would be typed."""
    words = []
    for name in names:
        value = getattr(args, name)
        values = () if value is True else value if isinstance(value, tuple) else [value]
        words += [option(name), *map(str, values)]
    return shlex.join(words)


def repeated_flags(args: Any, *names: str) -> str:
    """Some flags, and the given ones of the data and the models, for a command that a message suggests."""
    shared = declared_flags(DataArgs).keys() | declared_flags(ModelArgs).keys()
    return as_command_line(args, [*names, *sorted(name for name in shared & args.given if getattr(args, name))])


def parse_flags(kind: type[T], argv: Sequence[str] | None = None, description: str | None = None) -> T:
    """Fill a dataclass of flags from the command line."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(description=description, usage="%(prog)s FLAGS", allow_abbrev=False, formatter_class=layout)
    hints = get_type_hints(kind)
    declared = declared_flags(kind)
    for heading, names in _by_heading(kind).items():
        group = parser.add_argument_group(heading, argument_default=argparse.SUPPRESS)
        for name in names:
            default = getattr(kind, name, MISSING)
            text = _help(declared[name]["help"], default).replace("FULL_LR", str(getattr(kind, "full_lr", "")))
            group.add_argument(option(name), required=default is MISSING, help=text, **_typed(hints[name], default))

    values = vars(parser.parse_args(argv))
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
        _check_range(name, values[name], declared[name])
    return kind(**values | ({"given": frozenset(values)} if issubclass(kind, DataArgs) else {}))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (see --help)")


def _by_heading(kind: type) -> dict[str, list[str]]:
    """What a first run needs, the script's own flags, and the others by the `_heading` of the class that has them."""
    first = [name for name in _FIRST_RUN if name in declared_flags(kind)]
    groups: dict[str, list[str]] = {"a first run": first, "this script": []}
    seen = set(first)
    for parent in reversed(kind.__mro__[:-1]):
        heading = vars(parent).get("_heading", "this script")
        names = [name for name in declared_flags(parent) if name not in seen]
        groups.setdefault(heading, []).extend(names)
        seen.update(names)
    return groups


def _typed(hint: Any, default: Any) -> Row:
    """How argparse is to read a field of this type."""
    options: Row = {}
    if type(None) in get_args(hint) or isinstance(hint, UnionType):
        hint = get_args(hint)[0]
    if get_origin(hint) is tuple:
        members = get_args(hint)
        options["nargs"] = "+" if ... in members else len(members)
        hint = members[0]
    if get_origin(hint) is Literal:
        options["choices"] = get_args(hint)
    elif hint is bool:
        options["action"] = argparse.BooleanOptionalAction if default is True else "store_true"
    else:
        options["type"] = hint
    return options


def _help(text: str, default: Any) -> str:
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = " ".join(map(str, default))
    if default is MISSING:
        text += " (required)"
    elif "(default: " not in text:
        text += f" (default: {str(default) or 'none'})"
    return text.replace("%", "%%")


def _check_range(name: str, value: Any, about: Mapping[str, Any]) -> None:
    low, high = about["low"], about["high"]
    for number in value if isinstance(value, tuple) else [value]:
        if type(number) is int and number > _LARGEST_WHOLE_NUMBER:
            raise Mistake(f"{option(name)} is {number}, which is too large")
        if type(number) in (int, float) and not (low <= number <= high and math.isfinite(number)):
            limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise Mistake(f"{option(name)} is {number}, but must be {limit}")


# --- The shared flags ---


class SamplingLimit(int):
    """A --max-new-tokens that `load_data` has derived. It limits sampling, and truncates no reference."""


@dataclass(kw_only=True)
class DataArgs:
    _heading = "data"
    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # the flags that were typed

    # These three may change on resume, because a run hashes the rows themselves: the data may move, but not change.
    train: tuple[str, ...] = flag((), "files, folders, globs or name[:config][:split] (default: a sample)", free=True)
    dev: str = flag("", "evaluated during training, to pick best/ (default: rows held out of --train)", free=True)
    test: tuple[str, ...] = flag((), "evaluated at the end, with best/. Without --train, nothing is trained", free=True)
    train_limit: float | None = flag(None, "train on the first N rows, or a fraction under 1 (default: all)", low=1e-9)
    eval_limit: float | None = flag(None, "like --train-limit, for dev rows and each --test (default: all)", low=1e-9)
    template: str = flag("auto", "the prompt's format: auto, alpaca, chat, cot, or a format string like '{question}'")
    target: str = flag("auto", "the answer to train on: auto, or a format string like '{answer}'")
    system: str = flag("", "a system prompt for every row, such as the task's instruction")
    raw: bool = flag(False, "don't put a `prompt`, a `source` or a --template into the model's chat template")
    false_label: Literal["drop", "keep"] | None = flag(
        None, "a row whose `label` is false: drop its answer as a bad one, or keep it (default: refuse to choose)"
    )
    answer_list: Literal["references", "json"] | None = flag(
        None,
        "an answer that is a list: several references, of which the first is trained, or one answer "
        "(default: references, but training refuses to choose)",
    )
    parse_cells: bool = flag(False, "read CSV cells such as ['a', 'b'], as pandas writes them, as lists, not text")
    labels: tuple[str, ...] = flag((), "words for a target that is a class index or a boolean, such as: no yes")
    columns: tuple[str, ...] = flag((), "rename fields, each as NEW=OLD")
    max_prompt_length: int = flag(UNLIMITED, "maximum length of a prompt, in tokens (default: the context)", low=1)
    max_new_tokens: int = flag(  # Where it isn't given, `load_data` sets it to the sampling limit.
        UNLIMITED,
        "maximum length of an answer, in tokens. Longer references are truncated, and sampling stops there "
        "(default: references are not truncated, and their lengths set the limit for sampling)",
        low=1,
    )
    chat_variables: tuple[str, ...] = flag((), "variables for the chat template, such as enable_thinking=false")
    template_date: str = flag("", "YYYY-MM-DD, for chat templates that print one (default: the day the run began)")
    paper_scoring: bool = flag(False, "compute metrics as the papers' code does, to compare with their results")

    def __post_init__(self) -> None:
        changed = (name for name, value in vars(self).items() if value != getattr(type(self), name, MISSING))
        self.given = self.given or frozenset(changed)
        _check_format_string("--template", self.template, ("auto", "alpaca", "chat", "cot"))
        _check_format_string("--target", self.target, ("auto",))
        for name, form in (("columns", "NEW=OLD"), ("chat_variables", "NAME=VALUE")):
            pairs = getattr(self, name)
            if not all(re.fullmatch(r"[^=]+=.+", pair) for pair in pairs):
                raise Mistake(f"{option(name)} {' '.join(pairs)}: write each as {form}")
        for name, limit in (("--train-limit", self.train_limit), ("--eval-limit", self.eval_limit)):
            if limit and limit > 1 and limit != int(limit):
                raise Mistake(f"{name} is {limit}, but must be a whole number of rows, or a fraction under 1")
        if self.template_date:
            with blame("--template-date takes a day as YYYY-MM-DD", ValueError):
                self.template_date = date.fromisoformat(self.template_date).isoformat()

    @property
    def max_answer_length(self) -> int:
        """--max-new-tokens as it was before `load_data`."""
        return UNLIMITED if isinstance(self.max_new_tokens, SamplingLimit) else self.max_new_tokens

    def changed(self, **flags: Any) -> Self:
        """A copy with other values for some flags. Unlike `dataclasses.replace`, it checks nothing again."""
        other = copy.copy(self)
        for name, value in flags.items():
            setattr(other, name, value)
        return other


def _check_format_string(option: str, text: str, words: tuple[str, ...]) -> None:
    if text in words:
        return
    with blame(f"{option} {text!r}", ValueError):
        if not template_fields(text):
            raise Mistake(f"give {', '.join(words)}, or a format string with a field, like '{{question}}'")


@dataclass(kw_only=True)
class RunArgs:
    _heading = "the run"

    out: str = flag("", "the run's folder; the same command resumes it (default: runs/<script>-<hash>)", free=True)
    epochs: int = flag(3, "passes over the training rows", low=1)
    steps: int | None = flag(None, "optimizer steps, in place of --epochs; 0 only evaluates (default: by --epochs)")
    batch_size: int = flag(16, "the global batch size: examples per optimizer step, over all ranks", low=1)
    micro_batch_tokens: int | None = flag(
        None,
        "tokens per forward pass on one rank. Gradient accumulation makes up the batch, so the result is the same "
        "(default: 2048 on a CPU, and on a GPU what fits, up to 16384)",
        free=True,
    )
    micro_batch_size: int | None = flag(None, "examples per forward pass (default: by tokens)", low=1, free=True)
    eval_batch_size: int = flag(32, "prompts that one rank answers at once in evaluation", low=1, free=True)
    seed: int = flag(0, "random seed for shuffling, sampling, dropout and new weights", high=2**32 - 1)
    no_shuffle: bool = flag(False, "train in the file's order")
    eval_every: int | None = flag(None, "steps between dev evaluations; 0 is never (default: an epoch)")
    save_every: int | None = flag(None, "steps between checkpoints; 0 is never (default: an epoch)", free=True)
    save_minutes: float = flag(30.0, "the longest time between checkpoints, unless --save-every is 0", free=True)
    keep: int = flag(2, "how many checkpoints to keep; 0 is all", free=True)
    keep_models: int = flag(0, "also save the model every N steps, into models/step-N/; 0 is never", free=True)
    no_baselines: bool = flag(
        False, "don't evaluate the untrained model, and don't evaluate or test a teacher", free=True
    )
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "also log the metrics to these", free=True)
    check: bool = flag(False, "a dry run: describe the data, and estimate steps, memory and disk space", free=True)
    gpus: int = flag(1, "for --check: how many GPUs the run would have", low=1, free=True)
    gpu_memory: float = flag(80.0, "for --check: the memory of each GPU, in GiB", low=1e-3, free=True)

    @property
    def batches_by_tokens(self) -> bool:
        return not self.micro_batch_size if self.micro_batch_tokens is None else self.micro_batch_tokens > 0


@dataclass(kw_only=True)
class ModelArgs:
    _heading = "models"

    tokenizer: str = flag("", "Hub name or folder (default: the model's own)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "compute dtype; auto is bf16 where supported")
    save_dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "dtype of best/ and final/; auto is bf16 for a model stored and trained in bf16, else fp32", free=True
    )
    dropout: float | None = flag(None, "overrides every dropout of the trained model (default: its own)", high=1)
    parallel: Literal["ddp", "fsdp"] = flag("ddp", "fsdp shards the models and the optimizer", free=True)
    cpu_offload: bool = flag(False, "with fsdp on GPUs, keep the shards in main memory", free=True)
    activation_checkpointing: bool = flag(False, "recompute each layer in the backward pass, to save memory", free=True)
    compile: bool = flag(False, "torch.compile the layers, decoding and the loss", free=True)
    trust_remote_code: bool = flag(False, "run the code in a model's repository, and kernels from the Hub", free=True)


Mode = Literal["full", "lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"]
Place = Literal["q", "k", "v", "o", "gate", "up", "down"]
_FIRST_PROMPT = "Here is a task. Read it with care, and then write a good answer."

# Each mode's default learning rate, as a multiple of full fine-tuning's.
LR_FACTORS = {"full": 1, "parallel-adapter": 1, "adapter": 3, "bitfit": 3, "lora": 10, "ia3": 30, "compacter": 30}
LR_FACTORS |= {"prompt": 100, "prefix": 200}
_READ_BY = {
    "tune_size": ["lora", "prompt", "prefix", "adapter", "parallel-adapter", "compacter"],
    **dict.fromkeys(("tune_alpha", "tune_targets", "tune_dropout"), ["lora"]),
    **dict.fromkeys(("tune_init", "tune_decoder_size"), ["prompt"]),
    "tune_bottleneck": ["prefix"],
    "tune_factors": ["compacter"],
}


@dataclass(kw_only=True)
class TuneArgs:
    _heading = "parameter-efficient tuning"

    tune: Mode = flag("full", "which weights are trained")
    tune_size: int | None = flag(None, "LoRA rank, prompt length or adapter width (default: by mode)", low=1, high=1e6)
    tune_alpha: float | None = flag(None, "lora: the update is scaled by alpha / rank (default: the rank)")
    tune_targets: tuple[Place, ...] = flag(("q", "v"), "lora: the projections that get an update")
    tune_dropout: float = flag(0.0, "lora: dropout on the update's input", high=1)
    tune_init: str = flag(_FIRST_PROMPT, "prompt: the text whose embeddings initialise the soft prompt, or random")
    tune_decoder_size: int = flag(0, "prompt: length of a second soft prompt, for a seq2seq decoder", high=1e6)
    tune_bottleneck: int = flag(0, "prefix: hidden size of an MLP that computes it; 0 uses no MLP", high=1e6)
    tune_factors: int = flag(2, "compacter: the number of Kronecker products in a weight", low=1, high=256)


@dataclass(kw_only=True)
class Args(TuneArgs, ModelArgs, RunArgs, DataArgs):
    """The flags that every script has."""

    upgraded = False  # Copies of f2b50c5's stored_kd.py read this.

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.test or self.dev) and not self.train and self.steps is None:
            self.steps = 0
        if self.cpu_offload and self.dtype == "fp16" and torch.cuda.is_available():
            raise Mistake("--cpu-offload would read fp16's loss scale before it has left the GPU; drop one of the two")

    @property
    def model_names(self) -> list[str]:
        """What --model, --student and --teacher name. One of several teachers is written NAME=TEACHER."""
        given = [getattr(self, role, ()) for role in ("model", "student", "teacher")]
        names = [name for one in given for name in ([one] if isinstance(one, str) else one)]
        return [name if os.path.exists(name) else name.split("=", 1)[-1] for name in names]

    def idle_flags(self) -> dict[str, str]:
        """The flags that would do nothing in this run, each with what it needs. A new run refuses them."""
        idle = {name: "--tune " + " or ".join(modes) for name, modes in _READ_BY.items() if self.tune not in modes}
        return idle if self.check else idle | dict.fromkeys(("gpus", "gpu_memory"), "--check")


Schedule = Literal["constant", "linear", "cosine", "noam"]
Metric = Literal["rougeL", "exact_match", "accuracy", "f1", "loss", "divergence"]


@dataclass(kw_only=True)
class OptimizerArgs(Args):
    """The common flags, and those that a script's `adamw`, `learning_rate` and `update` read."""

    _heading = "the optimizer"
    full_lr = 1e-4  # the default learning rate under --tune full

    lr: float = flag(None, "peak learning rate (default: FULL_LR, times a factor for the other --tune modes)")
    schedule: Schedule = flag("cosine", "the learning rate schedule after warm-up")
    warmup: float = flag(0.0, "steps of linear learning rate warm-up; under 1, a fraction of the run")
    weight_decay: float = flag(0.01, "AdamW's weight decay; biases and normalisation weights get none")
    betas: tuple[float, float] = flag((0.9, 0.999), "AdamW's beta1 and beta2", high=0.999999)
    clip: float = flag(1.0, "gradient clipping: the maximum gradient norm; 0 turns it off")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is None:
            self.lr = round(self.full_lr * LR_FACTORS[self.tune], 12)


@dataclass(kw_only=True)
class SamplingArgs(Args):
    """The common flags, and those that a script's `pick`, `sample` and `evaluate` read."""

    _heading = "sampling and evaluation"

    temperature: float = flag(None, "sampling temperature; 0 is greedy (default: 1, but see --eval-temperature)")
    top_k: int = flag(0, "sample among the k likeliest tokens; 0 is all")
    top_p: float = flag(1.0, "nucleus sampling: the probability mass to sample from", low=1e-6, high=1)
    repetition_penalty: float = flag(1.0, "a value over 1 makes repeated tokens less likely", low=1e-6)
    eval_temperature: float = flag(
        None,
        "sampling temperature in evaluation "
        "(default: greedy. If you give --temperature, --top-k, --top-p or --eval-seeds, it equals --temperature)",
    )
    eval_seeds: tuple[int, ...] = flag((), "evaluate by sampling, and average the metrics over these seeds")
    best_metric: Metric | None = flag(
        None,
        "the dev metric that picks best/; loss and divergence skip generating "
        "(default: the one that suits the references: accuracy or rougeL, and without any, loss)",
    )
    answer: Literal["text", "number", "choice", "python"] | None = flag(
        None, "how accuracy checks an answer. python RUNS it, with no sandbox (default: by the references)"
    )
    program_seconds: float = flag(10.0, "time limit of each program under --answer python", low=0.01)

    def __post_init__(self) -> None:
        super().__post_init__()
        asks_to_sample = self.temperature is not None or self.top_k or self.top_p < 1 or self.eval_seeds
        if self.temperature is None:
            self.temperature = 1.0
        if self.eval_temperature is None:
            self.eval_temperature = self.temperature if asks_to_sample else 0.0

    def idle_flags(self) -> dict[str, str]:
        return super().idle_flags() | ({} if self.answer == "python" else {"program_seconds": "--answer python"})

    @property
    def generates_on_dev(self) -> bool:
        return self.best_metric not in ("loss", "divergence")


@dataclass(kw_only=True)
class DistillationArgs(SamplingArgs, OptimizerArgs):
    """The flags of sampling and of the optimizer, with the teacher and the student."""

    _heading = "sampling and evaluation"

    teacher: str = flag(MISSING, "Hub name or folder of the teacher, already fine-tuned")
    student: str = flag(MISSING, "Hub name or folder of the student")

    @property
    def samples_in_training(self) -> bool:
        return True

    def idle_flags(self) -> dict[str, str]:
        idle = super().idle_flags()
        is_for_evaluation = self.eval_temperature == self.temperature and (
            self.temperature in (0, 1) or self.eval_seeds
        )
        if not (self.samples_in_training or is_for_evaluation or self.steps == 0):
            idle["temperature"] = "sampling in training. Did you mean --kd-temperature, or --eval-temperature?"
        return idle

    def for_teachers_answers(self) -> Self:
        """The flags under which a teacher writes answers to train on: greedy, unless sampling was asked for."""
        is_sampled = "temperature" in self.given or self.top_k or self.top_p < 1
        limit = self.max_answer_length if self.max_answer_length < UNLIMITED else LIMIT_WITHOUT_REFERENCES
        return self.changed(temperature=self.temperature if is_sampled else 0.0, max_new_tokens=limit)
