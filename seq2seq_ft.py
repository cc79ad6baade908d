"""Fine-tuning of an encoder-decoder (T5, Flan-T5, mT5, BART), with sampling and beam search.

After CPM-2 (Zhang et al., arXiv 2106.10715). The encoder reads the prompt, and the loss is the cross-entropy of
the answer's tokens, -log q(y), as a mean over a step's tokens or, as in CPM-2, over its examples.

    torchrun --nproc_per_node 8 seq2seq_ft.py --model google/flan-t5-small --train rows.jsonl --beams 4

Shapes: B rows, W beams, N answer positions, V vocabulary. q is the next-token distribution, and y the true token.
Calling a model on a batch stands for its logits, [N, V], which are too many to hold. `common.chunked(f, logits, ...)`
computes them a few positions at a time, and gives the sum over the positions of each value that f returns.
"""

import ast
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or (not __package__ and find_spec("common")):
    import common  # the file beside this one
elif __package__ and find_spec(".common", __package__):
    from . import common
else:
    from plainkd import common  # the installed package, so that a fork is one file

Schedule = Literal["constant", "linear", "cosine", "noam"]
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
    schedule: Schedule = common.flag("constant", "the rate's shape after warm-up")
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
        if self.wants("bleu") and not find_spec("sacrebleu"):
            raise common.Mistake("--metrics bleu needs a package: pip install sacrebleu")

    def wants(self, metric: str) -> bool:
        return metric in (*self.metrics, self.best_metric)


# --- The method's maths ---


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


