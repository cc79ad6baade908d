"""Fine-tuning of an encoder-decoder (T5, Flan-T5, mT5, BART), with sampling and beam search.

After CPM-2 (Zhang et al., arXiv 2106.10715). The encoder reads the prompt, and the loss is the cross-entropy of
the answer's tokens, -log q(y), as a mean over a step's tokens or, as in CPM-2, over its examples.

    torchrun --nproc_per_node 8 seq2seq_ft.py --model google/flan-t5-small --train rows.jsonl --beams 4

Shapes: B rows, W beams, N answer positions, V vocabulary.
Calling a model on a batch stands for its logits, [N, V], which are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import ast
import importlib.util
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if __package__ and not TYPE_CHECKING:
    from . import common
else:
    import common

Metric = Literal["rouge1", "rouge2", "rougeL", "exact_match", "accuracy", "f1", "bleu", "distinct", "equation"]
BestMetric = Literal["rouge1", "rouge2", "rougeL", "exact_match", "accuracy", "f1", "bleu", "equation", "loss"]


@dataclass(kw_only=True)
class Args(common.Args):
    model: str = common.flag(MISSING, "Hub name or folder of an encoder-decoder")
    max_prompt_length: int = 512
    max_new_tokens: int = 128
    # The loss
    loss_mean: Literal["token", "sample"] = common.flag("token", "whether tokens or examples count equally")
    label_smoothing: float = common.flag(0.0, "share of the target that is spread over the vocabulary", high=1)
    # Scoring
    beams: int = common.flag(1, "width of beam search; 1 is greedy or sampled. Unused with --labels", low=1)
    metrics: tuple[Metric, ...] = common.flag((), "scores to add to rougeL, exact_match, accuracy and f1")
    best_metric: BestMetric | None = common.flag(
        None, "the dev score that picks best/; loss skips generating (default: accuracy with --labels, else rougeL)"
    )
    # The optimizer
    lr: float = common.flag(3e-4, "peak learning rate; the parameter-efficient modes want 1e-3 or more")
    schedule: Literal["constant", "linear", "cosine", "noam"] = common.flag(
        "constant", "the rate's shape after warm-up"
    )
    warmup: float = common.flag(0.0, "steps of linear warm-up; under 1, a share of the run")
    weight_decay: float = common.flag(0.01, "of AdamW; biases and gains get none")
    betas: tuple[float, float] = common.flag((0.9, 0.999), "of AdamW", high=0.999999)
    clip: float = common.flag(1.0, "largest gradient norm; 0 is no limit")
    # Sampling
    temperature: float = common.flag(0.0, "of sampling; 0 is greedy")
    top_k: int = common.flag(0, "sample among the k likeliest tokens; 0 is all")
    top_p: float = common.flag(1.0, "sample among the likeliest tokens that make up this share", low=1e-6, high=1)
    repetition_penalty: float = common.flag(1.0, "over 1, tokens seen before become less likely", low=1e-6)
    eval_seeds: tuple[int, ...] = common.flag((), "scores are the mean over these sampling seeds (default: --seed)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beams > 1 and (self.temperature > 0 or self.repetition_penalty != 1):
            raise common.Mistake(
                "--beams searches for the likeliest answer: drop --temperature and --repetition-penalty"
            )
        if self.temperature == 0 and (self.top_k or self.top_p < 1):
            common.warn("--top-k and --top-p do nothing at --temperature 0; to sample, give --temperature 1")
        if self.wants("bleu") and not importlib.util.find_spec("sacrebleu"):
            raise common.Mistake("--metrics bleu needs a package: pip install sacrebleu")

    def wants(self, metric: str) -> bool:
        return metric in (*self.metrics, self.best_metric)


# --- The method's maths ---


def losses(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float = 0.0) -> dict[str, Tensor]:
    """-log q(y) at each position, times its weight: [N, V], [N], [N] -> [N]."""
    return {"loss": weights * F.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)}


def position_weights(batch: common.Batch, mean: str) -> Tensor:
    """[N]. For a sample mean, the weights of each example add up to 1."""
    ones = torch.ones_like(batch.labels, dtype=torch.float32)
    return ones if mean == "token" else ones / batch.row.bincount()[batch.row]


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


def beam_search(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[list[int]]:
    """For each prompt, the best answer found by the score (Σ log q) / (tokens + 1), where the 1 is the start token.

    Each step keeps the W best extensions of a prompt's live answers. Those that end, finish; the others stay live.
    """
    device, width, limit = common.device(), args.beams, args.max_new_tokens
    stop_ids = torch.tensor(model.stop_ids, device=device)
    best: list[list[int]] = [[] for _ in examples]
    best_scores = torch.full((len(examples),), -math.inf, device=device)
    prompts = torch.arange(len(examples), device=device)  # those that still have a live answer
    sums = torch.zeros(len(examples), 1, device=device)  # [B, W], Σ log q of each live answer, -inf for an empty place
    tokens = None
    with model.decoder(examples, limit) as decoder:
        for length in range(1, limit + 1):
            if len(prompts) == 0:
                break
            extended = sums[:, :, None] + decoder.next_logits(tokens).log_softmax(-1).view(*sums.shape, -1)  # [B, W, V]
            rows, live, vocabulary = extended.shape
            sums, chosen = extended.flatten(1).topk(min(width, live * vocabulary))
            tokens = chosen % vocabulary  # [B, W]
            parents = chosen // vocabulary + live * torch.arange(rows, device=device)[:, None]  # the decoder's rows

            ended = torch.isin(tokens, stop_ids) | (length == limit)
            scores, winners = (sums.where(ended, -math.inf) / (length + 1)).max(1)
            for i in (scores > best_scores[prompts]).nonzero()[:, 0].tolist():
                best_scores[prompts[i]] = scores[i]
                so_far = decoder.history[parents[i, winners[i]], 1:]  # without the start token
                best[prompts[i]] = [*so_far.tolist(), int(tokens[i, winners[i]])]
            sums = sums.masked_fill(ended, -math.inf)

            # A sum only falls, so a prompt is done once no live answer could win even at the greatest length.
            hopeful = sums.amax(1) / (limit + 1) > best_scores[prompts]
            prompts, sums, tokens = prompts[hopeful], sums[hopeful], tokens[hopeful].flatten()
            if len(prompts):
                decoder.keep(parents[hopeful].flatten())
    return best


def label_tokens(model: common.Model, labels: Sequence[str]) -> list[int]:
    tokens = [model.single_token(word, "--labels") for word in labels]
    if len(set(tokens)) < len(tokens):
        raise common.Mistake(f"--labels {' '.join(labels)}: two of them are the same token; choose other words")
    return tokens


def classify(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[list[int]]:
    """The likeliest of the label words, at the decoder's first step."""
    tokens = label_tokens(model, args.labels)
    with model.decoder(examples, 1) as decoder:
        return [[tokens[i]] for i in decoder.next_logits(None)[:, tokens].argmax(-1).tolist()] if examples else []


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
    model: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    lr: float,
    args: Args,
) -> common.Scores:
    batches = common.micro_batches(examples, args.micro_batch_size)
    counts = common.sum_over_ranks({"token": sum(batch.answer_tokens for batch in batches), "sample": len(examples)})
    smoothed = partial(losses, smoothing=args.label_smoothing)
    total = 0.0
    for batch in model.accumulate(batches):
        logits, weights = model(batch, dropout=True), position_weights(batch, args.loss_mean)
        loss = common.chunked(smoothed, logits, batch.labels, weights)["loss"] / counts[args.loss_mean]
        scaler.scale(loss * common.world_size()).backward()  # The ranks' gradients are averaged; we want their sum.
        total += loss.item()
    grad_norm = update(optimizer, scaler, lr, args)
    return common.sum_over_ranks({"loss": total}) | {"lr": lr, "grad_norm": grad_norm, "tokens": int(counts["token"])}


