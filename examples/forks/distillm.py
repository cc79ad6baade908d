"""DistiLLM and DistiLLM-2 (Ko et al., arXiv 2402.03898 and 2503.07067): skewed KLs, and a choice of answers for them.

A skewed KL compares a distribution with a mixture that holds a little of it, α, so the ratio stays bounded.
With p the teacher's next-token distribution and q the student's:

    distillm:   loss = KL(q || αq + (1 - α)p), as a mean over a step's answer tokens. A share φ of the steps trains on
                the student's answers, some of them replayed from a buffer. φ rises when the dev loss does.
    distillm2:  loss = (2 - β) KL(p || αp + (1 - α)q) on the teacher's answer + β KL(q || αq + (1 - α)p) on the
                student's, each a mean within its answer and then over the prompts.

    torchrun --nproc_per_node 8 distillm.py --teacher TEACHER --student STUDENT --train rows.jsonl --method distillm2

Unlike the published code: φ starts at 0.4, since from 0 a short run never samples; all ranks share one buffer; there is
no loss on plain text; DistiLLM-2 samples at every step. It has no results at size; examples/lab.py runs it.

Shapes: B rows, N answer positions, V vocabulary. t and s are the teacher's and the student's logits, [N, V].
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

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

Source = Literal["references", "fresh", "replay"]
Divergence = Callable[[Tensor, Tensor, float], Tensor]  # t, s and α -> [N]


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    method: Literal["distillm", "distillm2"] = common.flag("distillm", "which paper's")
    alpha: float = common.flag(0.1, "α, the skew", high=0.99)
    # DistiLLM
    share: float = common.flag(0.4, "distillm: φ at the start, the share of steps on the student's answers", high=1)
    share_rise: float = common.flag(0.1, "distillm: what φ gains when the dev loss has risen", high=1)
    loss_rise: float = common.flag(0.1, "distillm: by how much the dev loss must rise for that")
    buffer_size: int = common.flag(1000, "distillm: how many of the student's latest answers are kept", low=1)
    # DistiLLM-2
    beta: float = common.flag(1.0, "distillm2: β, the weight of the student's answers", high=2)
    beta_rise: float = common.flag(0.0, "distillm2: what β gains over the first half of the run", high=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        others = {"distillm": ["beta", "beta_rise"], "distillm2": ["share", "share_rise", "loss_rise", "buffer_size"]}
        for name in others[self.method]:
            if getattr(self, name) != getattr(Args, name):
                raise common.Mistake(f"--method {self.method} doesn't read --{name.replace('_', '-')}")
        if self.method == "distillm" and self.buffer_size < self.batch_size:
            raise common.Mistake("--buffer-size must be at least --batch-size, for a batch to be replayed from it")
        if self.beta + self.beta_rise > 2:
            raise common.Mistake("--beta and --beta-rise add up to over 2, so 2 - β would turn negative")


# --- The divergences: each gives one number per position, [N] ---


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


def skew_forward(t: Tensor, s: Tensor, alpha: float) -> Tensor:
    return kl(t, mixture(t, s, alpha))


def skew_reverse(t: Tensor, s: Tensor, alpha: float) -> Tensor:
    return kl(s, mixture(s, t, alpha))


def skew_reverse_to_fixed(t: Tensor, s: Tensor, alpha: float) -> Tensor:
    """The same value, but DistiLLM-2's code takes no gradient through the mixture."""
    return kl(s, mixture(s.detach(), t, alpha))


def objective(s: Tensor, t: Tensor, weight: Tensor, *, divergence: Divergence, alpha: float) -> dict[str, Tensor]:
    return {"loss": weight * divergence(t, s, alpha)}


# --- The schedules ---


def source_of_answers(coin: float, share: float, progress: float, buffer_is_full: bool) -> Source:
    """Fresh answers cost most, and go stale fastest early on, so their part of φ falls to 0 as `progress` nears 1."""
    if coin >= share:
        return "references"
    if coin < share * (1 - progress) or not buffer_is_full:
        return "fresh"
    return "replay"


