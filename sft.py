"""Supervised fine-tuning of a decoder, with answer checking for chain of thought.

The loss is the cross-entropy of the answers' tokens, -log q(y), as a mean over all of a step's tokens.
--loss-top-k gives BiLD's variant (Li, Zhou and Song, arXiv 2406.13555), and rows with reasoning and a
value give the supervised stage of ReFT (Luong et al., arXiv 2401.08967).

    torchrun --nproc_per_node 8 sft.py --model MODEL --train rows.jsonl

Unlike ReFT's code, a program runs whole, and "1,000" is a number. Results: docs/results.md#banking77.

Shapes: B rows, N answer positions, V vocabulary. q is the model's next-token distribution, and y the true token.
Calling a model on a batch gives lazy logits, since all [N, V] are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path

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


@dataclass(kw_only=True)
class Args(common.SamplingArgs, common.OptimizerArgs):
    model: str = common.flag(MISSING, "Hub name or folder of a decoder-only model")
    train_on_prompt: bool = common.flag(False, "put loss on the prompt's tokens too")
    label_smoothing: float = common.flag(0.0, "share of the target spread over the vocabulary, or the top k", high=1)
    loss_top_k: int | None = common.flag(None, "BiLD's loss, among the label and k - 1 rivals (default: off)", low=2)


# --- The objective ---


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


# --- A step ---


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


# --- The run ---


def main(args: Args) -> None:
    with common.Run("sft", args) as run:
        model = common.Model(args.model, args)
        encode = common.Encoder(model, args)
        data = common.load_data(args, encode, run.scratch)
        common.estimate_memory(data, model)
        run.begin(data, model)
        if data.train:
            first = data.train[0]
            if args.train_on_prompt:
                first.learned = list(range(1, len(first.prompt)))
            common.show_example(first, model.tokenizer)

        load(model, args)
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        run.evaluate_with(partial(evaluate, model, args=args), model.save)

        for step in run.steps(len(data.train), model.weights, [optimizer], scaler):
            examples = data.train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(model, optimizer, scaler, examples, lr, args)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(model.save)

        if data.tests and run.best:
            load(model, args, run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(model, split, args))
        run.finish()


def evaluate(model: common.Model, split: common.Split, args: Args) -> tuple[common.Scores, list[common.Prediction]]:
    """Plain cross-entropy on the references, whatever the training loss, and the metrics of the model's answers."""

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(lambda logits, y: {"loss": cross_entropy(logits, y)}, model(batch), batch.labels)

    return common.evaluate(model, split, sums, sample, args)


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
