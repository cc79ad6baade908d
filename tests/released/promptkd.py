"""PromptKD: distil from a teacher that learns a soft prompt, to meet its student halfway.

Kim, Jang and Yang (2024), arXiv 2402.12842. With q the student, p_P the frozen teacher under the soft prompt P,
and p_0 the teacher without it, step k of K has three phases:

    1. The student answers a batch of prompts.
    2. P minimises            KL(p_P || q) + c (1 - k/K) KL(p_P || p_0)    on those answers.
    3. The student minimises  KL(q || p_P)                                 on them, under the new P.

    torchrun --nproc_per_node 8 promptkd.py --teacher TEACHER --student STUDENT --train rows.jsonl

Shapes: B rows, N answer positions, D embedding width, V vocabulary, m soft tokens.
Calling a model on a batch stands for its logits, [N, V], which are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

if __package__ and not TYPE_CHECKING:
    from . import common
else:
    import common

Direction = Literal["forward", "reverse"]


@dataclass(kw_only=True)
class Args(common.Args):
    teacher: str = common.flag(MISSING, "Hub name or folder of the teacher, already fine-tuned")
    student: str = common.flag(MISSING, "Hub name or folder of the student")
    # The method
    prompt_length: int = common.flag(7, "m, the number of vectors in the teacher's soft prompt", low=1)
    prompt_init: str = common.flag(
        "Suppose you are a student.", "what the soft prompt starts as: a text, pad or random"
    )
    prompt_lr: float | None = common.flag(None, "peak learning rate of the soft prompt (default: --lr)")
    guide_kl: Direction = common.flag("reverse", "reverse is KL(p_P || q), forward KL(q || p_P)")
    base_kl: Direction = common.flag("reverse", "reverse is KL(p_P || p_0), forward KL(p_0 || p_P)")
    base_coef: float = common.flag(1.0, "c, the anchor's weight before it fades")
    teacher_dropout: bool = common.flag(False, "turn the teacher's dropout on in phase 2, as the published code does")
    exposure_bias: bool = common.flag(False, "report the ExAccErr curve of each --test, or else of the dev rows")
    exposure_samples: int = common.flag(3, "answers per prompt and model for --exposure-bias", low=1)
    best_metric: Literal["rougeL", "exact_match", "accuracy", "f1", "loss", "divergence"] = common.flag(
        "rougeL", "the dev score that picks best/; loss and divergence skip generating"
    )
    # The optimizers
    lr: float = common.flag(5e-5, "peak learning rate")
    schedule: Literal["constant", "linear", "cosine", "noam"] = common.flag(
        "constant", "the rate's shape after warm-up"
    )
    warmup: float = common.flag(0.0, "steps of linear warm-up; under 1, a share of the run")
    weight_decay: float = common.flag(0.01, "of AdamW; biases and gains get none")
    betas: tuple[float, float] = common.flag((0.9, 0.999), "of AdamW", high=0.999999)
    clip: float = common.flag(1.0, "largest gradient norm; 0 is no limit")
    # Sampling
    temperature: float = common.flag(1.0, "of sampling; 0 is greedy")
    top_k: int = common.flag(0, "sample among the k likeliest tokens; 0 is all")
    top_p: float = common.flag(1.0, "sample among the likeliest tokens that make up this share", low=1e-6, high=1)
    repetition_penalty: float = common.flag(1.0, "over 1, tokens seen before become less likely", low=1e-6)
    eval_seeds: tuple[int, ...] = common.flag((), "scores are the mean over these sampling seeds (default: --seed)")


# --- The method's maths ---


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q) at each position, from finite logits: [N, V], [N, V] -> [N]."""
    log_p, log_q = p_logits.float().log_softmax(-1), q_logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def prompt_losses(
    prompted: Tensor, student: Tensor, bare: Tensor | None = None, *, anchor: float, args: Args
) -> dict[str, Tensor]:
    """Phase 2's loss and its terms, from the logits of p_P, q and p_0. "Reverse" makes p_P KL's first argument."""
    guide = kl(prompted, student) if args.guide_kl == "reverse" else kl(student, prompted)
    if bare is None:
        return {"loss": guide, "guide_kl": guide}
    base = kl(prompted, bare) if args.base_kl == "reverse" else kl(bare, prompted)
    return {"loss": guide + anchor * base, "guide_kl": guide, "base_kl": base}


def student_losses(student: Tensor, prompted: Tensor) -> dict[str, Tensor]:
    """Phase 3's loss. The direction switches don't touch it, and there is no cross-entropy term."""
    return {"loss": kl(student, prompted)}


