"""Supervised fine-tuning of a decoder, with answer checking for chain of thought.

The loss is the cross-entropy of the answers' tokens, -log q(y), as a mean over all of a step's tokens.
--loss-top-k gives BiLD's variant (Li, Zhou and Song, arXiv 2406.13555), and rows with reasoning and a
value give the supervised stage of ReFT (Luong et al., arXiv 2401.08967).

    torchrun --nproc_per_node 8 sft.py --model MODEL --train rows.jsonl

Shapes: B rows, N answer positions, V vocabulary.
Calling a model on a batch stands for its logits, [N, V], which are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import MISSING, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if __package__ and not TYPE_CHECKING:
    from . import common
else:
    import common

Answer = Literal["text", "number", "choice", "python"]


@dataclass(kw_only=True)
class Args(common.Args):
    model: str = common.flag(MISSING, "Hub name or folder of a decoder-only model")
    max_prompt_length: int = 512
    # The loss
    train_on_prompt: bool = common.flag(False, "put loss on the prompt's tokens too")
    label_smoothing: float = common.flag(0.0, "share of the target spread over the vocabulary, or the top k", high=1)
    loss_top_k: int | None = common.flag(None, "BiLD's loss, among the label and k - 1 rivals (default: off)", low=2)
    # Scoring
    answer: Answer | None = common.flag(
        None,
        "how `accuracy` judges a prediction. python RUNS it, in no sandbox "
        "(default: number or choice for rows with a value, else text)",
    )
    program_seconds: float = common.flag(10.0, "time limit of each program under --answer python", low=0.01)
    best_metric: Literal["rougeL", "exact_match", "accuracy", "f1", "loss"] | None = common.flag(
        None,
        "the dev score that picks best/; loss skips generating "
        "(default: loss for plain text, accuracy with --labels or where --answer checks a value, else rougeL)",
    )
    # The optimizer
    lr: float = common.flag(1e-4, "peak learning rate; the parameter-efficient modes want 1e-3 or more")
    schedule: Literal["constant", "linear", "cosine", "noam"] = common.flag("cosine", "the rate's shape after warm-up")
    warmup: float = common.flag(0.0, "steps of linear warm-up; under 1, a share of the run")
    weight_decay: float = common.flag(0.01, "of AdamW; biases and gains get none")
    betas: tuple[float, float] = common.flag((0.9, 0.999), "of AdamW", high=0.999999)
    clip: float = common.flag(1.0, "largest gradient norm; 0 is no limit")
    # Sampling
    temperature: float = common.flag(0.0, "of sampling; 0 is greedy")
    top_k: int = common.flag(0, "sample among the k likeliest tokens; 0 is all")
    top_p: float = common.flag(1.0, "sample among the likeliest tokens that make up this share", low=1e-6, high=1)
    repetition_penalty: float = common.flag(1.0, "over 1, tokens seen before become less likely", low=1e-6)
    eval_seeds: tuple[int, ...] = common.flag((), "scores are the mean over these sampling seeds (default: --seed)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            common.warn("--top-k and --top-p do nothing at --temperature 0; to sample, give --temperature 1")


# --- The method's maths ---


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """-log q(y) at each position: [N, V], [N] -> [N]."""
    return F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)


def top_k_cross_entropy(logits: Tensor, labels: Tensor, k: int, smoothing: float = 0.0) -> Tensor:
    """The same among the label and its k - 1 strongest rivals. A lower bound on cross-entropy, so not a perplexity."""
    rivals = logits.detach().scatter(1, labels[:, None], -math.inf).topk(min(k, logits.shape[-1]) - 1).indices
    candidates = logits.gather(1, torch.cat([labels[:, None], rivals], 1))  # [N, k], the label first
    return cross_entropy(candidates, torch.zeros_like(labels), smoothing)


def position_weights(batch: common.Batch, args: Args) -> Tensor:
    """[N]. Every token counts equally; with --loss-top-k every row does, times its `weights` field."""
    if args.loss_top_k is None:
        return torch.ones_like(batch.labels, dtype=torch.float32)
    weights = torch.tensor([example.row.get("weights", 1.0) for example in batch.examples], device=batch.row.device)
    return weights[batch.row] / batch.row.bincount()[batch.row]


def losses(logits: Tensor, labels: Tensor, weights: Tensor, args: Args) -> dict[str, Tensor]:
    if args.loss_top_k is None:
        return {"loss": weights * cross_entropy(logits, labels, args.label_smoothing)}
    return {"loss": weights * top_k_cross_entropy(logits, labels, args.loss_top_k, args.label_smoothing)}


# --- Sampling ---


def pick(logits: Tensor, history: Tensor, uniform: Tensor, args: Args) -> Tensor:
    """The next token of each row: logits [B, V], the tokens so far [B, L] and a uniform number each [B] -> [B]."""
    if args.repetition_penalty != 1:
        seen, penalty = logits.gather(1, history), args.repetition_penalty
        logits = logits.scatter(1, history, torch.where(seen > 0, seen / penalty, seen * penalty))
    if args.temperature == 0:
        return logits.argmax(-1)
    if 0 < args.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(args.top_k).values[:, -1:], -math.inf)
    probs = (logits / args.temperature).softmax(-1)
    if args.top_p < 1:
        ranked, order = probs.sort(dim=-1, descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= args.top_p  # The token that crosses the threshold stays.
        probs = probs.scatter(1, order, ranked.masked_fill(beyond, 0))
    cdf = probs.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[-1] - 1)  # only reached by NaN, which the loss then reports


def sample(model: common.Model, examples: Sequence[common.Example], key: Sequence[int], args: Args) -> list[list[int]]:
    """An answer to each prompt, with its end token if it got there.

    Each row draws from random numbers of its own, so its answer doesn't depend on its neighbours or on the ranks.
    """
    device, limit = common.device(), args.max_new_tokens
    draws = [np.random.default_rng([example.place, *key]).random(limit) for example in examples]
    uniform = torch.tensor(np.array(draws), device=device)  # [B, limit]
    stop_ids = torch.tensor(model.stop_ids, device=device)
    answers = torch.full((len(examples), limit), -1, device=device)
    rows = torch.arange(len(examples), device=device)  # the examples that are still in the decoder
    running, tokens = torch.ones_like(rows, dtype=torch.bool), None
    with model.decoder(examples, limit) as decoder:
        for t in range(limit):
            if len(rows) == 0:
                break
            logits = decoder.next_logits(tokens)
            tokens = pick(logits, decoder.history, uniform[rows, t], args)
            answers[rows, t] = tokens.where(running, -1)
            running &= (tokens[:, None] != stop_ids).all(-1)
            kept = decoder.drop_finished(running)
            rows, running, tokens = rows[kept], running[kept], tokens[kept]
    return [[token for token in answer if token >= 0] for answer in answers.tolist()]


# --- Training ---


def adamw(weights: Iterable[Tensor], args: Args) -> torch.optim.AdamW:
    weights = list(weights)
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": args.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=args.betas, fused=True)


def learning_rate(peak: float, step: int, total_steps: int, args: Args) -> float:
    """The rate at a step, counted from 1. The first step after the warm-up has the full rate."""
    warmup = int(args.warmup) if args.warmup >= 1 else round(args.warmup * total_steps)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "noam": math.sqrt(1 - progress),  # as PromptKD's code names it; not the Transformer's inverse square root
    }
    floor = min(peak, 1e-7) if args.schedule in ("cosine", "noam") else 0.0
    return floor + (peak - floor) * shares[args.schedule]


def update(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, lr: float, args: Args) -> float:
    """Clip, step and clear the gradients. Returns their norm before clipping. The scaler acts only in fp16."""
    for group in optimizer.param_groups:
        group["lr"] = lr
    scaler.unscale_(optimizer)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = nn.utils.clip_grad_norm_(weights, args.clip or math.inf)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm.item()


def train_step(
    model: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    lr: float,
    args: Args,
) -> common.Scores:
    batches = common.micro_batches(examples, args.micro_batch_size, whole_prompt=args.train_on_prompt)
    counts = common.sum_over_ranks({"tokens": sum(len(batch.labels) for batch in batches), "rows": len(examples)})
    count = counts["tokens" if args.loss_top_k is None else "rows"]
    total = 0.0
    for batch in model.accumulate(batches):
        logits, weights = model(batch, dropout=True), position_weights(batch, args)
        loss = common.chunked(partial(losses, args=args), logits, batch.labels, weights)["loss"] / count
        scaler.scale(loss * common.world_size()).backward()  # The ranks' gradients are averaged; we want their sum.
        total += loss.item()
    grad_norm = update(optimizer, scaler, lr, args)
    return common.sum_over_ranks({"loss": total}) | {"lr": lr, "grad_norm": grad_norm, "tokens": int(counts["tokens"])}


# --- Judging a chain of thought ---

# The program has one namespace, so solution() sees its imports and functions. It writes its value to a file,
# since it may print anything. sympy takes a second to import, and comes only when the program names it.
_RUNNER = """
import contextlib, math, resource, sys
source, seconds = open("program.py", encoding="utf-8").read(), int(sys.argv[1])
names = {"math": math, "__name__": "program"} | ({"sympy": __import__("sympy")} if "sympy" in source else {})
for kind, limit in (resource.RLIMIT_AS, 2**30), (resource.RLIMIT_FSIZE, 2**20), (resource.RLIMIT_CPU, seconds):
    resource.setrlimit(kind, (limit, limit))
