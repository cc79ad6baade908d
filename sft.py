"""Supervised fine-tuning of a decoder, with answer checking for chain of thought.

The loss is the cross-entropy of the answers' tokens, -log q(y), as a mean over all of a step's tokens.
--loss-top-k gives BiLD's variant (Li, Zhou and Song, arXiv 2406.13555), and rows with reasoning and a
value give the supervised stage of ReFT (Luong et al., arXiv 2401.08967).

    torchrun --nproc_per_node 8 sft.py --model MODEL --train rows.jsonl

Shapes: B rows, N answer positions, V vocabulary. q is the model's next-token distribution, and y the true token.
Calling a model on a batch stands for its logits, [N, V], which are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or (not __package__ and find_spec("common")):
    import common  # the file beside this one
elif __package__ and find_spec(".common", __package__):
    from . import common
else:
    from plainkd import common  # the installed package, so that a fork is one file

Schedule = Literal["constant", "linear", "cosine", "noam"]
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
    schedule: Schedule = common.flag("cosine", "the rate's shape after warm-up")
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
    k = min(k, logits.shape[-1])
    others = logits.detach().scatter(1, labels[:, None], -math.inf)
    rivals = others.topk(k - 1).indices
    candidates = torch.cat([labels[:, None], rivals], 1)  # [N, k], the label first
    return cross_entropy(logits.gather(1, candidates), torch.zeros_like(labels), smoothing)


def position_weights(batch: common.Batch, args: Args) -> Tensor:
    """[N]. Every token counts equally; with --loss-top-k every row does, times its `weights` field."""
    ones = torch.ones_like(batch.labels, dtype=torch.float32)
    if args.loss_top_k is None:
        return ones
    weights = batch.at_positions(lambda example: example.row.get("weights", 1.0))
    lengths = batch.per_answer(ones)  # [B]
    return weights / lengths[batch.row]


def losses(logits: Tensor, labels: Tensor, weights: Tensor, args: Args) -> dict[str, Tensor]:
    if args.loss_top_k is None:
        loss = cross_entropy(logits, labels, args.label_smoothing)
    else:
        loss = top_k_cross_entropy(logits, labels, args.loss_top_k, args.label_smoothing)
    return {"loss": weights * loss}


# --- Sampling ---


def pick(logits: Tensor, history: Tensor, uniform: Tensor, args: Args) -> Tensor:
    """The next token of each row: logits [B, V], the tokens so far [B, L] and a uniform number each [B] -> [B]."""
    penalty = args.repetition_penalty
    if penalty != 1:
        seen = logits.gather(1, history)
        lowered = torch.where(seen > 0, seen / penalty, seen * penalty)
        logits = logits.scatter(1, history, lowered)
    if args.temperature == 0:
        return logits.argmax(-1)
    vocabulary = logits.shape[-1]
    if 0 < args.top_k < vocabulary:
        least = logits.topk(args.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probs = (logits / args.temperature).softmax(-1)
    if args.top_p < 1:
        ranked, order = probs.sort(dim=-1, descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= args.top_p  # The token that crosses the threshold stays.
        probs = probs.scatter(1, order, ranked.masked_fill(beyond, 0))
    cdf = probs.cumsum(-1, dtype=torch.float64)
    drawn = uniform[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, drawn, right=True)
    return tokens[:, 0].clamp(max=vocabulary - 1)  # only reached by NaN, which the loss then reports


def _write_answers(decoder: common.Decoder, uniform: Tensor, stop_ids: Tensor, args: Args) -> Tensor:
    """The sampling loop: a uniform number for each row and step, [B, steps] -> a token for each, or -1 past the end."""
    answers = torch.full_like(uniform, -1, dtype=torch.long)
    rows = torch.arange(len(answers), device=answers.device)  # those that are still in the decoder
    running = torch.ones_like(rows, dtype=torch.bool)
    tokens = None
    for i in range(args.max_new_tokens):
        logits = decoder.next_logits(tokens)
        tokens = decoder.call(pick, logits, decoder.history, uniform[:, i], args)  # On a GPU, this replays a graph.
        answers[rows, i] = tokens
        running &= torch.isin(tokens, stop_ids, invert=True)
        kept = decoder.drop_finished(running)
        rows, running = rows[kept], running[kept]
        tokens, uniform = tokens[kept], uniform[kept]
        if len(rows) == 0:
            break
    ends = torch.isin(answers, stop_ids)  # A finished row may have stayed for a few more steps.
    ends_before = ends.cumsum(1) - ends.long()
    return answers.masked_fill(ends_before > 0, -1)


def sample(model: common.Model, examples: Sequence[common.Example], key: Sequence[int], args: Args) -> list[list[int]]:
    """An answer to each prompt, with its end token if it got there.

    Each row draws from random numbers of its own, so its answer doesn't depend on its neighbours or on the ranks.
    """
    limit = args.max_new_tokens
    stop_ids = common.to_device(model.stop_ids)
    answers = []
    for prompts, decoder in model.decoders(examples, limit):  # all at once, if their cache fits in memory
        draws = [np.random.default_rng([prompt.place, *key]).random(limit) for prompt in prompts]
        uniform = common.to_device(np.array(draws), torch.float64)
        for tokens in _write_answers(decoder, uniform, stop_ids, args).tolist():
            answers.append([token for token in tokens if token >= 0])
    return answers


# --- Training ---


def load(model: common.Model, args: Args, folder: Path | None = None) -> None:
    """Read a model's weights, or those saved in `folder`, and spread it over the ranks."""
    if args.parallel == "fsdp":
        model.load_with_fsdp(folder)  # fully_shard on every layer: each rank holds a part of each weight
    else:
        model.load_with_ddp(folder)  # DistributedDataParallel: each rank holds a copy