def initial_prompt(teacher: common.Model, args: Args) -> nn.Parameter:
    """P, [m, D], which goes before the teacher's input embeddings and takes positions 0 to m - 1."""
    tokenizer = teacher.tokenizer
    if args.prompt_init in ("pad", "random"):
        ids = [tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id]
    elif not (ids := tokenizer.encode(args.prompt_init)):
        raise common.Mistake(f"--prompt-init {args.prompt_init!r} has no tokens; give a text, pad or random")
    vectors = teacher.embed((ids * args.prompt_length)[: args.prompt_length]).float()  # cut, or repeated in a cycle
    if args.prompt_init == "random":
        vectors.copy_(torch.randn(vectors.shape, generator=torch.Generator().manual_seed(args.seed)))
    return nn.Parameter(vectors)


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
    student: common.Model,
    teacher: common.Model,
    soft_prompt: nn.Parameter,
    optimizers: Sequence[torch.optim.Optimizer],
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    step: int,
    total_steps: int,
    args: Args,
) -> tuple[common.Scores, list[list[int]]]:
    """One update of the soft prompt and one of the student. Returns the metrics and this rank's answers."""
    prompt_optimizer, student_optimizer = optimizers

    # 1. The student answers. Both updates are scored on these answers, never on references.
    answers = sample(student, examples, (args.seed, step), args)
    answered = [example.with_answer(answer) for example, answer in zip(examples, answers, strict=True)]
    batches = common.micro_batches(answered, args.micro_batch_size)
    unfinished = sum(answer[-1] not in student.stop_ids for answer in answers)
    counts = common.sum_over_ranks({"tokens": sum(map(len, answers)), "rows": len(answers), "unfinished": unfinished})
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = counts["tokens"] / common.world_size()

    # 2. The prompt draws the teacher toward the student. An anchor to the bare teacher
    #    steadies the first steps, and has faded out by the last.
    anchor = args.base_coef * (1 - step / total_steps)
    sums: Counter[str] = Counter()
    for batch in batches:
        with torch.no_grad():
            q = student(batch)
            bare = [teacher(batch)] if anchor > 0 else []
        prompted = teacher(batch, prefix=soft_prompt, dropout=args.teacher_dropout)
        losses = common.chunked(partial(prompt_losses, anchor=anchor, args=args), prompted, q, *bare)
        scaler.scale(losses["loss"] / tokens_per_rank).backward()
        sums.update({"prompt_loss" if name == "loss" else name: value.item() for name, value in losses.items()})
    if common.world_size() > 1:  # DDP and FSDP know nothing of the prompt.
        dist.all_reduce(soft_prompt.grad, dist.ReduceOp.AVG)
    prompt_lr = learning_rate(args.lr if args.prompt_lr is None else args.prompt_lr, step, total_steps, args)
    prompt_grad_norm = update(prompt_optimizer, scaler, prompt_lr, args)

    # 3. The student learns from the teacher under the *updated* prompt.
    for batch in student.accumulate(batches):
        with torch.no_grad():
            prompted = teacher(batch, prefix=soft_prompt)
        loss = common.chunked(student_losses, student(batch, dropout=True), prompted)["loss"]
        scaler.scale(loss / tokens_per_rank).backward()
        sums.update({"loss": loss.item()})
    lr = learning_rate(args.lr, step, total_steps, args)
    grad_norm = update(student_optimizer, scaler, lr, args)

    metrics = {name: total / counts["tokens"] for name, total in common.sum_over_ranks(sums).items()}
    metrics |= {"lr": lr, "grad_norm": grad_norm, "prompt_grad_norm": prompt_grad_norm}
    return metrics | {"tokens": int(counts["tokens"]), "hit_limit": counts["unfinished"] / counts["rows"]}, answers


# --- Scoring ---