def _best_extensions(sums: Tensor, log_q: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """From [B, W] and [B × W, V]: the best new sums, their last tokens, and the decoder's rows that they extend."""
    prompts, live = sums.shape
    vocabulary = log_q.shape[-1]
    extended = sums[:, :, None] + log_q.view(prompts, live, vocabulary)
    sums, chosen = extended.flatten(1).topk(min(width, live * vocabulary))
    first_rows = live * torch.arange(prompts, device=sums.device)
    parents = first_rows[:, None] + chosen // vocabulary
    return sums, chosen % vocabulary, parents


def beam_search(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[list[int]]:
    """For each prompt, the best answer found by the score (Σ log q) / (tokens + 1), where the 1 is the start token.

    Each step keeps the W best extensions of a prompt's live answers. Those that end, finish; the others stay live.
    """
    device = common.device()
    limit = args.max_new_tokens
    stop_ids = common.to_device(model.stop_ids)
    best: list[list[int]] = [[] for _ in examples]
    best_scores = torch.full((len(examples),), -math.inf, device=device)
    prompts = torch.arange(len(examples), device=device)  # those that still have a live answer
    sums = torch.zeros(len(examples), 1, device=device)  # [B, W], Σ log q of each live answer, -inf for an empty place
    tokens = None
    with model.decoder(examples, limit) as decoder:
        for length in range(1, limit + 1):
            if len(prompts) == 0:
                break
            log_q = decoder.next_logits(tokens).log_softmax(-1)
            sums, tokens, parents = _best_extensions(sums, log_q, args.beams)

            ended = torch.isin(tokens, stop_ids) | (length == limit)
            finished = sums.where(ended, -math.inf) / (length + 1)
            scores, winners = finished.max(1)
            improved = scores > best_scores[prompts]
            for i in improved.nonzero().flatten().tolist():
                prompt, winner = prompts[i], winners[i]
                so_far = decoder.history[parents[i, winner], 1:]  # without the start token
                best[prompt] = [*so_far.tolist(), int(tokens[i, winner])]
                best_scores[prompt] = scores[i]
            sums = sums.masked_fill(ended, -math.inf)

            # A sum only falls, so a prompt is done once no live answer could win even at the greatest length.
            hopeful = sums.amax(1) / (limit + 1) > best_scores[prompts]
            prompts, sums = prompts[hopeful], sums[hopeful]
            tokens = tokens[hopeful].flatten()
            if len(prompts):
                decoder.keep(parents[hopeful].flatten())
    return best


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


# --- Scoring ---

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
    """sacrebleu's corpus BLEU-4; by character if the references are mostly Chinese."""
    import sacrebleu

    words = [word for row in references for word in common.words(row[0])]
    chinese = sum("\u3400" <= word <= "\u9fff" for word in words)
    tokenize = "char" if 2 * chinese > len(words) else "13a"
    streams = list(zip_longest(*references))  # every row's first reference, every row's second or None, and so on
    return sacrebleu.corpus_bleu(texts, streams, tokenize=tokenize).score


def _scored_text(shown: common.Row) -> str:
    """Of a chain of thought only the final value is scored."""
    return shown["value" if "value" in shown else "prediction"]


def _add_row_scores(prediction: common.Prediction, args: Args) -> None:
    text = _scored_text(prediction.shown)
    references = prediction.shown["references"]
    if not references:
        return
    for kind in filter(args.wants, ("rouge1", "rouge2")):
        best = max(common.rouge(text, reference, kind) for reference in references)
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


def _predict(model: common.Model, examples: Sequence[common.Example], args: Args) -> list[common.Prediction]:
    """The model's answer to each prompt under each of --eval-seeds, with its scores."""
    predictions = []
    for seed in args.eval_seeds or [args.seed]:
        if args.labels:
            answers = classify(model, examples, args)
        elif args.beams > 1:
            answers = beam_search(model, examples, args)
        else:
            answers = sample(model, examples, (seed, 0), args)
        for example, answer in zip(examples, answers, strict=True):
            prediction = common.predict(example, answer, model, seed)
            _add_row_scores(prediction, args)
            predictions.append(prediction)
    return predictions


@torch.no_grad()
def evaluate(
    model: common.Model, split: common.Split, args: Args, generate: bool = True
) -> tuple[common.Scores, list[common.Prediction]]:
    """The token mean of plain cross-entropy on the references, and the scores of the model's answers."""
    sums = common.Sums()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        answered = [example for example in examples if example.answer]
        for batch in model.micro_batches(answered):
            weights = position_weights(batch, "token")
            values = common.chunked(losses, model(batch), batch.labels, weights)
            sums.add(**values, tokens=batch.answer_tokens)
        if generate:
            predictions += _predict(model, examples, args)
    predictions = common.gather_predictions(predictions)
    scores = common.token_means(sums) | common.mean_scores(predictions)
    scores |= _corpus_scores(predictions, args)
    return {"count": len(split)} | scores, predictions


# --- The run ---


class _ReasoningEncoder(common.Encoder):
    """Keeps the text of a chain of thought, for `_warn_of_lost_targets`."""

    pure = True

    def __call__(self, row: common.Row, training: bool, notes: Counter[str]) -> list[common.Example]:
        examples = super().__call__(row, training, notes)
        for example in examples:
            if "value" in example.row:
                example.columns["answer_cot"] = common.as_text(row.get("answer_cot") or row.get("answer"))
        return examples


def _spaced_once(text: str) -> str:
    return re.sub(" +", " ", text).strip()


def _warn_of_lost_targets(model: common.Model, train: common.Split) -> None:
    """T5's tokenizer has no newlines, braces or Chinese, and a model can't learn to write what it can't spell."""
    places = range(0, len(train), max(1, len(train) // 1000))  # of a large file, a thousand rows or so
    lost = []
    for place in places:
        example = train[place]
        target = example.references[0] if example.references else ""
        if "value" in example.row:  # The reference is the value alone, but the reasoning is learnt too.
            target = f"{example.columns.get('answer_cot', '')} {target}"
        kept = model.decode(model.tokenizer.encode(target, add_special_tokens=False))
        if _spaced_once(kept) != _spaced_once(target):
            lost.append(f"{target[:80]!r} becomes {kept[:80]!r}")
    if lost:
        share = f"{len(lost):,} of {len(places):,}"
        common.warn(f"{share} targets don't survive the tokenizer, so can't be learnt: {lost[0]}")


def main(args: Args) -> None:
    with common.Run("seq2seq_ft", args) as run:
        model = common.Model(args.model, args, seq2seq=True)
        label_tokens(model, args.labels)  # Refuse them now, not at the first scoring.
        encode = _ReasoningEncoder(model, args, needs_prompt=True)
        data = common.load_data(args, encode, run.scratch, sample="summaries.jsonl")
        _warn_of_lost_targets(model, data.train)
        if args.check:
            common.estimate_memory(data, model)
        run.begin(data, model)
        if data.train:
            common.show_example(data.train[0], model.tokenizer)

        load(model, args)
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        for step in run.steps(len(data.train), model.weights, [optimizer], scaler):
            examples = data.train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(model, optimizer, scaler, examples, lr, args)
            run.log(step, metrics)
            if data.dev and run.eval_due(step):
                metric = args.best_metric or ("accuracy" if args.labels else "rougeL")
                scores, predictions = evaluate(model, data.dev, args, generate=metric != "loss")
                run.report_dev(step, scores, predictions, metric, model.save)
            run.checkpoint(step)
        run.save_final(model.save)

        if data.tests and run.best:
            load(model, args, run.best)
        for name, split in data.tests.items():
            scores, predictions = evaluate(model, split, args)
            run.report_test(name, scores, predictions)
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
