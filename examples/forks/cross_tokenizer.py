"""Distillation across tokenizers, by byte-prefix marginalisation (Wang et al., arXiv 2607.22334).

The teacher reads the student's answer in its own tokens. Each token that it might say next gives its probability to the
longest student token that its bytes begin with. That makes a target τ over the student's tokens and a residual ∅.
With q the student's next-token distribution:

    loss = KL(τ || q), as a mean over a step's answer tokens, where ∅ stands for all the tokens that τ leaves out

    torchrun --nproc_per_node 8 cross_tokenizer.py --teacher TEACHER --student STUDENT --train rows.jsonl

Unlike the paper's, this loss is exactly forward KL between equal tokenizers: a student token that spans several teacher
tokens is corrected only where the answer has it, and the last position is ordinary. Results: docs/results.md.

Shapes: B rows, N the student's answer positions, V its vocabulary and W the teacher's. s is [N, V], and t [N, W].
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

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
    on_policy: float = common.flag(0.0, "share of the steps on the student's samples, and not on references", high=1)
    teacher_answers: bool = common.flag(False, "train on the teacher's answers, generated once, and not on references")
    keep_blanks: bool = common.flag(False, "put loss on tokens of only spaces and tabs too, as in indentation")

    @property
    def samples_in_training(self) -> bool:
        return self.on_policy > 0 or self.teacher_answers


# --- Once for a pair of vocabularies ---


class Event(NamedTuple):
    """That the teacher's token at a position is one of those from `low` up to `high` in alphabetical order."""

    position: int
    low: int
    high: int


class Bridge:
    """`ours` and `theirs` are the bytes of each token of the student and of the teacher. Special tokens have none."""

    def __init__(self, ours: list[bytes], theirs: list[bytes], their_ends: Sequence[int]) -> None:
        self.ours = ours
        self.theirs = theirs
        self.residual = len(ours)  # ∅'s place in τ
        self.ids = {spelling: token for token, spelling in enumerate(ours) if spelling}
        self.longest = max(map(len, ours))
        # In alphabetical order, the teacher's tokens that begin alike are one range.
        order = sorted(range(len(theirs)), key=theirs.__getitem__)
        self.alphabetical = [theirs[token] for token in order]
        self.rank = common.to_device(np.argsort(order))  # [W]
        self.is_end = common.to_device([token in their_ends for token in range(len(theirs))])  # [W]
        # heads[first[w] + d] is the head of the teacher's token w without its first d bytes.
        first = []
        heads: list[int] = []
        for spelling in theirs:
            first.append(len(heads))
            heads += [self.head(spelling[depth:]) for depth in range(len(spelling) + 1)]
        heads += [self.residual] * max(map(len, theirs))  # A short token is looked up at any depth, and masked.
        self.first = common.to_device(first)
        self.heads = common.to_device(heads)

    def head(self, text: bytes) -> int:
        """The longest of the student's tokens that `text` begins with."""
        for length in range(len(text), 0, -1):
            if text[:length] in self.ids:
                return self.ids[text[:length]]
        return self.residual

    def begins_with(self, position: int, text: bytes) -> Event:
        low = bisect_left(self.alphabetical, text)
        high = bisect_right(self.alphabetical, text, key=lambda spelling: spelling[: len(text)])
        return Event(position, low, high)

    def equals(self, position: int, text: bytes) -> Event:
        return Event(position, bisect_left(self.alphabetical, text), bisect_right(self.alphabetical, text))


# --- Once for an answer ---


@dataclass
class Link:
    """Where one of the student's tokens begins, among the teacher's. ρ is the bytes of that one which come before."""

    given: Event  # that the teacher's token there begins with ρ
    depth: int  # the length of ρ
    chain: list[int] = field(default_factory=list)  # if ours runs past it: the head of its rest, then longer matches
    paths: list[list[Event]] = field(default_factory=list)  # for each longer match, how the teacher spells it


