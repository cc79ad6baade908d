"""PromptKD: distil from a teacher that learns a soft prompt, to meet its student halfway.

Kim, Jang and Yang (2024), arXiv 2402.12842. With q the student, p_P the frozen teacher under the soft prompt P,
and p_0 the teacher without it, step k of K has three phases:

    1. The student answers a batch of prompts.
    2. P minimises            KL(p_P || q) + c (1 - k/K) KL(p_P || p_0)    on those answers.
    3. The student minimises  KL(q || p_P)                                 on them, under the new P.

    torchrun --nproc_per_node 8 promptkd.py --teacher TEACHER --student STUDENT --train rows.jsonl

Unlike the published code: phase 2 ends for the whole batch before phase 3, so the micro-batch size doesn't matter; the
teacher has no dropout without --teacher-dropout; ExAccErr includes the first token. See docs/results.md#banking77.

Shapes: B rows, L tokens, N answer positions, D embedding width, V vocabulary, m soft tokens.
Calling a model on a batch gives lazy logits, since all [N, V] are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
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

Direction = Literal["forward", "reverse"]
SOFT = 2**30  # The made-up token id SOFT + i holds the place of the soft prompt's vector i.


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    prompt_length: int = common.flag(7, "m, the number of vectors in the teacher's soft prompt", low=1)
    prompt_init: str = common.flag("Suppose you are a student.", "what P starts as: a text, pad or random")
    prompt_lr: float | None = common.flag(None, "peak learning rate of the soft prompt (default: --lr)")
    guide_kl: Direction = common.flag("reverse", "reverse is KL(p_P || q), forward KL(q || p_P)")
    base_kl: Direction = common.flag("reverse", "reverse is KL(p_P || p_0), forward KL(p_0 || p_P)")
    base_coef: float = common.flag(1.0, "c, the anchor's weight before it fades")
    teacher_dropout: bool = common.flag(False, "turn the teacher's dropout on in phase 2, as the published code does")
    exposure_bias: bool = common.flag(False, "measure ExAccErr at each dev evaluation, and on each --test")
    exposure_samples: int = common.flag(3, "answers per prompt and model for --exposure-bias", low=1)


# --- The objective, and the soft prompt ---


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


def with_soft_tokens(example: common.Example, teacher: common.Model) -> list[int]:
    """The prompt that the teacher reads: m places for P, and then the example's own tokens."""
    return [*range(SOFT, SOFT + teacher.prefix_length), *example.prompt]


def embed_soft_prompt(ids: Tensor, embeddings: Tensor, soft_prompt: Tensor) -> Tensor:
    """The teacher's input, [B, L, D]: P's vectors in their places, and elsewhere the tokens' own embeddings."""
    vectors = F.embedding((ids - SOFT).clamp(min=0), soft_prompt)
    return torch.where(ids[..., None] >= SOFT, vectors, embeddings)


# --- A step ---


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
    add_soft_tokens = partial(with_soft_tokens, teacher=teacher)
    embed = partial(embed_soft_prompt, soft_prompt=soft_prompt)

    # 1. The student answers. Both updates are on these answers, never on references.
    answers = sample(student, examples, (args.seed, step), args)
    batches = student.micro_batches(list(map(common.Example.with_answer, examples, answers)))
    soft_batches = [teacher.in_own_template(batch).with_prompts(add_soft_tokens) for batch in batches]
    counts = common.count_answers(answers, student)
    tokens_per_rank = counts["tokens"] / common.world_size()  # since gradients are averaged over the ranks

    # 2. The prompt draws the teacher toward the student. An anchor to the bare teacher steadies the first steps.
    anchor = args.base_coef * (1 - step / total_steps)
    sums = common.Sums()
    for batch, soft_batch in zip(batches, soft_batches, strict=True):
        with torch.no_grad():
            fixed = [student(batch), teacher(batch)] if anchor > 0 else [student(batch)]
        prompted = teacher(soft_batch, embed=embed, dropout=args.teacher_dropout)
        losses = common.chunked(partial(prompt_losses, anchor=anchor, args=args), prompted, *fixed)
        loss = losses.pop("loss")
        scaler.scale(loss / tokens_per_rank).backward()
        sums.add(**losses, prompt_loss=loss)
    if common.world_size() > 1:  # DDP and FSDP know nothing of the prompt.
        dist.all_reduce(soft_prompt.grad, dist.ReduceOp.AVG)
    prompt_lr = learning_rate(args.lr if args.prompt_lr is None else args.prompt_lr, step, total_steps, args)
    prompt_grad_norm = update(prompt_optimizer, scaler, prompt_lr, args)

    # 3. The student learns from the teacher under the *updated* prompt.
    for batch, soft_batch in zip(student.accumulate(batches), soft_batches, strict=True):
        with torch.no_grad():
            prompted = teacher(soft_batch, embed=embed)
        logits = student(batch, dropout=True)
        loss = common.chunked(student_losses, logits, prompted)["loss"] + logits.balancing_loss  # 0 without experts
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    lr = learning_rate(args.lr, step, total_steps, args)
    grad_norm = update(student_optimizer, scaler, lr, args)

    means = {name: total / counts["tokens"] for name, total in common.sum_over_ranks(sums).items()}
    return means | counts | {"lr": lr, "grad_norm": grad_norm, "prompt_grad_norm": prompt_grad_norm}, answers


# --- The run ---


