"""MiniLLM (Gu et al., arXiv 2306.08543): the reverse KL between whole answers, KL(q || p), by policy gradient.

Reverse KL at each position ignores that a token also decides what follows it. So a token is rewarded by how much
likelier the teacher p finds the rest of the answer than the student q does. Training goes in rounds:

    1. Sample an answer to each of the round's prompts from m = αp + (1 - α)q.
    2. Give each token its return G, from the rewards log p - log q of the tokens from there on.
    3. For a few passes over the round, with A = G standardised over a step's tokens and ρ = q / m:
       loss = max(-Aρ, -A clip(ρ, 1 - ε, 1 + ε)) + KL(q || p), as a mean over a step's answer tokens

    torchrun --nproc_per_node 8 minillm.py --teacher TEACHER --student STUDENT --train rows.jsonl --batch-size 64

It follows the published code as we know it second-hand, but standardises A over a step's answer tokens, without
padding. That may weaken the policy term, so suspect it first. It has no results at size; examples/lab.py runs it.

Shapes: B rows, N answer positions, V vocabulary. t and s are the teacher's and the student's logits, [N, V].
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

try:  # the common.py beside this file, or else the installed one, so that a fork is one file
    from common import plainkd_common as common
except ImportError as error:
    if error.name != "common":
        raise
    from plainkd import common  # type: ignore[no-redef]


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    # A round
    round_batches: int = common.flag(4, "how many batches of prompts a round answers", low=1)
    passes: int = common.flag(4, "how often a round trains on each of its answers", low=1)
    teacher_mix: float = common.flag(0.2, "α, the teacher's weight in the distribution that is sampled", high=1)
    # The loss
    discount: float = common.flag(0.95, "γ, by which a reward counts less for each token that it lies ahead", high=1)
    ratio_clip: float = common.flag(0.2, "ε, how far ρ may move from 1 before a token gives no more gradient", high=1)
    plain_text: tuple[str, ...] = common.flag((), "files of `text` rows, a batch of which joins each step")
    plain_weight: float = common.flag(1.0, "of their loss, which is half cross-entropy and half KL(p || q)")
    # The published optimizer
    schedule: common.Schedule = "constant"
    warmup: float = 0.02
    weight_decay: float = 1e-6
    betas: tuple[float, float] = (0.9, 0.95)
    full_lr = 5e-6  # the default of --lr

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropout or self.tune_dropout:
            raise common.Mistake("MiniLLM trains with dropout off, since ρ compares two passes; drop that flag")


# --- The objective ---


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q) at each position, from finite logits: [N, V], [N, V] -> [N]."""
    log_p = p_logits.float().log_softmax(-1)
    log_q = q_logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def mixture(a: Tensor, b: Tensor, weight: float) -> Tensor:
    """Logits of weight * softmax(a) + (1 - weight) * softmax(b). In log space, so nothing underflows."""
    if weight in (0, 1):
        return a if weight else b
    from_a = a.log_softmax(-1) + math.log(weight)
    from_b = b.log_softmax(-1) + math.log(1 - weight)
    return torch.logaddexp(from_a, from_b)


def log_prob(logits: Tensor, labels: Tensor) -> Tensor:
    """Of the token at each position: [N, V], [N] -> [N]."""
    return -F.cross_entropy(logits, labels, reduction="none")


def token_scores(s: Tensor, t: Tensor, labels: Tensor, *, args: Args) -> dict[str, Tensor]:
    """What a round keeps of each token that it sampled. The reward's scale and limit are the published code's."""
    reward = (log_prob(t, labels) - log_prob(s, labels)) / 0.5
    m = mixture(t, s, args.teacher_mix)
    return {"reward": reward.clamp(-100, 100), "log_m": log_prob(m, labels)}