sys.exit = lambda *_: None  # A program may end by calling it, and solution() is still to run.
exec(source, names)
value = names["solution"]()
with contextlib.suppress(TypeError, ValueError):
    value = float(value)  # a Fraction, or one of sympy's numbers
with open("value", "w", encoding="utf-8") as file:
    file.write(str(value))
"""


def run_program(source: str, seconds: float) -> str | None:
    """What the program's solution() returns, or None if it fails or passes a limit: time, 1 GiB, 1 MiB a file.

    This is NO SANDBOX. The limits stop accidents; the program can still read, write and connect wherever you can.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        Path(folder, "program.py").write_text(source, "utf-8")
        command = [sys.executable, "-I", "-c", _RUNNER, str(math.ceil(seconds) + 1)]
        env = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}  # and no one's keys
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        value = Path(folder, "value")
        return value.read_text("utf-8", "replace")[:1000] if process.wait() == 0 and value.is_file() else None


def parse_number(text: str) -> float | None:
    """A lone number, which may carry a sign, commas between thousands, a currency mark or a full stop."""
    text = re.sub(r"[$€£¥₹]\s*", "", text).strip().replace("−", "-").removesuffix(".")
    is_number = re.fullmatch(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", text)
    return float(text.replace(",", "")) if is_number else None


def same_value(found: str, reference: str, as_number: bool) -> bool:
    if as_number:
        a, b = parse_number(found), parse_number(reference)
        return a is not None and b is not None and abs(a - b) <= 0.01 + 1e-9
    a_choice, b_choice = (re.sub("['\"]", "", text).strip().removesuffix(".").lower() for text in (found, reference))
    return a_choice == b_choice


def checks_value(example: common.Example, args: Args) -> bool:
    return args.answer in ("number", "choice", "python") or (args.answer is None and "value" in example.row)


def judge(prediction: common.Prediction, example: common.Example, args: Args) -> common.Prediction:
    """Where the answer is a value, `accuracy` says whether the reasoning ended in the right one."""
    if not checks_value(example, args) or not example.references:
        return prediction
    text = prediction.shown["prediction"]
    if args.answer == "python":
        found = run_program(text, args.program_seconds)
    else:
        found = text.rpartition(common.COT_MARKER.strip())[2].strip()
    right = found is not None and any(
        same_value(found, reference, args.answer != "choice" and parse_number(reference) is not None)
        for reference in example.references
    )
    scores = {"accuracy": 100.0 * right, "length": prediction.scores["length"]}  # ROUGE says nothing of a value.
    return common.Prediction(prediction.place, prediction.shown | {"value": found}, scores)


# --- Scoring ---


def _scoring_losses(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": cross_entropy(logits, labels)}


@torch.no_grad()
def evaluate(
    model: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """Plain cross-entropy on the references, whatever the training loss, and the scores of the model's answers."""
    sums: Counter[str] = Counter()
    predictions: list[common.Prediction] = []
    for examples in split.shares(args.eval_batch_size):
        for batch in common.micro_batches([e for e in examples if e.answer or e.learned], args.micro_batch_size):
            loss = common.chunked(_scoring_losses, model(batch), batch.labels)["loss"]
            sums.update({"loss": loss.item(), "tokens": batch.answer_tokens})
        prompts = [example for example in examples if "text" not in example.row]  # Plain text asks nothing.
        for seed in (args.eval_seeds or [args.seed]) if generate else []:
            answers = sample(model, prompts, (seed, 0), args)
            decoded = [common.predict(e, a, model, seed) for e, a in zip(prompts, answers, strict=True)]
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                predictions += pool.map(partial(judge, args=args), decoded, prompts)
    predictions = common.gather_predictions(predictions)
    return {"count": len(split)} | common.token_means(sums) | common.mean_scores(predictions), predictions


# --- The run ---


def _main_metric(example: common.Example, args: Args) -> str:
    if "text" in example.row:
        return "loss"
    return "accuracy" if checks_value(example, args) or args.labels else "rougeL"


def _show(example: common.Example, model: common.Model, args: Args) -> None:
    learned = list(range(1, len(example.prompt))) if args.train_on_prompt else example.learned
    common.show_example(replace(example, learned=learned), model.tokenizer)
    if args.answer is None and "value" in example.row and "def solution(" in model.decode(example.answer):
        common.warn("the reasoning is programs, whose values are found only with --answer python")


def main(args: Args) -> None:
    with common.Run("sft", args) as run:
        model = common.Model(args.model, args)
        data = common.load_data(args, common.Encoder(model, args), run.scratch, sample="instructions.jsonl")
        run.begin(data)
        if data.train:
            _show(data.train[0], model, args)

        model.load()
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        for step in run.steps(len(data.train), model.weights, [optimizer], scaler):
            lr = learning_rate(args.lr, step, run.total_steps, args)
            run.log(step, train_step(model, optimizer, scaler, data.train.step_share(step, args), lr, args))
            if data.dev and run.eval_due(step):
                metric = args.best_metric or _main_metric(data.dev[0], args)
                run.report_dev(step, *evaluate(model, data.dev, args, metric != "loss"), metric, model.save)
            run.checkpoint(step)
        run.save_final(model.save)

        if data.tests and run.best:
            model.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(model, split, args))
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
