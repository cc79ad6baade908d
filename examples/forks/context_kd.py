"""Distillation from a teacher that reads more than its student: a system prompt, a document or a worked answer.

The student q answers its prompt x. The teacher p reads a prompt of its own, x⁺, and then the same answer y:

    loss = divergence(p(· | x⁺, y so far), q(· | x, y so far)), as a mean over a step's answer tokens

The teacher is the student as it starts, a moving average of it, or another model. After SDFT (Shenfeld et al.,
arXiv 2601.19897) and OPSD (Zhao et al., arXiv 2601.18734).

    torchrun --nproc_per_node 8 context_kd.py --student MODEL --train rows.jsonl --teacher-system "Answer in French."

Unlike SDFT's, the teacher is frozen by default. It has no results at size; see docs/recipes.md.

Shapes: B rows, N answer positions, V vocabulary. t and s are the teacher's and the student's logits, [N, V].
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

try:  # the common.py beside this file, or else the installed one, so that a fork is one file
    from common import plainkd_common as common
except ImportError as error:
    if error.name != "common":
        raise
    from plainkd import common  # type: ignore[no-redef]

Loss = Literal["forward_kl", "reverse_kl", "jsd"]


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    # The teacher
    teacher: str = common.flag("", "Hub name or folder (default: the student as it starts)")
    teacher_system: str = common.flag("", "a system prompt that only the teacher reads")
    teacher_template: str = common.flag(
        "{prompt}", "what the teacher is asked: a format string over the row's fields and {prompt}, the student's"
    )
    max_teacher_prompt_length: int = common.flag(common.UNLIMITED, "in tokens (default: the teacher's context)", low=1)
    ema_rate: float = common.flag(0.0, "share of the way to the student that the teacher moves each step", high=0.5)
    # The loss
    loss: Loss = common.flag("forward_kl", "the divergence")
    kd_temperature: float = common.flag(1.0, "T, which divides both logits", low=1e-6)
    beta: float = common.flag(0.5, "jsd: the teacher's weight in the mixture; 0 is forward KL, 1 reverse", high=1)
    skip_tokens: int = common.flag(0, "how many of an answer's first tokens carry no loss")
    full_lr = 2e-5  # the default of --lr

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            fields = common.template_fields(self.teacher_template)
        except ValueError as error:
            raise common.Mistake(f"--teacher-template: {error}. Write {{{{ or }}}} for a brace") from None
        if not fields:
            raise common.Mistake("--teacher-template replaces the question, so it needs a field, such as {prompt}")
        formatted = common.formatted_fields(self.teacher_template)
        if formatted:
            raise common.Mistake(f"--teacher-template gives {{{formatted[0]}}} a format, but fields go in as they are")
        if not self.teacher and not self.teacher_system and self.teacher_template == "{prompt}":
            raise common.Mistake("the teacher would know nothing more; give --teacher-system or --teacher-template")
        if self.ema_rate and (self.teacher or self.tune not in ("full", "lora")):
            raise common.Mistake(
                "--ema-rate averages the student's weights: it takes --tune full or lora, no --teacher"
            )
        if self.skip_tokens >= self.max_new_tokens:
            raise common.Mistake("--skip-tokens must be under --max-new-tokens, or no token carries loss")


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


def jsd(t: Tensor, s: Tensor, beta: float) -> Tensor:
    """β KL(p || m) + (1 - β) KL(q || m), with m = βp + (1 - β)q. At its ends it would be 0, and is taken as a KL."""
    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    m = mixture(t, s, beta)
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


def objective(s: Tensor, t: Tensor, counted: Tensor, *, args: Args) -> dict[str, Tensor]:
    """The divergence that --loss names, at the positions that are `counted`."""
    if args.kd_temperature != 1:
        t, s = t / args.kd_temperature, s / args.kd_temperature
    match args.loss:
        case "forward_kl":
            divergence = kl(t, s)
        case "reverse_kl":
            divergence = kl(s, t)
        case "jsd":
            divergence = jsd(t, s, args.beta)
    return {"loss": counted * divergence}


def past_opening(batch: common.Batch, skip: int) -> Tensor:
    """Which positions count, [N]. The teacher's first words may speak of a text that the student can't see."""
    starts = batch.at_positions(lambda example: len(example.prompt) - 1)
    return batch.column - starts >= skip


# --- The teacher, and what it reads ---


class Teacher:
    """A frozen model; or under LoRA the student itself, with adapters of the teacher's own."""

    def __init__(self, model: common.Model, student: common.Model, args: Args) -> None:
        self.model = model
        self.weights: dict[str, Tensor] = {}  # those that may follow the student's
        if model is student:  # A new LoRA changes nothing, so with these it is the model as it starts.
            self.weights = {key: weight.detach().clone() for key, weight in student.weights.items()}
        elif args.ema_rate:
            self.weights = {key: model.weights[key] for key in student.weights}

    @torch.no_grad()
    def __call__(self, batch: common.Batch) -> common.Logits:
        if not self.model.trained:
            return self.model(batch)
        with self.model.using_weights(self.weights):
            return self.model(batch)

    @torch.no_grad()
    def follow(self, student: common.Model, rate: float) -> None:
        """w ← (1 - rate) w + rate w_student"""
        for key, weight in self.weights.items():
            weight.lerp_(student.weights[key], rate)