def returns(rewards: Sequence[float], discount: float) -> list[float]:
    """G at each token of one answer: the discounted sum of the rewards from there on, divided by their number.

    Most rewards are negative, so without the division the student would learn to end early.
    """
    backwards = []
    total = 0.0
    for count, reward in enumerate(reversed(rewards), 1):
        total = reward + discount * total
        backwards.append(total / count)
    return backwards[::-1]


def objective(
    s: Tensor, t: Tensor, labels: Tensor, advantage: Tensor, log_m: Tensor, *, args: Args
) -> dict[str, Tensor]:
    """The clipped policy gradient, and the KL at the position itself, which needs no sampling."""
    ratio = (log_prob(s, labels) - log_m).exp()
    bounded = ratio.clamp(1 - args.ratio_clip, 1 + args.ratio_clip)
    policy = torch.maximum(-advantage * ratio, -advantage * bounded)
    single_step = kl(s, t)
    return {"loss": policy + single_step, "kl": single_step, "clipped": policy > -advantage * ratio}


def plain_objective(s: Tensor, t: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": (kl(t, s) - log_prob(s, labels)) / 2}


# --- A step ---


class Rollout(TypedDict):
    """An answer of this round. It is plain JSON, so that a checkpoint within the round holds it."""

    row: int  # of its prompt, among the training examples
    answer: list[int]
    returns: list[float]
    log_m: list[float]


def train_step(
    student: common.Model,
    teacher: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    train: common.Split,
    plain: common.Split | None,
    step: int,
    args: Args,
    run: common.Run,
) -> common.Scores:
    if (step - 1) % (args.round_batches * args.passes) == 0:
        run.state["round"] = new_round(student, teacher, train, step, args, run)
    rollouts = rollouts_of_step(run.state["round"], step, args)
    metrics = answers_backward(student, teacher, scaler, train, rollouts, args)
    if plain:
        metrics["plain_loss"] = plain_backward(student, teacher, scaler, plain.step_share(step, args), args)
    lr = learning_rate(args.lr, step, run.total_steps, args)
    grad_norm = update(optimizer, scaler, lr, args)
    return metrics | {"lr": lr, "grad_norm": grad_norm}


def answers_backward(
    student: common.Model,
    teacher: common.Model,
    scaler: torch.amp.GradScaler,
    train: common.Split,
    rollouts: Sequence[Rollout],
    args: Args,
) -> common.Scores:
    """Add the gradient of the loss on a step's answers."""
    all_returns = np.concatenate([rollout["returns"] for rollout in rollouts])
    mean = float(all_returns.mean())
    deviation = math.sqrt(all_returns.var() + 1e-8)
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = len(all_returns) / common.world_size()
    examples = []
    for place in range(common.rank(), len(rollouts), common.world_size()):
        example = train[rollouts[place]["row"]].with_answer(rollouts[place]["answer"])
        examples.append(replace(example, place=place))

    losses = partial(objective, args=args)
    sums = common.Sums()
    for batch in student.accumulate(student.micro_batches(examples)):
        advantage = (batch.along_answers(lambda example: rollouts[example.place]["returns"]) - mean) / deviation
        log_m = batch.along_answers(lambda example: rollouts[example.place]["log_m"])
        with torch.no_grad():
            t = teacher(batch)
        s = student(batch)
        values = common.chunked(losses, s, t, batch.labels, advantage, log_m)
        values["loss"] = values["loss"] + s.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(values["loss"] / tokens_per_rank).backward()  # Here DDP or FSDP averages over the ranks.
        sums.add(**values, tokens=batch.answer_tokens)

    unfinished = sum(rollout["answer"][-1] not in student.stop_ids for rollout in rollouts)
    return common.token_means(sums) | {
        "tokens": len(all_returns),
        "length": len(all_returns) / len(rollouts),
        "hit_limit": unfinished / len(rollouts),
    }


def plain_backward(
    student: common.Model,
    teacher: common.Model,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    args: Args,
) -> float:
    """Add the gradient of the loss on plain text, which has a mean of its own."""
    batches = student.micro_batches(examples)
    tokens = sum(common.gather(sum(batch.answer_tokens for batch in batches)))
    weight = args.plain_weight * common.world_size() / tokens
    sums = common.Sums()
    for batch in student.accumulate(batches):
        with torch.no_grad():
            t = teacher(batch)
        s = student(batch)
        loss = common.chunked(plain_objective, s, t, batch.labels)["loss"] + s.balancing_loss
        scaler.scale(weight * loss).backward()
        sums.add(loss=loss)
    return common.sum_over_ranks(sums)["loss"] / tokens


# --- A round ---


@torch.no_grad()
def new_round(
    student: common.Model, teacher: common.Model, train: common.Split, step: int, args: Args, run: common.Run
) -> list[Rollout]:
    """Sample and score the round that begins at `step`. Each rank does its share, and all get the whole."""
    batches_before = (step - 1) // args.passes
    rows = {}  # by the place in the round
    for batch_number in range(args.round_batches):
        for place, row in common.step_indices(len(train), batches_before + batch_number + 1, args):
            rows[batch_number * args.batch_size + place] = row
    prompts = [replace(train[row], place=place) for place, row in rows.items()]

    unchanged = args.changed(temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0)  # ρ needs m itself.
    answers = sample(student, prompts, (args.seed, step), unchanged, teacher if args.teacher_mix else None)
    run.log_samples(step, [prompt.text for prompt in prompts], map(student.decode, answers))

    rollouts = {}
    answered = list(map(common.Example.with_answer, prompts, answers))
    for batch in student.micro_batches(answered):
        t = teacher(batch)
        scores = common.per_position(partial(token_scores, args=args), student(batch), t, batch.labels)
        log_m = {example.place: values for example, values in batch.by_example(scores["log_m"])}
        for example, rewards in batch.by_example(scores["reward"]):
            place = example.place
            discounted = returns(rewards, args.discount)
            rollouts[place] = Rollout(row=rows[place], answer=example.answer, returns=discounted, log_m=log_m[place])
    for share in common.gather(rollouts):
        rollouts |= share
    return [rollouts[place] for place in sorted(rollouts)]


def rollouts_of_step(round_: Sequence[Rollout], step: int, args: Args) -> list[Rollout]:
    """A step's batch, over all ranks. Each pass goes through the round in an order of its own."""
    passes_so_far, batch_number = divmod(step - 1, args.round_batches)
    order = np.random.default_rng([args.seed, passes_so_far]).permutation(len(round_))
    return [round_[place] for place in order[batch_number :: args.round_batches]]


def sample(
    model: common.Model,
    examples: Sequence[common.Example],
    key: Sequence[int],
    args: Args,
    teacher: common.Model | None = None,
) -> list[list[int]]:
    """An answer to each prompt, with its stop token if it got there. Given a `teacher`, it is drawn from m.

    Each row draws from random numbers of its own, so its answer doesn't depend on its neighbours or on the ranks.
    """
    limit = args.max_new_tokens
    stop_ids = common.to_device(model.stop_ids)
    answers = []
    for prompts in common.split_in_step(examples, args.eval_batch_size):
        guided = teacher.decoder(prompts, limit) if teacher else nullcontext()
        with model.decoder(prompts, limit) as decoder, guided as guide:
            if not prompts:  # A rank with no rows must still enter the decoders.
                continue
            uniform = common.uniform_numbers(prompts, key, limit)
            for tokens in mixed_sampling_loop(decoder, guide, uniform, stop_ids, args).tolist():
                answers.append([token for token in tokens if token >= 0])
    return answers


def mixed_sampling_loop(
    decoder: common.Decoder, guide: common.Decoder | None, uniform: Tensor, stop_ids: Tensor, args: Args
) -> Tensor:
    """The sampling loop: a uniform number for each row and step, [B, steps] -> a token for each, or -1 past the end.

    `guide` is the teacher's decoder, which reads the same tokens and keeps the same rows.
    """
    answers = torch.full_like(uniform, -1, dtype=torch.long)
    rows = torch.arange(len(answers), device=answers.device)  # those that are still in the decoder
    running = torch.ones_like(rows, dtype=torch.bool)
    tokens = None
    for i in range(args.max_new_tokens):
        logits = decoder.next_logits(tokens)
        if guide:
            logits = mixture(guide.next_logits(tokens), logits, args.teacher_mix)
        tokens = decoder.call(pick, logits, decoder.history, uniform[:, i], args)  # On a GPU, this replays a graph.
        answers[rows, i] = tokens
        running &= torch.isin(tokens, stop_ids, invert=True)
        kept = decoder.drop_finished(running)
        rows, running = rows[kept], running[kept]
        tokens, uniform = tokens[kept], uniform[kept]
        if len(rows) == 0:
            break
        if guide and isinstance(kept, Tensor):  # Otherwise all have stayed.
            guide.keep(kept)
    ends = torch.isin(answers, stop_ids)  # A finished row may have stayed for a few more steps.
    ends_before = ends.cumsum(1) - ends.long()
    return answers.masked_fill(ends_before > 0, -1)


# --- The run ---


def main(args: Args) -> None:
    with common.Run("minillm", args) as run:
        student = common.Model(args.student, args)
        teacher = common.Model(args.teacher, args, trained=False)
        common.pair_models(teacher, student)
        encode = common.Encoder(student, args, needs_answer=False, needs_prompt=True)
        plain = _plain_text(student, args, run.scratch) if args.plain_text else None
        data = common.load_data(args, encode, run.scratch)
        if plain:
            data.train.digest += plain.digest  # so that a resumed run refuses other text too
        round_size = args.round_batches * args.batch_size
        rounds = math.ceil(len(data.train) / round_size)  # in an epoch: enough to answer each prompt
        rows = rounds * round_size * args.passes
        common.estimate_memory(data, student, teacher, samples=True, teacher_samples=args.teacher_mix > 0)
        run.begin(data, student, teacher, rows=rows)

        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)
        teacher.load()
        common.check_teacher(teacher, data, sample, args)
        student.load()
        common.check_can_stop(student, teacher, data.train)
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        measure_teacher = partial(evaluate, teacher, None, args=args)
        run.evaluate_with(partial(evaluate, student, teacher, args=args), student.save, measure_teacher)

        for step in run.steps(rows, student.weights, [optimizer], scaler):
            metrics = train_step(student, teacher, optimizer, scaler, data.train, plain, step, args, run)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, teacher, split, args))
        run.finish()


def _plain_text(student: common.Model, args: Args, scratch: Path) -> common.Split:
    """The flags that shape --train don't apply, except its maximum lengths."""
    lengths = common.DataArgs(max_prompt_length=args.max_prompt_length, max_new_tokens=args.max_new_tokens)
    return common.load_split("train", args.plain_text, common.Encoder(student, lengths), lengths, scratch)


def evaluate(
    student: common.Model, teacher: common.Model | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and KL(q || p) on the references, and the metrics of the student's answers."""

    def losses(s: Tensor, labels: Tensor, t: Tensor | None = None) -> dict[str, Tensor]:
        values = {"loss": F.cross_entropy(s, labels, reduction="none")}
        if t is not None:
            values |= {"divergence": kl(s, t)} | common.agreement(t, s)
        return values

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        t = [teacher(batch)] if teacher else []
        return common.chunked(losses, student(batch), batch.labels, *t)

    return common.evaluate(student, split, sums, sample, args, teacher)


# --- The same in every script: picking a token, and the optimizer ---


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
    """At a step, counted from 1. The first step after the warm-up has the peak."""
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


if __name__ == "__main__":
    common.launch(main, Args)