# --- Scoring ---

_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def equation_value(equation: str) -> float | None:
    """The value of arithmetic like `x=[3+2]*50%`, or None. It is parsed and never run, so nothing else can happen."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                return float(number)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                return value(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
            case ast.BinOp() if type(node.op) in _OPERATIONS:
                return _OPERATIONS[type(node.op)](value(node.left), value(node.right))
        raise ValueError(node)

    text = "".join(equation.split()).lower().removeprefix("x=").translate(str.maketrans("[]×÷（）", "()*/()"))
    text = re.sub(r"(\d+)\((\d+)/(\d+)\)", r"(\1+\2/\3)", text)  # Math23K writes a mixed number as 1(1/2).
    text = re.sub(r"([\d.]+)%", r"(\1/100)", text).replace("^", "**")
    try:
        return value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        return None


def same_equation(prediction: str, reference: str) -> bool:
    ours, theirs = equation_value(prediction), equation_value(reference)
    equal = ours is not None and theirs is not None and math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=1e-9)
    return equal or prediction.split() == reference.split()


def distinct(texts: Sequence[str], n: int) -> float:
    """Different n-grams as a share of all n-grams."""
    grams = [tuple(words[i : i + n]) for words in map(common.words, texts) for i in range(len(words) - n + 1)]
    return 100 * len(set(grams)) / max(1, len(grams))


def bleu(texts: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """sacrebleu's corpus BLEU-4; by character if the references are mostly Chinese."""
    import sacrebleu

    words = [word for row in references for word in common.words(row[0])]
    chinese = 2 * sum("\u3400" <= word <= "\u9fff" for word in words) > len(words)
    streams = [[row[i] if i < len(row) else None for row in references] for i in range(max(map(len, references)))]
    return sacrebleu.corpus_bleu(texts, streams, tokenize="char" if chinese else "13a").score  # type: ignore[arg-type]


