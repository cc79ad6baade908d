"""Knowledge distillation by a divergence between the teacher's next-token distribution p and the student's q.

    loss = (1 - r) cross-entropy + r divergence(p, q), as a mean over a step's answer tokens

The answers are the references (word-level KD; Hinton et al., arXiv 1503.02531), the student's own samples
(--on-policy; GKD, Agarwal et al., arXiv 2306.13649) or the teacher's (--seqkd; Kim and Rush, arXiv 1606.07947).
The two models are both decoders, or both encoder-decoders.

    torchrun --nproc_per_node 8 kd.py --teacher TEACHER --student STUDENT --train rows.jsonl --loss jsd --on-policy 0.5

Unlike the published code: SeqKD is cross-entropy alone, on greedy answers; --beta is the teacher's weight, as in GKD's
paper; every "KL" is a true KL; dkd and nkd follow BiLD's code. Results: docs/results.md#banking77 and #the-lab.

Shapes: B rows, N scored positions, V vocabulary. t and s are the teacher's and the student's logits, [N, V].
Calling a model on a batch gives lazy logits, since all [N, V] are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

try:  # the common.py beside this file, or else the installed one, so that a fork is one file
    from common import plainkd_common as common
except ImportError as error:
    if error.name != "common":
        raise
    from plainkd import common  # type: ignore[no-redef]

Loss = Literal[
    "forward_kl", "reverse_kl", "jsd", "tv", "skew_kl", "skew_reverse_kl", "topk_kl", "bild", "dkd", "nkd", "normkd"
]
READ_BY = {"beta": ["jsd"], "alpha": ["skew_kl", "skew_reverse_kl"], "loss_top_k": ["topk_kl", "bild"]}
READ_BY |= {"dkd_alpha": ["dkd"], "dkd_beta": ["dkd"], "nkd_gamma": ["nkd"]}  # the losses that read each flag


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    # The loss
    loss: Loss = common.flag("forward_kl", "the divergence")
    kd_temperature: float | None = common.flag(
        None, "T, which divides both logits (default: 3 for topk_kl, bild, dkd, nkd and normkd, else 1)", low=1e-6
    )
    loss_top_k: int | None = common.flag(None, "k of topk_kl and bild (default: 1024 and 8)", low=1)
    beta: float = common.flag(0.5, "jsd: the teacher's weight in the mixture; 0 is forward KL, 1 reverse", high=1)
    alpha: float = common.flag(0.1, "skew_kl and skew_reverse_kl: the first argument's weight in the mixture", high=1)
    dkd_alpha: float = common.flag(0.5, "dkd: weight of the true token's term")
    dkd_beta: float = common.flag(0.5, "dkd: weight of the other tokens' term")
    nkd_gamma: float = common.flag(0.25, "nkd: weight of the other tokens' term")
    kd_ratio: float | None = common.flag(None, "r, the divergence's share (default: 1, but 0 with --seqkd)", high=1)
    prompt_kl_weight: float = common.flag(0.0, "weight of BiLD's forward KL on the prompts' positions")
    # Where the answers come from
    on_policy: float = common.flag(0.0, "share of the steps that train on the student's own samples", high=1)
    seqkd: bool = common.flag(False, "train on the teacher's answers, generated once, in place of the references")
    # Evaluation
    overlap_k: int = common.flag(8, "overlap@k is the share of the teacher's top k in the student's", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_policy > 0 and self.ratio == 0:
            raise common.Mistake(
                "--on-policy needs a --kd-ratio above 0 (--seqkd's is 0), or the student teaches itself"
            )
        if self.on_policy > 0 and self.ratio < 1:
            common.warn("with --kd-ratio under 1, on-policy steps put cross-entropy on the student's own samples")
        least = {"bild": 3, "topk_kl": 2}.get(self.loss, 1)
        if self.loss_top_k is not None and self.loss_top_k < least:
            raise common.Mistake(
                f"--loss {self.loss} is always 0 with --loss-top-k {self.loss_top_k}; use {least} or more"
            )

    def idle_flags(self) -> dict[str, str]:
        idle = {name: f"--loss {' or '.join(losses)}" for name, losses in READ_BY.items() if self.loss not in losses}
        if self.ratio == 0 and self.best_metric != "divergence":
            idle |= dict.fromkeys(["loss", "kd_temperature", *READ_BY], "a --kd-ratio above 0 (--seqkd's is 0)")
        return super().idle_flags() | idle

    @property
    def samples_in_training(self) -> bool:
        return self.on_policy > 0 or self.seqkd

    @property
    def ratio(self) -> float:
        if self.kd_ratio is None:
            return 0.0 if self.seqkd else 1.0
        return self.kd_ratio

    @property
    def needs_logits(self) -> bool:
        """Whether training reads the teacher's logits, and not only its text."""
        return self.ratio > 0 or self.prompt_kl_weight > 0

    @property
    def covers_modes(self) -> bool:
        """Whether the loss is known to be mode covering, so that it can teach tokens that the student never says."""
        is_forward = self.loss in ("forward_kl", "skew_kl", "topk_kl", "bild", "dkd", "nkd", "normkd")
        has_cross_entropy = self.ratio < 1 and self.on_policy < 1
        return is_forward or has_cross_entropy or (self.loss == "jsd" and self.beta == 0)


