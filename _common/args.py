"""The flags that every script has."""

import re
from dataclasses import dataclass
from typing import Literal

from .errors import Mistake, blame
from .fields import template_fields
from .flags import flag


@dataclass(kw_only=True)
class DataArgs:
    _heading = "rows"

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
    chat_variables: tuple[str, ...] = flag((), "for the chat template, each as NAME=VALUE: enable_thinking=false")
    template_date: str = flag("", "YYYY-MM-DD, for chat templates that print one (default: the day the run began)")
    row_format: int | None = flag(None, "1 encodes rows as runs of format 1 do (default: the run's own)", low=1, high=2)
    paper_scoring: bool = flag(False, "judge answers by the papers' cruder rules, to compare with their figures")

    def __post_init__(self) -> None:
        _check_format_string("--template", self.template)
        _check_format_string("--target", self.target)
        _check_pairs("--columns", self.columns, "NEW=OLD")
        _check_pairs("--chat-variables", self.chat_variables, "NAME=VALUE")


def _check_format_string(option: str, text: str) -> None:
    if text in ("auto", "alpaca", "chat", "cot"):
        return
    with blame(f"{option} {text!r}", ValueError):
        if not template_fields(text):
            raise Mistake("give auto, alpaca, chat, cot, or a format string with a field, like '{question}'")


def _check_pairs(option: str, pairs: tuple[str, ...], form: str) -> None:
    for pair in pairs:
        if not re.fullmatch(r"[^=]+=.+", pair):
            raise Mistake(f"{option} {' '.join(pairs)}: write each as {form}")


class _Untouched(int):
    """A default that can be told from the same number given by the user."""


@dataclass(kw_only=True)
class RunArgs:
    _heading = "the run"

    out: str = flag("", "the run's folder; the same command resumes it (default: runs/<script>-<hash>)", free=True)
    epochs: int = flag(3, "passes over the training rows", low=1)
    steps: int | None = flag(None, "optimizer steps, in place of --epochs; 0 only scores (default: by --epochs)")
    batch_size: int = flag(16, "examples per optimizer step, over all ranks", low=1)
    micro_batch_tokens: int | None = flag(
        None,
        "tokens per forward pass on one rank; never changes the result. 0 goes by --micro-batch-size "
        "(default: 2048 on a CPU, what fits up to 16384 on a GPU, and 0 if --micro-batch-size is given)",
        free=True,
    )
    micro_batch_size: int = flag(_Untouched(8), "examples per forward pass, in place of tokens", low=1, free=True)
    eval_batch_size: int = flag(32, "examples that one rank decodes at once in scoring", low=1, free=True)
    seed: int = flag(0, "of the rows' order, sampling, dropout and new weights", high=2**32 - 1)
    no_shuffle: bool = flag(False, "train in the file's order")
    eval_every: int | None = flag(None, "steps between dev scores; 0 is never (default: an epoch)")
    save_every: int | None = flag(None, "steps between checkpoints; 0 is never (default: an epoch)", free=True)
    keep: int = flag(2, "how many checkpoints to keep; 0 is all", free=True)
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "send the metrics there as well", free=True)
    check: bool = flag(False, "describe the rows and what the run would need, with no weights and no files", free=True)
    gpus: int = flag(1, "for --check: how many GPUs the run would have", low=1, free=True)
    gpu_memory: float = flag(80.0, "for --check: GiB on each of them", low=1e-3, free=True)

    @property
    def batches_by_tokens(self) -> bool:
        if self.micro_batch_tokens is None:
            return isinstance(self.micro_batch_size, _Untouched)
        return self.micro_batch_tokens > 0


@dataclass(kw_only=True)
class ModelArgs:
    _heading = "models"

    tokenizer: str = flag("", "Hub name or folder (default: the model's own)")
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", "of the computation; auto is bf16 where native")
    save_dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "of best/ and final/; auto is bf16 for a model stored and trained in bf16, else fp32", free=True
    )
    dropout: float | None = flag(None, "overrides every dropout of the trained model (default: its own)", high=1)
    parallel: Literal["ddp", "fsdp"] = flag("ddp", "fsdp shards the models and the optimizer", free=True)
    cpu_offload: bool = flag(False, "with fsdp on GPUs, keep the shards in main memory", free=True)
    activation_checkpointing: bool = flag(False, "recompute each layer in the backward pass, to save memory", free=True)
    compile: bool = flag(False, "torch.compile each layer for training", free=True)
    trust_remote_code: bool = flag(False, "run the code in a model's repository, and kernels from the Hub", free=True)


Mode = Literal["full", "lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"]
Place = Literal["q", "k", "v", "o", "gate", "up", "down"]


@dataclass(kw_only=True)
class TuneArgs:
    _heading = "parameter-efficient tuning"

    tune: Mode = flag("full", "which weights are trained")
    tune_size: int | None = flag(None, "rank, length or bottleneck (default: see docs/tuning.md)", low=1, high=1e6)
    tune_alpha: float | None = flag(None, "lora: the update is scaled by alpha / rank (default: the rank)")
    tune_targets: tuple[Place, ...] = flag(("q", "v"), "lora: the projections that get an update")
    tune_dropout: float = flag(0.0, "lora: dropout on the update's input", high=1)
    tune_init: str = flag("random", "prompt: the text whose embeddings it starts from, or random")
    tune_decoder_size: int = flag(0, "prompt: length of a second one, in an encoder-decoder's decoder", high=1e6)
    tune_bottleneck: int = flag(0, "prefix: hidden width of the network that makes it; 0 is a free table", high=1e6)
    tune_factors: int = flag(2, "compacter: the number of Kronecker products in a weight", low=1, high=256)


@dataclass(kw_only=True)
class Args(TuneArgs, ModelArgs, RunArgs, DataArgs):
    """The flags that every script has."""