def adapt_share(state: common.Row, dev_loss: float, args: Args) -> None:
    """A dev loss that rises says that the references have no more to teach. A fall never lowers the mark."""
    if dev_loss >= state["dev_loss"] + args.loss_rise:
        state["share"] = min(state["share"] + args.share_rise, 1.0)
        state["dev_loss"] = dev_loss


def beta_at(step: int, total_steps: int, args: Args) -> float:
    done = (step - 1) / total_steps
    return args.beta + args.beta_rise * min(1, 2 * done)


# --- A step ---


def train_step(
    student: common.Model,
    teacher: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    train: common.Split,
    step: int,
    args: Args,
    run: common.Run,
) -> common.Scores:
    if args.method == "distillm":
        metrics = distillm_backward(student, teacher, scaler, train, step, args, run)
    else:
        metrics = distillm2_backward(student, teacher, scaler, train, step, args, run)
    lr = learning_rate(args.lr, step, run.total_steps, args)
    grad_norm = update(optimizer, scaler, lr, args)
    return metrics | {"lr": lr, "grad_norm": grad_norm}


def distillm_backward(
    student: common.Model,
    teacher: common.Model,
    scaler: torch.amp.GradScaler,
    train: common.Split,
    step: int,
    args: Args,
    run: common.Run,
) -> common.Scores:
    share, buffer = run.state["share"], run.state["buffer"]
    rng = np.random.default_rng([args.seed, step])  # one for the whole step and all ranks
    source = source_of_answers(rng.random(), share, step / run.total_steps, len(buffer) == args.buffer_size)
    examples = train.step_share(step, args)
    if source == "fresh":
        examples = with_own_answers(student, examples, step, args, run)
        remember(buffer, examples, train, step, args)
    if source == "replay":
        examples = replay(buffer, train, rng, args)
    metrics = backward(student, teacher, scaler, examples, skew_reverse, 1.0, args)
    return metrics | {"share": share, "fresh": int(source == "fresh"), "replayed": int(source == "replay")}


def distillm2_backward(
    student: common.Model,
    teacher: common.Model,
    scaler: torch.amp.GradScaler,
    train: common.Split,
    step: int,
    args: Args,
    run: common.Run,
) -> common.Scores:
    beta = beta_at(step, run.total_steps, args)
    by_teacher = train.step_share(step, args)
    by_student = with_own_answers(student, by_teacher, step, args, run)
    forward = backward(student, teacher, scaler, by_teacher, skew_forward, 2 - beta, args)
    reverse = backward(student, teacher, scaler, by_student, skew_reverse_to_fixed, beta, args)
    return {
        "loss": (2 - beta) * forward["loss"] + beta * reverse["loss"],
        "forward_loss": forward["loss"],
        "reverse_loss": reverse["loss"],
        "beta": beta,
        "tokens": forward["tokens"] + reverse["tokens"],
    }


def backward(
    student: common.Model,
    teacher: common.Model,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    divergence: Divergence,
    weight: float,
    args: Args,
) -> common.Scores:
    """Add the gradient of `weight` times the mean `divergence` on these answers, over all ranks."""
    batches = student.micro_batches(examples)
    counts = common.sum_over_ranks({"rows": len(examples), "tokens": sum(batch.answer_tokens for batch in batches)})

    def part_of_mean(example: common.Example) -> float:
        """Of each of its tokens. DistiLLM-2 counts a short answer as much as a long one."""
        if args.method == "distillm2":
            return 1 / (counts["rows"] * len(example.answer))
        return 1 / counts["tokens"]

    losses = partial(objective, divergence=divergence, alpha=args.alpha)
    sums = common.Sums()
    for batch in student.accumulate(batches):
        with torch.no_grad():
            t = teacher(batch)
        s = student(batch, dropout=True)
        loss = common.chunked(losses, s, t, batch.at_positions(part_of_mean))["loss"]
        loss = loss + s.balancing_loss / counts["tokens"]  # 0, unless the student is a mixture of experts
        scaler.scale(loss * weight * common.world_size()).backward()  # DDP or FSDP divides by the number of ranks.
        sums.add(loss=loss)
    return {"loss": common.sum_over_ranks(sums)["loss"], "tokens": int(counts["tokens"])}


