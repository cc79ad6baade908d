"""Fine-tuning of an encoder-decoder (T5, Flan-T5, mT5, BART), with sampling and beam search.

After CPM-2 (Zhang et al., arXiv 2106.10715). The encoder reads the prompt, and the loss is the cross-entropy of
the answer's tokens, -log q(y), as a mean over a step's tokens or, as in CPM-2, over its examples.

    torchrun --nproc_per_node 8 seq2seq_ft.py --model google/flan-t5-small --train rows.jsonl --beams 4

Unlike CPM-2's code: there are no sentinel tokens, a soft prompt stands only at the front, a class is chosen among the
labels, and ROUGE and BLEU are the standard ones. It has no results at size; see docs/recipes.md.

Shapes: B rows, W beams, N answer positions, V vocabulary. q is the next-token distribution, and y the true token.
Calling a model on a batch gives lazy logits, since all [N, V] are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import ast
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from importlib.util import find_spec
from itertools import compress, zip_longest
from pathlib import Path
from typing import Literal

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

Extra = Literal["rouge1", "rouge2", "rougeL", "exact_match", "accuracy", "f1", "bleu", "distinct", "equation"]
BestMetric = Literal["rouge1", "rouge2", "rougeL", "exact_match", "accuracy", "f1", "bleu", "equation", "loss"]


@dataclass(kw_only=True)
class Args(common.SamplingArgs, common.OptimizerArgs):
    model: str = common.flag(MISSING, "Hub name or folder of an encoder-decoder")
    # The loss
    loss_mean: Literal["token", "sample"] = common.flag("token", "whether tokens or examples count equally")
    label_smoothing: float = common.flag(0.0, "share of the target that is spread over the vocabulary", high=1)
    # Evaluation
    beams: int = common.flag(1, "width of beam search; 1 is greedy or sampled. Unused with --labels", low=1)
    metrics: tuple[Extra, ...] = common.flag((), "more metrics to compute")
    best_metric: BestMetric | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams > 1:
            if ("temperature" in self.given and self.temperature > 0) or self.repetition_penalty != 1:
                raise common.Mistake("--beams seeks the likeliest answer: drop --temperature and --repetition-penalty")
            self.eval_temperature = 0.0
        if self.wants("bleu") and not find_spec("sacrebleu"):
            raise common.Mistake("--metrics bleu needs a package: pip install sacrebleu")

    def wants(self, metric: str) -> bool:
        return metric in (*self.metrics, self.best_metric)


# --- The objective ---


def losses(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    """-log q(y) at each position, times its weight: [N, V], [N], [N] -> [N]."""
    loss = F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)
    return {"loss": weights * loss}


def position_weights(batch: common.Batch, mean: str) -> Tensor:
    """[N]. For a sample mean, the weights of each example add up to 1."""
    ones = torch.ones_like(batch.labels, dtype=torch.float32)
    if mean == "token":
        return ones
    lengths = batch.per_answer(ones)  # [B]
    return ones / lengths[batch.row]


# --- A step ---


def train_step(
    model: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    lr: float,
    args: Args,
) -> common.Scores:
    batches = model.micro_batches(examples)
    tokens = sum(batch.answer_tokens for batch in batches)
    counts = common.sum_over_ranks({"tokens": tokens, "rows": len(examples)})
    count = counts["tokens" if args.loss_mean == "token" else "rows"]

    objective = partial(losses, smoothing=args.label_smoothing)
    sums = common.Sums()
    for batch in model.accumulate(batches):
        logits = model(batch, dropout=True)
        weights = position_weights(batch, args.loss_mean)
        loss = common.chunked(objective, logits, batch.labels, weights)["loss"] / count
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
    with common.Run("seq2seq_ft", args) as run:
        model = common.Model(args.model, args, seq2seq=True)
        label_tokens(model, args.labels)  # Refuse them now, not at the first evaluation.
        encode = common.Encoder(model, args, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch, sample="summaries.jsonl")
        common.estimate_memory(data, model)
        run.begin(data, model)
        if data.train:
            common.show_example(data.train[0], model.tokenizer)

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


# --- Evaluation: beam search and classification ---


def evaluate(model: common.Model, split: common.Split, args: Args) -> tuple[common.Scores, list[common.Prediction]]:
    """The token mean of plain cross-entropy on the references, and the metrics of the model's answers."""

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(losses, model(batch), batch.labels, position_weights(batch, "token"))

    scores, predictions = common.evaluate(model, split, sums, answer, args)
    for prediction in predictions:
        _add_row_scores(prediction, args)
    return scores | common.mean_scores(predictions) | _corpus_scores(predictions, args), predictions


def answer(model: common.Model, examples: Sequence[common.Example], key: Sequence[int], args: Args) -> list[list[int]]:
    if args.labels:
        return classify(model, examples, args)
    if args.beams > 1:
        return beam_search(model, examples, args)
    return sample(model, examples, key, args)