def _with_context(standard: common.Row, fields: common.Row, args: Args) -> common.Row:
    """The student's prompt, before any chat template, as the teacher gets it."""

    def asked(prompt: str) -> str:
        return common.fill_template(args.teacher_template, fields | {"prompt": prompt}, "--teacher-template")

    def joined(*parts: str) -> str:
        return "\n\n".join(filter(None, parts))

    if "prompt" in standard:
        system = joined(args.teacher_system, standard.get("system", ""))
        return standard | {"system": system, "prompt": asked(standard["prompt"]), "formatted": True}
    if "instruction" in standard:
        system = joined(args.teacher_system, standard.get("system", ""))
        if args.teacher_template == "{prompt}":
            return standard | {"system": system}
        instruction = asked(joined(standard["instruction"], standard["input"]))
        return standard | {"system": system, "instruction": instruction, "input": ""}

    turns = copy.deepcopy(standard["messages"])
    users = [turn for turn in turns if turn["role"] == "user"]
    if not users:
        raise common.Mistake("the conversation has no user's turn for the teacher's to replace")
    users[-1]["content"] = asked(users[-1]["content"])
    if turns[0]["role"] == "system":  # Many chat templates take only one.
        turns[0]["content"] = joined(args.teacher_system, turns[0]["content"])
    elif args.teacher_system:
        turns.insert(0, {"role": "system", "content": args.teacher_system})
    return standard | {"messages": [*turns, {"role": "assistant", "content": ""}]}


@dataclass
class ContextEncoder(common.Encoder):
    """Adds the ids of x⁺ to an example's row, as `teacher_prompt`."""

    args: Args
    teacher: common.Model = field(kw_only=True)
    pure = True

    def __call__(self, row: common.Row, training: bool, notes: Counter[str]) -> list[common.Example]:
        teacher_only = set(common.template_fields(self.args.teacher_template))
        teacher_only -= set(common.template_fields(self.args.template))
        hidden = teacher_only & {"context", "input", "system"}  # These would go into the student's prompt unasked.
        visible = {name: value for name, value in row.items() if name not in hidden}
        examples = super().__call__(visible, training, notes)
        for name in teacher_only:
            notes.pop(f"unread field {name}", None)
            notes[f"read field {name} → the teacher's prompt"] += name in row and name != "prompt"
        has_context = teacher_only <= {*row, "prompt"}
        if not training and not has_context:
            notes["with no context for the teacher"] += len(examples)
            return examples

        whole = common.Encoder(self.teacher, common.DataArgs(), needs_answer=False)
        cap = self.args.max_teacher_prompt_length
        for example in examples:  # A row with a prompt has one at most.
            losses: Counter[str] = Counter()
            (told,) = whole(_with_context(example.row, row, self.args), False, losses)
            fits_context = not losses["answer tokens lost to the context"]
            if self.args.teacher_system.strip() not in told.text:
                raise common.Mistake("the chat template leaves --teacher-system out; put it in --teacher-template")
            if any(not common.as_text(row.get(name, "-")).strip() for name in teacher_only):
                notes["with an empty field in the teacher's prompt"] += 1
            if fits_context and len(told.prompt) <= cap:
                example.row = example.row | {"teacher_prompt": told.prompt}
                example.limit = self.teacher.room_after(told)  # The teacher must read all of the student's answer.
            elif training and not fits_context and cap >= self.teacher.context:
                raise common.Mistake(
                    "the teacher's prompt is over its context. To drop such rows, give --max-teacher-prompt-length"
                )
            elif training:  # Truncating it would remove the very context.
                notes["dropped for a teacher's prompt over --max-teacher-prompt-length"] += 1
                return []
            else:
                notes["with a teacher's prompt that is too long"] += 1
        return examples


def as_told(example: common.Example) -> common.Example:
    """The teacher's prompt with the same answer. It has its own positions, counted from 0."""
    return replace(example, prompt=example.row["teacher_prompt"], cue=[], learned=[])