def _scoring_losses(student: Tensor, bare: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": F.cross_entropy(student, labels, reduction="none"), "divergence": kl(student, bare)}


@torch.no_grad()
def evaluate(
    student: common.Model, teacher: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and KL(q || p_0) on the references, and the scores of the student's own answers."""
    sums: Counter[str] = Counter()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        for batch in common.micro_batches([e for e in examples if e.answer or e.learned], args.micro_batch_size):
            losses = common.chunked(_scoring_losses, student(batch), teacher(batch), batch.labels)
            sums.update({name: value.item() for name, value in losses.items()} | {"tokens": batch.answer_tokens})
        for seed in (args.eval_seeds or [args.seed]) if generate else []:
            answers = sample(student, examples, (seed, 0), args)
            predictions += [common.predict(e, a, student, seed) for e, a in zip(examples, answers, strict=True)]
    predictions = common.gather_predictions(predictions)
    return {"count": len(split)} | common.token_means(sums) | common.mean_scores(predictions), predictions


def _stepwise_kl(
    student: common.Model, teacher: common.Model, answered: Sequence[common.Example], args: Args
) -> Tensor:
    """KL(p_0 || q) at each step of each answer, [B, --max-new-tokens], and NaN once an answer has ended."""
    errors = torch.full((len(answered), args.max_new_tokens), math.nan, dtype=torch.float64)
    for rows in common.split_in_step(range(len(answered)), args.micro_batch_size):
        batch = common.Batch([answered[row] for row in rows])
        p, q = teacher(batch).hidden, student(batch).hidden
        for i, row in enumerate(rows):  # An answer at a time keeps the logits small.
            steps = kl(teacher.head(p[batch.row == i]), student.head(q[batch.row == i]))
            errors[row, : len(steps)] = steps.cpu()
    return errors


@torch.no_grad()
def exposure_bias(student: common.Model, teacher: common.Model, split: common.Split, args: Args) -> common.Scores:
    """ExAccErr(l) = 100 (R(l) - E(l)) / E(l), for each length l (Arora et al., arXiv 2204.01171).

    Both add up KL(p_0 || q) over an answer's first l steps: R along the student's answers, E along the teacher's.
    """

    def accumulated(author: common.Model) -> list[float]:
        total = torch.zeros(args.max_new_tokens, dtype=torch.float64)
        for examples in split.shares(args.eval_batch_size):
            errors = []
            for draw in range(args.exposure_samples):
                answers = sample(author, examples, (args.seed, 0, draw), args)
                answered = [example.with_answer(answer) for example, answer in zip(examples, answers, strict=True)]
                errors.append(_stepwise_kl(student, teacher, answered, args))
            total += torch.stack(errors).nanmean(0).nansum(0)  # A step's mean is over a prompt's answers still running.
        return torch.stack(common.gather(total)).sum(0).cumsum(0).tolist()

    curve = enumerate(zip(accumulated(student), accumulated(teacher), strict=True), 1)
    return {f"exaccerr/{length}": 100 * (r - e) / e for length, (r, e) in curve if e > 0}


# --- The run ---


def main(args: Args) -> None:
    with common.Run("promptkd", args) as run:
        student = common.Model(args.student, args)
        teacher = common.Model(args.teacher, args, trained=False, prefix_length=args.prompt_length)
        common.pair_models(teacher, student)
        encode = common.Encoder(student, args, needs_answer=False, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch, sample="instructions.jsonl")
        if args.exposure_bias and not (data.tests or data.dev):
            raise common.Mistake("--exposure-bias needs rows to measure it on; give --test")
        run.begin(data)
        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)

        teacher.load()
        student.load()
        soft_prompt = initial_prompt(teacher, args)
        optimizers = [adamw([soft_prompt], args), adamw(student.weights.values(), args)]
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        def save(folder: Path) -> None:
            student.save(folder)
            if common.rank() == 0:
                version = {"format_version": str(common.FORMAT_VERSION)}
                save_file({"prompt": soft_prompt.detach().cpu()}, folder / "teacher_prompt.safetensors", version)

        for step in run.steps(len(data.train), student.weights | {"soft_prompt": soft_prompt}, optimizers, scaler):
            examples = data.train.step_share(step, args)
            metrics, answers = train_step(
                student, teacher, soft_prompt, optimizers, scaler, examples, step, run.total_steps, args
            )
            run.log(step, metrics)
            if answers and (step - 1) % max(5, run.total_steps // 20) == 0:
                common.say(f"  ...{examples[0].text[-100:]!r}\n  -> {student.tokenizer.decode(answers[0])[:300]!r}")
            if data.dev and run.eval_due(step):
                generate = args.best_metric not in ("loss", "divergence")
                run.report_dev(step, *evaluate(student, teacher, data.dev, args, generate), args.best_metric, save)
            run.checkpoint(step)
        run.save_final(save)

        final_splits = data.tests or ({"dev": data.dev} if data.dev and args.exposure_bias else {})
        if final_splits and run.best:
            student.load(run.best)
        for name, split in final_splits.items():
            scores, predictions = evaluate(student, teacher, split, args)
            scores |= exposure_bias(student, teacher, split, args) if args.exposure_bias else {}
            run.report_test(name, scores, predictions)
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