def adamw(weights: Iterable[Tensor], args: Args) -> torch.optim.AdamW:
    weights = list(weights)
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": args.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=args.betas, fused=True)


def learning_rate(peak: float, step: int, total_steps: int, args: Args) -> float:
    """The rate at a step, counted from 1. The first step after the warm-up has the full rate."""
    warmup = int(args.warmup)
    if args.warmup < 1:
        warmup = round(args.warmup * total_steps)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "noam": math.sqrt(1 - progress),  # as PromptKD's code names it; not the Transformer's inverse square root
    }
    floor = 0.0
    if args.schedule in ("cosine", "noam"):
        floor = min(peak, 1e-7)
    return floor + (peak - floor) * shares[args.schedule]


def update(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, lr: float, args: Args) -> float:
    """Clip, step and clear the gradients. Returns their norm before clipping. The scaler acts only in fp16."""
    weights = []
    for group in optimizer.param_groups:
        group["lr"] = lr
        weights += group["params"]
    scaler.unscale_(optimizer)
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
    batches = model.micro_batches(examples, whole_prompt=args.train_on_prompt)
    tokens = sum(len(batch.labels) for batch in batches)
    counts = common.sum_over_ranks({"tokens": tokens, "rows": len(examples)})
    count = counts["tokens" if args.loss_top_k is None else "rows"]

    objective = partial(losses, args=args)
    sums = common.Sums()
    for batch in model.accumulate(batches):
        logits = model(batch, dropout=True)
        weights = position_weights(batch, args)
        loss = common.chunked(objective, logits, batch.labels, weights)["loss"] / count
        loss = loss + logits.balancing_loss / counts["tokens"]  # 0, unless the model is a mixture of experts
        # Here DDP or FSDP averages the gradients over the ranks. We want their sum.
        scaler.scale(loss * common.world_size()).backward()
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)

    return {
        "loss": common.sum_over_ranks(sums)["loss"],
        "lr": lr,
        "grad_norm": grad_norm,
        "tokens": int(counts["tokens"]),
    }


# --- Scoring ---

# How a value is found and judged. These can be imported from here as well as from common.
checks_value, judge, same_value = common.checks_value, common.judge, common.same_value
parse_number, run_program = common.parse_number, common.run_program


def predict(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[common.Prediction]:
    """The model's answer to each prompt under each of --eval-seeds, with its scores."""
    prompts = [example for example in examples if "text" not in example.row]  # Plain text asks nothing.
    predictions = []
    for seed in args.eval_seeds or [args.seed]:
        answers = sample(model, prompts, (seed, 0), args)
        scored = map(partial(common.predict, model=model, seed=seed), prompts, answers)
        predictions += common.judge_all(list(scored), prompts, args)
    return predictions


def _scoring_losses(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": cross_entropy(logits, labels)}


@torch.no_grad()
def evaluate(
    model: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """Plain cross-entropy on the references, whatever the training loss, and the scores of the model's answers."""
    sums = common.Sums()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        answered = [example for example in examples if example.answer or example.learned]
        for batch in model.micro_batches(answered):
            values = common.chunked(_scoring_losses, model(batch), batch.labels)
            sums.add(**values, tokens=batch.answer_tokens)
        if generate:
            predictions += predict(model, examples, args)
    predictions = common.gather_predictions(predictions)
    scores = common.token_means(sums) | common.mean_scores(predictions)
    return {"count": len(split)} | scores, predictions


# --- The run ---


def _main_metric(example: common.Example, args: Args) -> str:
    if "text" in example.row:
        return "loss"
    if checks_value(example, args) or args.labels:
        return "accuracy"
    return "rougeL"


def _show(example: common.Example, model: common.Model, args: Args) -> None:
    if args.train_on_prompt:
        example = replace(example, learned=list(range(1, len(example.prompt))))
    common.show_example(example, model.tokenizer)
    is_program = "value" in example.row and "def solution(" in model.decode(example.answer)
    if is_program and args.answer is None:
        common.warn("the reasoning is programs, whose values are found only with --answer python")


def main(args: Args) -> None:
    with common.Run("sft", args) as run:
        model = common.Model(args.model, args)
        encode = common.Encoder(model, args)
        data = common.load_data(args, encode, run.scratch, sample="instructions.jsonl")
        if args.check:
            common.estimate_memory(data, model)
        run.begin(data, model)
        if data.train:
            _show(data.train[0], model, args)

        load(model, args)
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        for step in run.steps(len(data.train), model.weights, [optimizer], scaler):
            examples = data.train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(model, optimizer, scaler, examples, lr, args)
            run.log(step, metrics)
            if data.dev and run.eval_due(step):
                metric = args.best_metric or _main_metric(data.dev[0], args)
                scores, predictions = evaluate(model, data.dev, args, generate=metric != "loss")
                run.report_dev(step, scores, predictions, metric, model.save)
            run.checkpoint(step)
        run.save_final(model.save)

        if data.tests and run.best:
            load(model, args, run.best)
        for name, split in data.tests.items():
            scores, predictions = evaluate(model, split, args)
            run.report_test(name, scores, predictions)
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