def beam_search(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[list[int]]:
    """For each prompt, the best answer found by the score (Σ log q) / tokens, as transformers' generate() finds it.

    A step keeps the W best extensions that don't end. One that ends is finished, if it is among the W best of all.
    """
    width = args.beams
    limit = min([args.max_new_tokens, *map(model.sampling_limit, examples)])
    stop_ids = common.to_device(model.stop_ids)
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in examples]  # each prompt's W best, the best first
    prompts = list(range(len(examples)))  # those that are still searched
    sums = torch.zeros(len(examples), 1, device=common.device())  # Σ log q of each live answer, [B, W]
    tokens = None
    with model.decoder(examples, limit) as decoder:
        for length in range(1, limit + 1):
            if not prompts:
                break
            log_q = decoder.next_logits(tokens).log_softmax(-1)
            live, vocabulary = sums.shape[1], log_q.shape[-1]
            extended = (sums.view(-1, 1) + log_q).view(len(prompts), -1)
            sums, chosen = extended.topk(min(width * (1 + len(stop_ids)), extended.shape[1]))
            tokens = chosen % vocabulary
            parents = chosen // vocabulary + live * torch.arange(len(prompts), device=chosen.device)[:, None]

            ended = torch.isin(tokens, stop_ids) | (length == limit)
            for i, beam in ended[:, :width].nonzero().tolist():
                answer = [*decoder.history[parents[i, beam], 1:].tolist(), int(tokens[i, beam])]  # without the start
                candidates = [*finished[prompts[i]], (float(sums[i, beam]) / length, answer)]
                finished[prompts[i]] = sorted(candidates, reverse=True)[:width]
            sums, kept = sums.masked_fill(ended, -math.inf).topk(min(width, sums.shape[1]))

            # A prompt is done once it has W finished answers, and no live one would beat the worst if it ended now.
            worst = [finished[prompt][-1][0] if len(finished[prompt]) == width else -math.inf for prompt in prompts]
            hopeful = sums[:, 0] / length > common.to_device(worst)
            prompts = list(compress(prompts, hopeful.tolist()))
            sums, tokens = sums[hopeful], tokens.gather(1, kept)[hopeful].flatten()
            if prompts:
                decoder.keep(parents.gather(1, kept)[hopeful].flatten())
    return [answers[0][1] for answers in finished]


def label_tokens(model: common.Model, labels: Sequence[str]) -> list[int]:
    tokens = [model.single_token(word, "--labels") for word in labels]
    if len(set(tokens)) < len(tokens):
        raise common.Mistake(f"--labels {' '.join(labels)}: two of them are the same token; choose other words")
    return tokens


def classify(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[list[int]]:
    """The likeliest of the label words, as the answer's first word."""
    tokens = label_tokens(model, args.labels)
    answers = []
    for _, decoder in model.decoders(examples, len(model.forced_ids) + 1):
        logits = decoder.next_logits(None)
        for _ in model.forced_ids:  # what the tokenizer puts before every answer, such as BART's <s>
            logits = decoder.next_logits(logits.argmax(-1))
        choices = logits[:, tokens].argmax(-1)
        answers += [[tokens[choice]] for choice in choices.tolist()]
    return answers


# --- The metrics of --metrics ---


_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(op=ast.UAdd()):
            return _value(node.operand)
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.BinOp() if type(node.op) in _OPERATIONS:
            operation = _OPERATIONS[type(node.op)]
            return operation(_value(node.left), _value(node.right))
    raise ValueError(node)


def equation_value(equation: str) -> float | None:
    """The value of arithmetic like `x=[3+2]*50%`, or None. It is parsed and never run, so nothing else can happen."""
    text = "".join(equation.split()).lower().removeprefix("x=")
    text = text.translate(str.maketrans("[]×÷（）", "()*/()"))
    text = re.sub(r"(\d+)\((\d+)/(\d+)\)", r"(\1+\2/\3)", text)  # Math23K writes a mixed number as 1(1/2).
    text = re.sub(r"([\d.]+)%", r"(\1/100)", text)
    text = text.replace("^", "**")
    try:
        return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None


def same_equation(prediction: str, reference: str) -> bool:
    if prediction.split() == reference.split():
        return True
    ours = equation_value(prediction)
    theirs = equation_value(reference)
    if ours is None or theirs is None:
        return False
    return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-9)


def distinct(texts: Sequence[str], n: int) -> float:
    """Different n-grams as a share of all n-grams."""
    grams = []
    for text in texts:
        words = common.words(text)
        for start in range(len(words) - n + 1):
            grams.append(tuple(words[start : start + n]))
    return 100 * len(set(grams)) / max(1, len(grams))


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """sacrebleu's corpus BLEU-4; by character if the references are mostly in a script without spaces."""
    import sacrebleu

    firsts = " ".join(row[0] for row in references)
    tokenize = "char" if len(common.words(firsts)) > 2 * len(firsts.split()) else "13a"
    streams = list(zip_longest(*references))  # every row's first reference, every row's second or None, and so on
    return sacrebleu.corpus_bleu(texts, streams, tokenize=tokenize).score


def _scored_text(shown: common.Row) -> str:
    """Of a chain of thought only the final value is scored."""
    return shown.get("value", shown["prediction"]) or ""


def _add_row_scores(prediction: common.Prediction, args: Args) -> None:
    text = _scored_text(prediction.shown)
    references = prediction.shown["references"]
    if not references:
        return
    for kind in filter(args.wants, ("rouge1", "rouge2")):
        best = max(common.rouge(text, reference, kind, args.paper_scoring) for reference in references)
        prediction.scores[kind] = 100 * best
    if args.wants("equation"):
        right = any(same_equation(text, reference) for reference in references)
        prediction.scores["equation"] = 100.0 * right


def _corpus_scores(predictions: Sequence[common.Prediction], args: Args) -> common.Scores:
    """The scores that belong to a whole split, as means over the seeds."""
    by_seed = defaultdict(list)
    for prediction in predictions:
        by_seed[prediction.shown["seed"]].append(prediction.shown)
    sums: common.Scores = defaultdict(float)
    for rows in by_seed.values():
        scored = [row for row in rows if row["references"]]
        if args.wants("bleu") and scored:
            references = [row["references"] for row in scored]
            sums["bleu"] += bleu(list(map(_scored_text, scored)), references)
        if args.wants("distinct"):
            texts = [row["prediction"] for row in rows]
            for n in (1, 2, 3, 4):
                sums[f"distinct-{n}"] += distinct(texts, n)
    return {name: total / len(by_seed) for name, total in sums.items()}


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