def _scored_text(shown: common.Row) -> str:
    """Of a chain of thought only the final value is scored."""
    return shown["value" if "value" in shown else "prediction"]


def _add_row_scores(prediction: common.Prediction, args: Args) -> None:
    text, references = _scored_text(prediction.shown), prediction.shown["references"]
    for kind in ("rouge1", "rouge2"):
        if references and args.wants(kind):
            prediction.scores[kind] = 100 * max(common.rouge(text, reference, kind) for reference in references)
    if references and args.wants("equation"):
        prediction.scores["equation"] = 100.0 * any(same_equation(text, reference) for reference in references)


def _corpus_scores(predictions: Sequence[common.Prediction], args: Args) -> common.Scores:
    """The scores that belong to a whole split, as means over the seeds."""
    seeds = sorted({prediction.shown["seed"] for prediction in predictions})
    sums: common.Scores = defaultdict(float)
    for seed in seeds:
        rows = [prediction.shown for prediction in predictions if prediction.shown["seed"] == seed]
        if args.wants("bleu") and (scored := [row for row in rows if row["references"]]):
            sums["bleu"] += bleu([_scored_text(row) for row in scored], [row["references"] for row in scored])
        for n in (1, 2, 3, 4) if args.wants("distinct") else ():
            sums[f"distinct-{n}"] += distinct([row["prediction"] for row in rows], n)
    return {name: total / len(seeds) for name, total in sums.items()}


@torch.no_grad()
def evaluate(
    model: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """The token mean of plain cross-entropy on the references, and the scores of the model's answers."""
    sums: Counter[str] = Counter()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        for batch in common.micro_batches([e for e in examples if e.answer], args.micro_batch_size):
            loss = common.chunked(losses, model(batch), batch.labels, position_weights(batch, "token"))["loss"]
            sums.update({"loss": loss.item(), "tokens": batch.answer_tokens})
        for seed in (args.eval_seeds or [args.seed]) if generate else []:
            if args.labels:
                answers = classify(model, examples, args)
            elif args.beams > 1:
                answers = beam_search(model, examples, args)
            else:
                answers = sample(model, examples, (seed, 0), args)
            predictions += [common.predict(e, a, model, seed) for e, a in zip(examples, answers, strict=True)]
    for prediction in predictions:
        _add_row_scores(prediction, args)
    predictions = common.gather_predictions(predictions)
    scores = common.token_means(sums) | common.mean_scores(predictions) | _corpus_scores(predictions, args)
    return {"count": len(split)} | scores, predictions


# --- The run ---


class _SpellingEncoder(common.Encoder):
    """T5's tokenizer has no newlines, braces or Chinese, and a model can't learn to write what it can't spell."""

    targets, lost, first = 0, 0, ""

    def __call__(self, row: common.Row, training: bool, notes: Counter[str]) -> list[common.Example]:
        examples = super().__call__(row, training, notes)
        for example in examples:
            if not training or not example.references:
                continue
            target = example.references[0]
            if "value" in example.row:  # The reference is the value alone, but the reasoning is learnt too.
                target = f"{common.as_text(row.get('answer_cot') or row.get('answer'))} {target}"
            kept = self.model.decode(self.model.tokenizer.encode(target, add_special_tokens=False))
            self.targets += 1
            if re.sub(" +", " ", kept).strip() != re.sub(" +", " ", target).strip():
                self.lost, self.first = self.lost + 1, self.first or f"{target[:80]!r} becomes {kept[:80]!r}"
        return examples

    def warn_of_lost_targets(self) -> None:
        if self.lost:
            share = f"{self.lost:,} of {self.targets:,}"
            common.warn(f"{share} targets don't survive the tokenizer, so can't be learnt: {self.first}")


def main(args: Args) -> None:
    with common.Run("seq2seq_ft", args) as run:
        model = common.Model(args.model, args, seq2seq=True)
        label_tokens(model, args.labels)  # Refuse them now, not at the first scoring.
        encode = _SpellingEncoder(model, args, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch, sample="summaries.jsonl")
        run.begin(data)
        if data.train:
            common.show_example(data.train[0], model.tokenizer)
            encode.warn_of_lost_targets()

        model.load()
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        for step in run.steps(len(data.train), model.weights, [optimizer], scaler):
            lr = learning_rate(args.lr, step, run.total_steps, args)
            run.log(step, train_step(model, optimizer, scaler, data.train.step_share(step, args), lr, args))
            if data.dev and run.eval_due(step):
                metric = args.best_metric or ("accuracy" if args.labels else "rougeL")
                run.report_dev(step, *evaluate(model, data.dev, args, metric != "loss"), metric, model.save)
            run.checkpoint(step)
        run.save_final(model.save)

        if data.tests and run.best:
            model.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(model, split, args))
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