# --- The divergences: each gives one number per position, [N]. None has a T² factor unless it is written out. ---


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


def jsd(t: Tensor, s: Tensor, beta: float) -> Tensor:
    """β KL(p || m) + (1 - β) KL(q || m), with m = βp + (1 - β)q. At its ends it would be 0, and is taken as a KL."""
    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    m = mixture(t, s, beta)
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


def total_variation(t: Tensor, s: Tensor) -> Tensor:
    """½ Σ |p - q| (Wen et al., arXiv 2307.15190)."""
    return (t.softmax(-1) - s.softmax(-1)).abs().sum(-1) / 2


def skew_kl(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """KL(a || αa + (1 - α)b) (DistiLLM; Ko et al., arXiv 2402.03898)."""
    return kl(a, mixture(a, b, alpha))


def top_k_kl(t: Tensor, s: Tensor, k: int) -> Tensor:
    """KL(p || q) with both renormalised over the teacher's top k, so it is never negative."""
    top = t.topk(min(k, t.shape[-1])).indices
    return kl(t.gather(1, top), s.gather(1, top))


def logit_difference_kl(t: Tensor, s: Tensor, leader: Tensor, k: int) -> Tensor:
    """KL between the k(k - 1)/2 differences of each model's logits, at the leader's top k in descending order."""
    k = min(k, t.shape[-1])
    top = leader.topk(k).indices
    a, b = torch.triu_indices(k, k, offset=1, device=t.device)  # every pair with a < b
    t, s = t.gather(1, top), s.gather(1, top)
    return kl(t[:, a] - t[:, b], s[:, a] - s[:, b])


def bild(t: Tensor, s: Tensor, k: int) -> Tensor:
    """Led once by the teacher and once by the student (BiLD; Li, Zhou and Song, arXiv 2406.13555)."""
    return logit_difference_kl(t, s, t, k) + logit_difference_kl(t, s, s, k)


def _spread(logits: Tensor) -> Tensor:
    """σ, the standard deviation over the vocabulary, [N, 1]. The floor keeps equal logits from dividing by 0."""
    centred = logits - logits.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (logits.shape[-1] - 1)
    return variance.clamp(min=1e-12).sqrt()


def _without(logits: Tensor, token: Tensor) -> Tensor:
    """The logits of all tokens but one, [N, V - 1]."""
    others = torch.arange(logits.shape[-1] - 1, device=logits.device)
    return torch.where(others < token[:, None], logits[:, :-1], logits[:, 1:])


def _true_or_not(logits: Tensor, labels: Tensor, others: Tensor) -> Tensor:
    """The logits of the true token and of all the `others` together, [N, 2]."""
    true = logits.gather(1, labels[:, None])
    return torch.cat([true, others.logsumexp(-1, keepdim=True)], 1)


def normkd(t: Tensor, s: Tensor, temperature: float) -> Tensor:
    """Each model's temperature at each position is T times its own σ (NormKD; Chi et al., arXiv 2308.00520)."""
    t_scale = temperature * _spread(t)
    s_scale = temperature * _spread(s)
    return t_scale[:, 0] ** 2 * kl(t / t_scale, s / s_scale)


def dkd(t: Tensor, s: Tensor, labels: Tensor, temperature: float, alpha: float, beta: float) -> Tensor:
    """α KL on "the true token or not" + β KL among the others (Zhao et al., arXiv 2203.08679), at NormKD's scale."""
    t_scale = temperature * _spread(t)
    s_scale = temperature * _spread(s)
    t, s = t / t_scale, s / s_scale
    t_others = _without(t, labels)
    s_others = _without(s, labels)
    binary = kl(_true_or_not(t, labels, t_others), _true_or_not(s, labels, s_others))
    return t_scale[:, 0] ** 2 * (alpha * binary + beta * kl(t_others, s_others))


def nkd(t: Tensor, s: Tensor, temperature: float, gamma: float) -> Tensor:
    """-p(g) log q(g) at the teacher's best token g + γ cross-entropy among the rest (Yang et al., arXiv 2303.13005).

    The temperature softens the second term alone.
    """
    p_best, best = t.softmax(-1).max(-1)
    at_best = p_best * F.cross_entropy(s, best, reduction="none")
    p_others = (_without(t, best) / temperature).softmax(-1)
    log_q_others = (_without(s, best) / temperature).log_softmax(-1)
    return at_best - gamma * (p_others * log_q_others).sum(-1)


def divergence(t: Tensor, s: Tensor, labels: Tensor, args: Args) -> Tensor:
    """The loss that --loss names. To add one, write its function, and name it here and in `Loss`."""
    usual = 3 if args.loss in ("topk_kl", "bild", "dkd", "nkd", "normkd") else 1
    temperature = args.kd_temperature or usual
    soft_t, soft_s = t, s
    if temperature != 1:
        soft_t, soft_s = t / temperature, s / temperature
    match args.loss:
        case "forward_kl":
            return kl(soft_t, soft_s)
        case "reverse_kl":
            return kl(soft_s, soft_t)
        case "jsd":
            return jsd(soft_t, soft_s, args.beta)
        case "tv":
            return total_variation(soft_t, soft_s)
        case "skew_kl":
            return skew_kl(soft_t, soft_s, args.alpha)
        case "skew_reverse_kl":
            return skew_kl(soft_s, soft_t, args.alpha)
        case "topk_kl":
            return top_k_kl(soft_t, soft_s, args.loss_top_k or 1024)
        case "bild":
            return bild(soft_t, soft_s, args.loss_top_k or 8)
        case "dkd":
            return dkd(t, s, labels, temperature, args.dkd_alpha, args.dkd_beta)
        case "nkd":
            return nkd(t, s, temperature, args.nkd_gamma)
        case "normkd":
            return normkd(t, s, temperature)


def objective(
    s: Tensor, labels: Tensor, on_answer: Tensor, on_prompt: Tensor, t: Tensor | None = None, *, args: Args
) -> dict[str, Tensor]:
    """Each position's part of the loss. `on_answer` and `on_prompt`, [N], are its weights in the two means."""
    loss = torch.zeros_like(on_answer)
    if args.ratio < 1:
        cross_entropy = F.cross_entropy(s, labels, reduction="none")
        loss = loss + on_answer * (1 - args.ratio) * cross_entropy
    if t is not None and args.ratio > 0:
        distance = divergence(t, s, labels, args)
        if distance.shape != labels.shape:
            raise common.Mistake("a divergence must give one number for each position, [N], and not their sum or mean")
        loss = loss + on_answer * args.ratio * distance
    if t is not None and args.prompt_kl_weight > 0:
        loss = loss + on_prompt * args.prompt_kl_weight * kl(t, s)
    return {"loss": loss}


# --- A step ---


def train_step(
    student: common.Model,
    teacher: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    step: int,
    lr: float,
    args: Args,
    run: common.Run,
) -> common.Scores:
    """One update of the student."""
    coin = np.random.default_rng([args.seed, step]).random()  # one for the whole step and all ranks
    on_policy = coin < args.on_policy
    if on_policy:
        answers = sample(student, examples, (args.seed, step), args)
        examples = list(map(common.Example.with_answer, examples, answers))
        run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
    batches = student.micro_batches(examples, whole_prompt=args.prompt_kl_weight > 0)
    counts = _count(examples, batches, student.stop_ids)
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = counts["tokens"] / common.world_size()
    # Answers and prompts each have a mean of their own: (Σ answer + Σ prompt * tokens / prompt tokens) / tokens.
    prompt_weight = counts["tokens"] / max(1, counts["prompt_tokens"])

    losses = partial(objective, args=args)
    sums = common.Sums()
    for batch in student.accumulate(batches):
        on_answer = batch.in_answer.float()
        on_prompt = (1 - on_answer) * prompt_weight
        with torch.no_grad():
            t = [teacher(batch)] if args.needs_logits else []
        s = student(batch, dropout=True)
        loss = common.chunked(losses, s, batch.labels, on_answer, on_prompt, *t)["loss"]
        loss = loss + s.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)

    return {
        "loss": common.sum_over_ranks(sums)["loss"] / counts["tokens"],
        "lr": lr,
        "grad_norm": grad_norm,
        "on_policy": int(on_policy),
        "tokens": int(counts["tokens"]),
        "hit_limit": counts["unfinished"] / counts["rows"],
    }