def align(ours: Sequence[int], theirs: Sequence[int], offset: int, bridge: Bridge) -> list[Link]:
    """Two spellings of one text. The teacher's has a stop token, and begins at its position `offset`."""
    words = [bridge.theirs[token] for token in theirs]
    text = b"".join(words)
    starts = [0, *accumulate(map(len, words))]

    def holder(byte: int) -> int:
        return bisect_right(starts, byte, hi=len(words)) - 1

    links = []
    here = 0
    for token in ours:
        j = holder(here)
        rho = text[starts[j] : here]
        link = Link(bridge.begins_with(offset + j, rho), len(rho))
        border = starts[j + 1]
        if here + len(bridge.ours[token]) > border:
            link.chain.append(bridge.head(text[here:border]))
            for stop in range(border + 1, min(len(text), here + bridge.longest) + 1):
                if text[here:stop] in bridge.ids:
                    last = holder(stop - 1)
                    whole = [bridge.equals(offset + i, words[i]) for i in range(j, last)]
                    link.paths.append([*whole, bridge.begins_with(offset + last, text[starts[last] : stop])])
                    link.chain.append(bridge.ids[text[here:stop]])
        links.append(link)
        here += len(bridge.ours[token])
    return links


# --- The objective ---


def _within(t: Tensor, low: Tensor, high: Tensor, bridge: Bridge) -> Tensor:
    """The logits of the tokens in each position's range, and -∞ for the others."""
    outside = (bridge.rank < low[:, None]) | (bridge.rank >= high[:, None])
    return t.masked_fill(outside, -math.inf)


def _log_probability(t: Tensor, low: Tensor, high: Tensor, *, bridge: Bridge) -> dict[str, Tensor]:
    return {"event": _within(t, low, high, bridge).logsumexp(-1) - t.logsumexp(-1)}


def longer_matches(t: common.Logits, links: Sequence[Link], bridge: Bridge) -> tuple[Tensor, Tensor]:
    """The chains, [N, K + 1], and how likely the teacher is to spell each longer match, given ρ, [N, K].

    That is the product of the probabilities of its path's events, divided by the probability of ρ.
    """
    most = max([len(link.paths) for link in links], default=0)
    chains = [link.chain + [bridge.residual] * (most + 1 - len(link.chain)) for link in links]
    factors = []
    for n, link in enumerate(links):
        for i, path in enumerate(link.paths):
            match = n * most + i  # its place in [N, K]
            factors += [(match, 1, *event) for event in path]
            factors.append((match, -1, *link.given))
    matches, power, position, low, high = common.to_device(factors).view(-1, 5).T
    log_p = common.per_position(partial(_log_probability, bridge=bridge), t.at(position), low, high)["event"]
    log_moved = log_p.new_full([len(links) * most], -math.inf).index_fill(0, matches, 0)
    log_moved.index_add_(0, matches, power * log_p)
    return common.to_device(chains).view(-1, most + 1), log_moved.exp().view(len(links), most)


def target(t: Tensor, where: Tensor, chain: Tensor, moved: Tensor, bridge: Bridge) -> Tensor:
    """τ, [N, V + 1]. `where`, [N, 4], is the range of the tokens that begin with ρ, ρ's length, and our stop token."""
    low, high, depth, end = where.T
    p = _within(t, low, high, bridge).softmax(-1)
    heads = bridge.heads[bridge.first + depth[:, None]]  # [N, W]
    heads = torch.where(bridge.is_end, end[:, None], heads)
    tau = p.new_zeros(len(p), bridge.residual + 1).scatter_add_(1, heads, p)
    # The teacher needs several tokens for a longer match, so until now its probability lay with a shorter one.
    tau.scatter_add_(1, chain[:, 1:], moved)
    tau.scatter_add_(1, chain[:, :-1], -moved)
    return tau.clamp(min=0)


def kl_from_target(tau: Tensor, s: Tensor) -> Tensor:
    """KL(τ || q), [N]. Where τ leaves no token out, ∅ is dropped."""
    left_out = tau[:, :-1] == 0
    log_q = s.log_softmax(-1)
    log_q_residual = log_q.masked_fill(~left_out, -1e4).logsumexp(-1, keepdim=True)
    residual = tau[:, -1:] * left_out.any(-1, keepdim=True)
    tau = F.normalize(torch.cat([tau[:, :-1], residual], 1), p=1)
    return (torch.xlogy(tau, tau) - tau * torch.cat([log_q, log_q_residual], 1)).sum(-1)


