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
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

if TYPE_CHECKING or (not __package__ and find_spec("common")):
    import common  # the file beside this one
elif __package__ and find_spec(".common", __package__):
    from . import common
else:
    from plainkd import common  # the installed package, so that a fork is one file

Schedule = Literal["constant", "linear", "cosine", "noam"]
Direction = Literal["forward", "reverse"]
Answer = Literal["text", "number", "choice", "python"]
Metric = Literal["rougeL", "exact_match", "accuracy", "f1", "loss", "divergence"]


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
    # Scoring
    exposure_bias: bool = common.flag(False, "report the ExAccErr curve of each --test, or else of the dev rows")
    exposure_samples: int = common.flag(3, "answers per prompt and model for --exposure-bias", low=1)
    answer: Answer | None = common.flag(
        None, "how `accuracy` judges a prediction. python RUNS it, in no sandbox (default: number if a row has a value)"
    )
    program_seconds: float = common.flag(10.0, "time limit of each program under --answer python", low=0.01)
    best_metric: Metric = common.flag(
        "rougeL", "the dev score that picks best/, or accuracy for values; loss and divergence skip generating"
    )
    no_baselines: bool = common.flag(False, "don't score the untrained student and the teacher on dev", free=True)
    # The optimizers
    lr: float = common.flag(5e-5, "peak learning rate")
    schedule: Schedule = common.flag("constant", "the rate's shape after warm-up")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.answer not in (None, "text") and self.best_metric == "rougeL":
            self.best_metric = "accuracy"  # ROUGE says nothing of a value.

    @property
    def generates_on_dev(self) -> bool:
        return self.best_metric not in ("loss", "divergence")


# --- The method's maths ---


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q) at each position, from finite logits: [N, V], [N, V] -> [N]."""
    log_p = p_logits.float().log_softmax(-1)
    log_q = q_logits.float().log_softmax(-1)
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
    if args.prompt_init not in ("pad", "random"):
        ids = tokenizer.encode(args.prompt_init)
    elif tokenizer.pad_token_id is not None:
        ids = [tokenizer.pad_token_id]
    else:
        ids = [tokenizer.eos_token_id]
    if not ids:
        raise common.Mistake(f"--prompt-init {args.prompt_init!r} has no tokens; give a text, pad or random")
    ids = (ids * args.prompt_length)[: args.prompt_length]  # cut, or repeated in a cycle
    vectors = teacher.embed(ids).float()
    if args.prompt_init == "random":
        generator = torch.Generator().manual_seed(args.seed)
        vectors.copy_(torch.randn(vectors.shape, generator=generator))
    return nn.Parameter(vectors)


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
    answered = list(map(common.Example.with_answer, examples, answers))
    batches = student.micro_batches(answered)
    counts = common.sum_over_ranks(
        {
            "rows": len(answers),
            "tokens": sum(map(len, answers)),
            "unfinished": sum(answer[-1] not in student.stop_ids for answer in answers),
        }
    )
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = counts["tokens"] / common.world_size()

    # 2. The prompt draws the teacher toward the student. An anchor to the bare teacher
    #    steadies the first steps, and has faded out by the last.
    anchor = args.base_coef * (1 - step / total_steps)
    objective = partial(prompt_losses, anchor=anchor, args=args)
    sums = common.Sums()
    for batch in batches:
        with torch.no_grad():
            logits = student(batch)
            bare = [teacher(batch)] if anchor > 0 else []
        prompted = teacher(batch, prefix=soft_prompt, dropout=args.teacher_dropout)
        losses = common.chunked(objective, prompted, logits, *bare)
        loss = losses.pop("loss")
        scaler.scale(loss / tokens_per_rank).backward()
        sums.add(**losses, prompt_loss=loss)
    if common.world_size() > 1:  # DDP and FSDP know nothing of the prompt.
        dist.all_reduce(soft_prompt.grad, dist.ReduceOp.AVG)
    peak = args.lr if args.prompt_lr is None else args.prompt_lr
    prompt_lr = learning_rate(peak, step, total_steps, args)
    prompt_grad_norm = update(prompt_optimizer, scaler, prompt_lr, args)

    # 3. The student learns from the teacher under the *updated* prompt.
    for batch in student.accumulate(batches):
        with torch.no_grad():
            prompted = teacher(batch, prefix=soft_prompt)
        logits = student(batch, dropout=True)
        loss = common.chunked(student_losses, logits, prompted)["loss"]
        loss = loss + logits.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    lr = learning_rate(args.lr, step, total_steps, args)
    grad_norm = update(student_optimizer, scaler, lr, args)

    totals = common.sum_over_ranks(sums)
    means = {name: total / counts["tokens"] for name, total in totals.items()}
    metrics = means | {
        "lr": lr,
        "grad_norm": grad_norm,
        "prompt_grad_norm": prompt_grad_norm,
        "tokens": int(counts["tokens"]),
        "hit_limit": counts["unfinished"] / counts["rows"],
    }
    return metrics, answers


# --- Scoring ---


def predict(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[common.Prediction]:
    """The model's answer to each prompt under each of --eval-seeds, with its scores."""
    prompts = [example for example in examples if "text" not in example.row]  # Plain text asks nothing.
    predictions = []
    for seed in args.eval_seeds or [args.seed]:
        answers = sample(model, prompts, (seed, 0), args)
        scored = map(partial(common.predict, model=model, seed=seed), prompts, answers)
        predictions += common.judge_all(list(scored), prompts, args)
    return predictions