def with_own_answers(
    student: common.Model, examples: Sequence[common.Example], step: int, args: Args, run: common.Run
) -> list[common.Example]:
    answers = sample(student, examples, (args.seed, step), args)
    run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
    return list(map(common.Example.with_answer, examples, answers))


# --- DistiLLM's buffer: a list of [row of the training examples, answer], the same on every rank ---


def remember(buffer: list, examples: Sequence[common.Example], train: common.Split, step: int, args: Args) -> None:
    """Add all ranks' answers of a step in the step's order, and forget the oldest."""
    rows = dict(common.step_indices(len(train), step, args))
    entries = {example.place: [rows[example.place], example.answer] for example in examples}
    for part in common.gather(entries):
        entries |= part
    buffer += [entries[place] for place in sorted(entries)]
    del buffer[: -args.buffer_size]


def replay(buffer: list, train: common.Split, rng: np.random.Generator, args: Args) -> list[common.Example]:
    """This rank's part of a batch that is drawn without replacement."""
    drawn = rng.choice(len(buffer), args.batch_size, replace=False)
    examples = []
    for place in range(common.rank(), args.batch_size, common.world_size()):
        row, answer = buffer[drawn[place]]
        examples.append(replace(train[row].with_answer(answer), place=place))
    return examples


# --- The run ---


def main(args: Args) -> None:
    with common.Run("distillm", args) as run:
        student = common.Model(args.student, args, seq2seq=None)
        teacher = common.Model(args.teacher, args, trained=False, seq2seq=None)
        common.pair_models(teacher, student)
        needs_answer = args.method == "distillm" and args.share < 1
        encode = common.Encoder(student, args, needs_answer=needs_answer, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch)
        common.estimate_memory(data, student, teacher, samples=True, teacher_samples=args.method == "distillm2")
        run.begin(data, student, teacher)

        teacher.load()
        common.check_teacher(teacher, data, sample, args)
        train = data.train
        if train and args.method == "distillm2":  # The teacher's answers are generated only once.
            write = partial(sample, key=(args.seed, 0), args=args.for_teachers_answers())
            train = common.answered_by(teacher, student, train, write, run.out, run.scratch, args)
        if train:
            common.show_example(train[0], student.tokenizer)
        student.load()
        if args.method == "distillm":
            common.check_can_stop(student, teacher, train)
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        def measure(split: common.Split) -> tuple[common.Scores, list[common.Prediction]]:
            scores, predictions = evaluate(student, teacher, split, args)
            if split is data.dev and run.state.get("dev_loss") is not None:
                adapt_share(run.state, scores["loss"], args)
            return scores, predictions

        run.evaluate_with(measure, student.save, partial(evaluate, teacher, None, args=args))
        if train and args.method == "distillm":
            run.state.update(_first_state(student, data.dev, args))

        for step in run.steps(len(train), student.weights, [optimizer], scaler):
            metrics = train_step(student, teacher, optimizer, scaler, train, step, args, run)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, teacher, split, args))
        run.finish()


def _first_state(student: common.Model, dev: common.Split | None, args: Args) -> common.Row:
    """φ, the dev loss from which a rise is measured, and the buffer. A checkpoint's own replace them."""
    dev_loss = None
    if dev and args.eval_every != 0:
        dev_loss = evaluate(student, None, dev, args.changed(best_metric="loss"))[0].get("loss")
    if dev_loss is None:
        common.say(f"With no dev loss to watch, φ stays at --share {args.share:g}. See --dev and --eval-every")
    return {"share": args.share, "dev_loss": dev_loss, "buffer": []}


def evaluate(
    student: common.Model, teacher: common.Model | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and the skewed reverse KL on the references, and the metrics of the student's answers."""

    def losses(s: Tensor, labels: Tensor, t: Tensor | None = None) -> dict[str, Tensor]:
        values = {"loss": F.cross_entropy(s, labels, reduction="none")}
        if t is not None:
            values |= {"divergence": skew_reverse(t, s, args.alpha)} | common.agreement(t, s)
        return values

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        t = [teacher(batch)] if teacher else []
        return common.chunked(losses, student(batch), batch.labels, *t)

    return common.evaluate(student, split, sums, sample, args, teacher)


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