def _count(examples: Sequence[common.Example], batches: Sequence[common.Batch], stop_ids: list[int]) -> common.Scores:
    """What a step holds, over all ranks."""
    positions = sum(len(batch.labels) for batch in batches)
    tokens = sum(batch.answer_tokens for batch in batches)
    unfinished = sum(not example.answer or example.answer[-1] not in stop_ids for example in examples)
    return common.sum_over_ranks(
        {"rows": len(examples), "tokens": tokens, "prompt_tokens": positions - tokens, "unfinished": unfinished}
    )


# --- The run ---


def main(args: Args) -> None:
    with common.Run("kd", args) as run:
        student = common.Model(args.student, args, seq2seq=None)
        teacher = common.Model(args.teacher, args, trained=False, seq2seq=None)
        yardstick = teacher if _pair_if_possible(teacher, student, args) else None
        needs_answer = args.on_policy < 1 and not args.seqkd
        needs_prompt = args.on_policy > 0 or args.seqkd or student.seq2seq
        encode = common.Encoder(student, args, needs_answer=needs_answer, needs_prompt=needs_prompt)
        data = common.load_data(args, encode, run.scratch)
        common.estimate_memory(data, student, teacher, samples=args.on_policy > 0, teacher_samples=args.seqkd)
        run.begin(data, student, teacher)

        load(teacher, args)
        if args.seqkd or args.ratio == 1:  # Otherwise the references teach too.
            common.check_teacher(teacher, data, sample, args)
        train = data.train
        if train and args.seqkd:  # These go through text, so the tokenizers may differ. They are generated only once.
            write = partial(sample, key=(args.seed, 0), args=args.for_teachers_answers())
            train = common.answered_by(teacher, student, train, write, run.out, run.scratch, args)
        if train:
            first = train[0].with_answer([]) if args.on_policy == 1 else train[0]
            common.show_example(first, student.tokenizer)
        load(student, args)
        if not args.covers_modes:
            common.check_can_stop(student, teacher, train)
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        measure_teacher = partial(evaluate, teacher, None, args=args)
        if not yardstick:  # It has other tokens, so only its answers are evaluated.
            measure_teacher = partial(common.evaluate, teacher, losses=None, sample=sample, args=args)
        run.evaluate_with(partial(evaluate, student, yardstick, args=args), student.save, measure_teacher)

        for step in run.steps(len(train), student.weights, [optimizer], scaler):
            examples = train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(student, teacher, optimizer, scaler, examples, step, lr, args, run)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            load(student, args, run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, yardstick, split, args))
        run.finish()