def main(args: Args) -> None:
    with common.Run("promptkd", args) as run:
        student = common.Model(args.student, args)
        teacher = common.Model(args.teacher, args, trained=False, prefix_length=args.prompt_length)
        common.pair_models(teacher, student)  # They now share stop tokens, a context and perhaps a chat template.
        encode = common.Encoder(student, args, needs_answer=False, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch)  # This sets --max-new-tokens, and the template to save.
        if args.exposure_bias and not (data.tests or data.dev):
            raise common.Mistake("--exposure-bias needs rows to measure it on; give --test")
        common.estimate_memory(data, student, teacher, samples=True, teacher_samples=args.exposure_bias)
        run.begin(data, student, teacher)  # --check ends here, and so does a finished run.
        if data.train:
            common.show_example(data.train[0].with_answer([]), student.tokenizer)

        load(teacher, args)
        common.check_teacher(teacher, data, sample, args)
        load(student, args)
        common.check_can_stop(student, teacher, data.train)
        soft_prompt = initial_prompt(teacher, args)
        weights = student.weights | {"soft_prompt": soft_prompt}
        optimizers = [adamw([soft_prompt], args), adamw(student.weights.values(), args)]
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        save = partial(_save, student, soft_prompt)

        def measure(split: common.Split) -> tuple[common.Scores, list[common.Prediction]]:
            scores, predictions = evaluate(student, teacher, split, args)
            if args.exposure_bias:
                scores |= exposure_bias(student, teacher, split, args)
            return scores, predictions

        run.evaluate_with(measure, save, teacher=partial(evaluate, teacher, None, args=args))  # and evaluate both now

        for step in run.steps(len(data.train), weights, optimizers, scaler):
            examples = data.train.step_share(step, args)
            metrics, answers = train_step(
                student, teacher, soft_prompt, optimizers, scaler, examples, step, run.total_steps, args
            )
            run.log(step, metrics)
            if step == 1 and "base_kl" in metrics:
                _warn_of_a_bad_start(metrics["base_kl"])
            run.log_samples(step, [example.text for example in examples], map(student.decode, answers))
            run.end_step(step)
        run.save_final(save)

        if data.dev and run.best and not args.no_baselines:  # What has the prompt made of the teacher?
            best_prompt = load_file(run.best / "teacher_prompt.safetensors")["prompt"]
            with teacher.using_prefix(best_prompt):  # first in each row, as `with_soft_tokens` has it
                run.report_beside_best("prompted", *evaluate(teacher, None, data.dev, args))
        splits = data.tests
        if data.dev and args.exposure_bias and not splits:
            splits = {"dev": data.dev}
        if splits and run.best:
            load(student, args, run.best)
        for name, split in splits.items():
            run.report_test(name, *measure(split))
        run.finish()


def initial_prompt(teacher: common.Model, args: Args) -> nn.Parameter:
    """P at the start, [m, D]."""
    tokenizer = teacher.tokenizer
    if args.prompt_init not in ("pad", "random"):
        ids = tokenizer.encode(args.prompt_init)
    elif tokenizer.pad_token_id is not None:
        ids = [tokenizer.pad_token_id]
    else:
        ids = [tokenizer.eos_token_id]
    if not ids:
        raise common.Mistake(f"--prompt-init {args.prompt_init!r} has no tokens; give a text, pad or random")
    ids = (ids * args.prompt_length)[: args.prompt_length]  # truncated, or repeated in a cycle
    vectors = teacher.embed(ids).float()
    if args.prompt_init == "random":
        generator = torch.Generator().manual_seed(args.seed)
        vectors.copy_(torch.randn(vectors.shape, generator=generator))
    return nn.Parameter(vectors)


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


# --- Evaluation ---


def evaluate(
    student: common.Model, teacher: common.Model | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and KL(q || p_0) on the references, and the metrics of the student's own answers."""

    def losses(s: Tensor, labels: Tensor, t: Tensor | None = None) -> dict[str, Tensor]:
        values = {"loss": F.cross_entropy(s, labels, reduction="none")}
        if t is not None:
            values |= {"divergence": kl(s, t)} | common.agreement(t, s)
        return values

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        t = [teacher(batch)] if teacher else []
        return common.chunked(losses, student(batch), batch.labels, *t)

    return common.evaluate(student, split, sums, sample, args, teacher)


@torch.no_grad()
def exposure_bias(student: common.Model, teacher: common.Model, split: common.Split, args: Args) -> common.Scores:
    """ExAccErr(l) = 100 (R(l) - E(l)) / E(l), for each length l (Arora et al., arXiv 2204.01171).

    Both add up KL(p_0 || q) over an answer's first l steps: R along the student's answers, E along the teacher's.
    `exaccerr_last` is the value at the greatest length.
    """
    along_student = _accumulated_kl(student, student, teacher, split, args)
    along_teacher = _accumulated_kl(teacher, student, teacher, split, args)
    curve = {}
    for length, (r, e) in enumerate(zip(along_student[: split.limit], along_teacher, strict=False), 1):
        if e > 0:
            curve[f"exaccerr/{length}"] = 100 * (r - e) / e
    if curve:
        curve["exaccerr_last"] = list(curve.values())[-1]
    return curve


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


def _stepwise_kl(
    student: common.Model, teacher: common.Model, answered: Sequence[common.Example], args: Args
) -> Tensor:
    """KL(p_0 || q) at each step of each answer, [B, --max-new-tokens], and NaN once an answer has ended."""
    errors = torch.full((len(answered), args.max_new_tokens), math.nan, dtype=torch.float64)
    for rows in common.split_in_step(range(len(answered)), args.micro_batch_size or 8):
        batch = common.Batch([answered[row] for row in rows])
        values = common.per_position(lambda p, q: {"kl": kl(p, q)}, teacher(batch), student(batch))
        lengths = [len(answered[row].answer) for row in rows]
        for row, steps in zip(rows, values["kl"].cpu().split(lengths), strict=False):  # A rank may have no rows.
            errors[row, : len(steps)] = steps
    return errors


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