def _scoring_losses(student: Tensor, bare: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {
        "loss": F.cross_entropy(student, labels, reduction="none"),
        "divergence": kl(student, bare),
    }


@torch.no_grad()
def evaluate(
    student: common.Model, teacher: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and KL(q || p_0) on the references, and the scores of the student's own answers."""
    sums = common.Sums()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        answered = [example for example in examples if example.answer or example.learned]
        for batch in student.micro_batches(answered):
            losses = common.chunked(_scoring_losses, student(batch), teacher(batch), batch.labels)
            sums.add(**losses, tokens=batch.answer_tokens)
        if generate:
            predictions += predict(student, examples, args)
    predictions = common.gather_predictions(predictions)
    scores = common.token_means(sums) | common.mean_scores(predictions)
    return {"count": len(split)} | scores, predictions


def _stepwise_kl(
    student: common.Model, teacher: common.Model, answered: Sequence[common.Example], args: Args
) -> Tensor:
    """KL(p_0 || q) at each step of each answer, [B, --max-new-tokens], and NaN once an answer has ended."""
    errors = torch.full((len(answered), args.max_new_tokens), math.nan, dtype=torch.float64)
    for rows in common.split_in_step(range(len(answered)), args.micro_batch_size):
        batch = common.Batch([answered[row] for row in rows])
        values = common.per_position(lambda p, q: {"kl": kl(p, q)}, teacher(batch), student(batch))
        lengths = [len(answered[row].answer) for row in rows]
        for row, steps in zip(rows, values["kl"].cpu().split(lengths), strict=False):  # A rank may have no rows.
            errors[row, : len(steps)] = steps
    return errors


def _accumulated_kl(
    author: common.Model, student: common.Model, teacher: common.Model, split: common.Split, args: Args
) -> list[float]:
    """For each l, the sum of KL(p_0 || q) over the first l steps of the author's answers."""
    total = torch.zeros(args.max_new_tokens, dtype=torch.float64)
    for examples in split.shares(args.eval_batch_size):
        errors = []
        for draw in range(args.exposure_samples):
            answers = sample(author, examples, (args.seed, 0, draw), args)
            answered = list(map(common.Example.with_answer, examples, answers))
            errors.append(_stepwise_kl(student, teacher, answered, args))
        means = torch.stack(errors).nanmean(0)  # over those of a prompt's answers that are still running
        total += means.nansum(0)
    total = torch.stack(common.gather(total)).sum(0)
    return total.cumsum(0).tolist()


@torch.no_grad()
def exposure_bias(student: common.Model, teacher: common.Model, split: common.Split, args: Args) -> common.Scores:
    """ExAccErr(l) = 100 (R(l) - E(l)) / E(l), for each length l (Arora et al., arXiv 2204.01171).

    Both add up KL(p_0 || q) over an answer's first l steps: R along the student's answers, E along the teacher's.
    """
    along_student = _accumulated_kl(student, student, teacher, split, args)
    along_teacher = _accumulated_kl(teacher, student, teacher, split, args)
    curve = {}
    for length, (r, e) in enumerate(zip(along_student, along_teacher, strict=True), 1):
        if e > 0:
            curve[f"exaccerr/{length}"] = 100 * (r - e) / e
    return curve


# --- The run ---


def _score_baselines(
    run: common.Run, student: common.Model, teacher: common.Model, dev: common.Split, args: Args
) -> None:
    scores, _ = evaluate(student, teacher, dev, args, args.generates_on_dev)
    run.report_baseline("untrained", scores)
    generate = args.generates_on_dev and args.parallel == "ddp"  # To decode, each rank needs the whole teacher.
    scores, _ = evaluate(teacher, teacher, dev, args, generate)
    run.report_baseline("teacher", scores)


def _warn_of_a_bad_start(base_kl: float) -> None:
    """The student learns from the prompted teacher, so an untrained prompt that confuses it teaches the confusion."""
    if base_kl > 0.2:
        common.warn(
            f"the untrained soft prompt already moves the teacher far: base_kl is {base_kl:.2f}. Try a --prompt-init "
            "that reads like the rows, a smaller --prompt-length, or no prompt: kd.py --loss reverse_kl --on-policy 1"
        )


def _save(student: common.Model, soft_prompt: nn.Parameter, folder: Path) -> None:
    student.save(folder)
    if common.rank() == 0:
        tensors = {"prompt": soft_prompt.detach().cpu()}
        version = {"format_version": str(common.FORMAT_VERSION)}
        save_file(tensors, folder / "teacher_prompt.safetensors", version)


def main(args: Args) -> None:
    with common.Run("promptkd", args) as run:
        student = common.Model(args.student, args)
        teacher = common.Model(args.teacher, args, trained=False, prefix_length=args.prompt_length)
        common.pair_models(teacher, student)
        encode = common.Encoder(student, args, needs_answer=False, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch, sample="instructions.jsonl")
        if args.exposure_bias and not (data.tests or data.dev):
            raise common.Mistake("--exposure-bias needs rows to measure it on; give --test")
        if args.check:
            common.estimate_memory(data, student, teacher, samples=True)
        run.begin(data, student, teacher)
        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)

        load(teacher, args)
        load(student, args)
        soft_prompt = initial_prompt(teacher, args)
        weights = student.weights | {"soft_prompt": soft_prompt}
        optimizers = [adamw([soft_prompt], args), adamw(student.weights.values(), args)]
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        save = partial(_save, student, soft_prompt)
        if data.dev and run.needs_baselines and not args.no_baselines:
            _score_baselines(run, student, teacher, data.dev, args)

        for step in run.steps(len(data.train), weights, optimizers, scaler):
            examples = data.train.step_share(step, args)
            metrics, answers = train_step(
                student, teacher, soft_prompt, optimizers, scaler, examples, step, run.total_steps, args
            )
            run.log(step, metrics)
            if step == 1 and "base_kl" in metrics:
                _warn_of_a_bad_start(metrics["base_kl"])
            run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
            if data.dev and run.eval_due(step):
                scores, predictions = evaluate(student, teacher, data.dev, args, args.generates_on_dev)
                run.report_dev(step, scores, predictions, args.best_metric, save)
            run.checkpoint(step)
        run.save_final(save)

        final_splits = data.tests
        if data.dev and args.exposure_bias and not data.tests:
            final_splits = {"dev": data.dev}
        if final_splits and run.best:
            load(student, args, run.best)
        for name, split in final_splits.items():
            scores, predictions = evaluate(student, teacher, split, args)
            if args.exposure_bias:
                scores |= exposure_bias(student, teacher, split, args)
            run.report_test(name, scores, predictions)
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