def paired_batches(student: common.Model, examples: Sequence[common.Example]) -> list[tuple[common.Batch, ...]]:
    """Each micro-batch as the teacher reads it and as the student does. The teacher's longer rows decide them."""
    prompts = {example.place: example.prompt for example in examples}
    batches = student.micro_batches(list(map(as_told, examples)))
    return [(told, told.with_prompts(lambda example: prompts[example.place])) for told in batches]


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
    answers = sample(student, examples, (args.seed, step), args)
    run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
    answered = list(map(common.Example.with_answer, examples, answers))
    counted = sum(common.gather(sum(len(answer[args.skip_tokens :]) for answer in answers)))
    tokens = max(1, counted)
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = tokens / common.world_size()

    losses = partial(objective, args=args)
    sums = common.Sums()
    for told, batch in student.accumulate(paired_batches(student, answered)):
        t = teacher(told)
        s = student(batch, dropout=True)
        loss = common.chunked(losses, s, t, past_opening(batch, args.skip_tokens))["loss"]
        loss = loss + s.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)
    if args.ema_rate:
        teacher.follow(student, args.ema_rate)

    return {
        "loss": common.sum_over_ranks(sums)["loss"] / tokens,
        "lr": lr,
        "grad_norm": grad_norm,
        "tokens": counted,
        "hit_limit": common.count_answers(answers, student)["hit_limit"],
    }


# --- The run ---


def main(args: Args) -> None:
    with common.Run("context_kd", args) as run:
        student = common.Model(args.student, args, seq2seq=None)
        exact = args.ema_rate > 0  # In 16 bits, an average's small steps would be rounded away.
        frozen = common.Model(args.teacher or args.student, args, trained=False, seq2seq=None, fp32=exact)
        models = [student]
        if args.teacher or args.tune != "lora":  # Under LoRA, one copy of the weights serves both.
            common.pair_models(frozen, student)
            models.append(frozen)
        encode = ContextEncoder(student, args, needs_answer=False, needs_prompt=True, teacher=frozen)
        data = common.load_data(args, encode, run.scratch)
        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)
            common.say(f"The teacher's:\n  {frozen.tokenizer.decode(as_told(data.train[0]).prompt)!r}")
        common.estimate_memory(data, *models, samples=True)
        run.begin(data, *models)

        for model in models:
            model.load()
        if args.teacher and args.loss != "forward_kl":
            common.check_can_stop(student, frozen, data.train)
        teacher = Teacher(models[-1], student, args)
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        measure_teacher = partial(evaluate_teacher, teacher, args=args)
        run.evaluate_with(partial(evaluate, student, teacher, args=args), student.save, measure_teacher)

        saved = student.weights | {f"teacher.{key}": weight for key, weight in teacher.weights.items()}
        for step in run.steps(len(data.train), saved, [optimizer], scaler):
            examples = data.train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(student, teacher, optimizer, scaler, examples, step, lr, args, run)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, None, split, args))
        run.finish()


# --- Evaluation ---


def evaluate(
    student: common.Model, teacher: Teacher | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy on the references, and the metrics of the student's answers. It reads no context."""

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(
            lambda s, y: {"loss": F.cross_entropy(s, y, reduction="none")}, student(batch), batch.labels
        )

    scores, predictions = common.evaluate(student, split, sums, sample, args)
    if teacher and split.picks_best and args.best_metric == "divergence":
        scores |= own_divergence(student, teacher, split, args)
    return scores, predictions


@torch.no_grad()
def own_divergence(student: common.Model, teacher: Teacher, split: common.Split, args: Args) -> common.Scores:
    """The loss on the student's own answers. On references it would mean nothing, if the teacher has read them."""
    losses = partial(objective, args=args)
    sums = common.Sums()
    for examples in map(_with_teacher_prompt, split.shares(args.eval_batch_size)):
        answers = sample(student, examples, (args.seed, 0), args)
        answered = list(map(common.Example.with_answer, examples, answers))
        for told, batch in paired_batches(student, answered):
            t = teacher(told)
            counted = past_opening(batch, args.skip_tokens)
            sums.add(divergence=common.chunked(losses, student(batch), t, counted)["loss"], tokens=counted.sum())
    return common.token_means(sums)


def evaluate_teacher(
    teacher: Teacher, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """The metrics of its answers, with the context. Under FSDP only a model of the student's size may decode."""
    predictions = []
    for examples in () if args.parallel == "fsdp" and args.teacher else split.shares(args.eval_batch_size):
        predictions += common.predict_all(
            teacher.model, list(map(as_told, _with_teacher_prompt(examples))), sample, args
        )
    predictions = common.gather_predictions(predictions)
    return common.mean_scores(predictions), predictions


def _with_teacher_prompt(examples: Sequence[common.Example]) -> list[common.Example]:
    return [example for example in examples if "teacher_prompt" in example.row]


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