def objective(
    s: Tensor, t: Tensor, where: Tensor, chain: Tensor, moved: Tensor, counted: Tensor, *, bridge: Bridge
) -> dict[str, Tensor]:
    return {"loss": counted * kl_from_target(target(t, where, chain, moved, bridge), s)}


# --- The teacher's side of a batch ---


class Teacher:
    def __init__(self, model: common.Model, student: common.Model, args: Args) -> None:
        self.model = model
        self.bridge = Bridge(student.token_bytes(), model.token_bytes(), model.stop_ids)
        self.student = student
        # Tokenizers cut indentation differently, and a student that follows the teacher's cuts breaks its code.
        self.blanks = set()
        if not args.keep_blanks:
            self.blanks = {token for text, token in self.bridge.ids.items() if not text.strip(b" \t")}

    def reading(self, example: common.Example) -> common.Example | None:
        """The prompt in the teacher's template and the answer in its tokens, if those spell the same bytes."""
        if not example.answer:
            return None
        is_finished = example.answer[-1] in self.student.stop_ids
        body = example.answer[:-1] if is_finished else example.answer
        spellings = [self.bridge.ours[token] for token in body]
        text = b"".join(spellings)
        told = common.retold(example, self.model, text.decode(errors="replace"))
        respellings = [self.bridge.theirs[token] for token in told.answer]
        told.answer.append(self.model.end_of_turn)
        if b"" in spellings + respellings:  # a special token
            return None
        if b"".join(respellings) != text:  # broken UTF-8, or a tokenizer that normalises
            return None
        if len(told.answer) > self.model.room_after(told):
            return None
        return told

    def pair(self, examples: Iterable[common.Example]) -> list[common.Example]:
        """Those that the teacher can read, each with that reading in `columns`. Only the last reply carries loss."""
        paired = []
        for example in examples:
            told = self.reading(example)
            if told:
                paired.append(example.with_answer(example.answer))
                paired[-1].columns = example.columns | {"told": told}
        return paired

    def counted(self, example: common.Example) -> list[bool]:
        return [token not in self.blanks for token in example.answer]

    def divergence(self, s: common.Logits, batch: common.Batch) -> Tensor:
        """The sum of KL(τ || q) over a batch of paired examples."""
        readings, links = [], []
        offset = 0
        for example in batch.examples:
            if example.answer:  # A rank with no rows has a stand-in.
                readings.append(example.columns["told"])
                links += align(example.answer, readings[-1].answer, offset, self.bridge)
                offset += len(readings[-1].answer)
        position, low, high, depth = common.to_device([(*link.given, link.depth) for link in links]).view(-1, 4).T
        end = batch.at_positions(self.student.end_token).long()
        where = torch.stack([low, high, depth, end], 1)
        with torch.no_grad():
            t = self.model(common.Batch(readings))
            chain, moved = longer_matches(t, links, self.bridge)
        losses = partial(objective, bridge=self.bridge)
        counted = batch.along_answers(self.counted)
        return common.chunked(losses, s, t.at(position), where, chain, moved, counted)["loss"]


# --- A step ---


def train_step(
    student: common.Model,
    teacher: Teacher,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    step: int,
    lr: float,
    args: Args,
    run: common.Run,
) -> common.Scores:
    on_policy = np.random.default_rng([args.seed, step]).random() < args.on_policy  # one coin for all ranks
    if on_policy:
        answers = sample(student, examples, (args.seed, step), args)
        run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
        examples = list(map(common.Example.with_answer, examples, answers))
    paired = teacher.pair(examples)
    own_tokens = sum(sum(teacher.counted(example)) for example in paired)
    counts = common.sum_over_ranks({"rows": len(examples), "paired": len(paired), "tokens": own_tokens})
    tokens = max(1, counts["tokens"])
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = tokens / common.world_size()

    sums = common.Sums()
    for batch in student.accumulate(student.micro_batches(paired)):
        s = student(batch, dropout=True)
        loss = teacher.divergence(s, batch) + s.balancing_loss  # That is 0, unless it is a mixture of experts.
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)

    return {
        "loss": common.sum_over_ranks(sums)["loss"] / tokens,
        "lr": lr,
        "grad_norm": grad_norm,
        "on_policy": int(on_policy),
        "tokens": int(counts["tokens"]),
        "skipped": int(counts["rows"] - counts["paired"]),
    }