def _pair_if_possible(teacher: common.Model, student: common.Model, args: Args) -> bool:
    """Whether the two's logits are compared. Only --seqkd, which goes through text, can do without."""
    if student.seq2seq and args.prompt_kl_weight > 0:
        raise common.Mistake("an encoder-decoder predicts nothing in its prompt, so drop --prompt-kl-weight")
    alike = teacher.seq2seq == student.seq2seq and not common.tokenizer_difference(teacher, student)
    compared = alike or args.needs_logits or args.best_metric == "divergence"
    if compared:
        common.pair_models(teacher, student)
    return compared


# --- Evaluation ---


def evaluate(
    student: common.Model, teacher: common.Model | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy, the divergence and the overlap on the references, and the metrics of the student's answers."""

    def losses(s: Tensor, labels: Tensor, t: Tensor | None = None) -> dict[str, Tensor]:
        values = {"loss": F.cross_entropy(s, labels, reduction="none")}
        if t is not None:
            values |= {"divergence": divergence(t, s, labels, args)} | common.agreement(t, s)
            values[f"overlap@{args.overlap_k}"] = overlap(t, s, args.overlap_k)
        return values

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        t = [teacher(batch)] if teacher else []
        return common.chunked(losses, student(batch), batch.labels, *t)

    return common.evaluate(student, split, sums, sample, args, teacher)


def overlap(t: Tensor, s: Tensor, k: int) -> Tensor:
    """The share of the teacher's top k tokens that are in the student's top k, from 0 to 100."""
    k = min(k, t.shape[-1])
    theirs = t.topk(k).indices
    ours = s.topk(k).indices
    shared = (theirs[:, :, None] == ours[:, None, :]).any(-1)
    return 100 * shared.float().mean(-1)


# --- The same in every script: sampling, the optimizer, and DDP or FSDP ---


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


def sampling_loop(decoder: common.Decoder, uniform: Tensor, stop_ids: Tensor, args: Args) -> Tensor:
    """From a uniform number for each row and step, [B, steps], to a token for each, or -1 past an answer's end."""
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
    """An answer to each prompt, with its stop token if it got there. It doesn't depend on the other rows or ranks."""
    uniform = common.uniform_numbers(examples, key, args.max_new_tokens)
    stop_ids = common.to_device(model.stop_ids)
    answers: list[list[int]] = []
    for prompts, decoder in model.decoders(examples, args.max_new_tokens):  # all at once, if their KV cache fits
        first = len(answers)
        tokens = sampling_loop(decoder, uniform[first : first + len(prompts)], stop_ids, args)
        answers += [[token for token in row if token >= 0] for row in tokens.tolist()]
    return answers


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


def load(model: common.Model, args: Args, folder: Path | None = None) -> None:
    """Read a model's weights and spread them over the ranks. Those of a saved `folder` are only evaluated."""
    net = model.read(folder, for_fsdp=args.parallel == "fsdp")
    if args.parallel == "fsdp":  # Each rank keeps a shard of every layer, and gathers the layer for a pass through it.
        mesh = init_device_mesh(common.device().type, (common.world_size(),))
        precision = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=torch.cuda.is_available()) if args.cpu_offload else OffloadPolicy()
        for block in common.receive_blocks(net):
            reshard = block is not net  # The root holds the head, which `chunked` needs after the forward pass.
            fully_shard(block, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=reshard)
        model.use(net)
    elif model.trained and not folder and common.world_size() > 1:  # Each rank keeps a copy.
        model.use(DistributedDataParallel(net, gradient_as_bucket_view=True))
    else:
        model.use(net)


if __name__ == "__main__":
    common.launch(main, Args)