# --- The run ---


def main(args: Args) -> None:
    with common.Run("cross_tokenizer", args) as run:
        student = common.Model(args.student, args)
        frozen = common.Model(args.teacher, args, trained=False)
        for model in (student, frozen):
            model.width = len(model.token_bytes())  # A head may have rows that are no token.
        needs_answer = args.on_policy < 1 and not args.teacher_answers
        encode = common.Encoder(student, args, needs_answer=needs_answer, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch)
        if data.train:
            first = data.train[0] if needs_answer else data.train[0].with_answer([])
            common.show_example(first, student.tokenizer)
            common.say(f"The teacher's prompt:\n  {common.retold(first, frozen).text!r}")
        common.estimate_memory(data, student, frozen, samples=args.on_policy > 0, teacher_samples=args.teacher_answers)
        run.begin(data, student, frozen)

        teacher = Teacher(frozen, student, args)
        _check_readable(teacher, data.train)
        frozen.load()
        common.check_teacher(frozen, data, sample, args)
        train = data.train
        if train and args.teacher_answers:
            write = partial(sample, key=(args.seed, 0), args=args.for_teachers_answers())
            train = common.answered_by(frozen, student, train, write, run.out, run.scratch, args)
        student.load()
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        measure_teacher = partial(common.evaluate, frozen, losses=None, sample=sample, args=args)
        run.evaluate_with(partial(evaluate, student, teacher, args=args), student.save, measure_teacher)

        for step in run.steps(len(train), student.weights, [optimizer], scaler):
            examples = train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(student, teacher, optimizer, scaler, examples, step, lr, args, run)
            run.log(step, metrics)
            run.state["skipped"] = run.state.get("skipped", 0) + metrics["skipped"]
            run.end_step(step)
        if run.state.get("skipped"):
            common.warn(f"{run.state['skipped']:,} answers were skipped, since the teacher couldn't read them")
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, teacher, split, args))
        run.finish()


def _check_readable(teacher: Teacher, train: common.Split) -> None:
    """Refuse before training, if the teacher would skip many of the references."""
    examples = [train[index] for index in range(0, len(train), max(1, len(train) // 200))]
    answered = [example for example in examples if example.answer]
    skipped = len(answered) - len(teacher.pair(answered))
    if skipped > len(answered) / 2:
        problem = f"the teacher can't read {skipped} of {len(answered)} references, for a cause in docs/more-methods.md"
        raise common.Mistake(f"{problem}. Go through text, with kd.py --seqkd")


# --- Evaluation ---


@torch.no_grad()
def evaluate(
    student: common.Model, teacher: Teacher, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and the divergence on the references, and the metrics of the student's answers."""

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(
            lambda s, y: {"loss": F.cross_entropy(s, y, reduction="none")}, student(batch), batch.labels
        )

    scores, predictions = common.evaluate(student, split, sums, sample, args)
    divergences = common.Sums()
    skipped = 0
    for examples in split.shares(args.eval_batch_size):
        answered = [example for example in examples if example.answer or example.learned]
        paired = teacher.pair(answered)
        skipped += len(answered) - len(paired)
        for batch in student.micro_batches(paired):
            tokens = batch.along_answers(teacher.counted).sum()
            divergences.add(divergence=teacher.divergence(student(batch), batch), tokens=tokens)
    return scores | common.token_means(divergences) | {"skipped": sum(common.gather(skipped))}, predictions


# --- The same in every script: sampling and the optimizer ---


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


if __name__ == "__main__":
    common.launch(main, Args)
