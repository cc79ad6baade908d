"""Pairwise ranking with an encoder-decoder, after CPM-2 (Zhang et al., arXiv 2106.10715).

The model reads a query and a document, and their score f is the logit of one token, such as "yes", at the
decoder's first step. For a better and a worse document of one query, the loss is

    log(1 + exp(-(f⁺ - f⁻) / τ)),    as a mean over a step's pairs.

    torchrun --nproc_per_node 8 rank_ft.py --model google/flan-t5-small --train judgments.jsonl --test candidates.jsonl

Shapes: P pairs, V vocabulary.
"""

import hashlib
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if __package__ and not TYPE_CHECKING:
    from . import common
else:
    import common

TEMPLATE = "Query: {query}\nDocument: {document}\nDoes the document answer the query?"


@dataclass(kw_only=True)
class Args(common.Args):
    model: str = common.flag(MISSING, "Hub name or folder of an encoder-decoder")
    template: str = common.flag("auto", f"a format string with {{query}} and {{document}}; auto is {TEMPLATE!r}")
    batch_size: int = common.flag(16, "pairs per optimizer step, over all ranks", low=1)
    micro_batch_size: int = common.flag(8, "pairs (to score: documents) per forward pass on a rank", low=1, free=True)
    relevant_token: str = common.flag("yes", "the word, a single token, whose logit is the score")
    rank_temperature: float = common.flag(1.0, "τ, which divides the difference of a pair's scores", low=1e-6)
    best_metric: Literal["ndcg@10", "mrr", "map", "pair_accuracy", "loss"] = common.flag(
        "ndcg@10", "the dev score that picks best/"
    )
    # The optimizer
    lr: float = common.flag(1e-4, "peak learning rate; the parameter-efficient modes want 1e-3 or more")
    schedule: Literal["constant", "linear", "cosine", "noam"] = common.flag(
        "constant", "the rate's shape after warm-up"
    )
    warmup: float = common.flag(0.0, "steps of linear warm-up; under 1, a share of the run")
    weight_decay: float = common.flag(0.01, "of AdamW; biases and gains get none")
    betas: tuple[float, float] = common.flag((0.9, 0.999), "of AdamW", high=0.999999)
    clip: float = common.flag(1.0, "largest gradient norm; 0 is no limit")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target != "auto" or self.labels:
            raise common.Mistake("ranking has no --target or --labels; to name the label's field, use --columns")
        if self.template != "auto" and self.template.lower().count("{document}") != 1:
            raise common.Mistake(f"--template {self.template!r} must hold {{document}} once, like {TEMPLATE!r}")


# --- The method's maths ---


def pair_loss(better: Tensor, worse: Tensor, temperature: float) -> Tensor:
    """The two-way cross-entropy with the better document as its target: [P], [P] -> [P]."""
    return F.softplus(-(better - worse) / temperature)


def relevance(model: common.Model, examples: Sequence[common.Example], dropout: bool = False) -> Tensor:
    """f of each example, whose one answer token is the relevant one."""
    batch = common.Batch(examples)
    logits = model.head(model(batch, dropout=dropout).hidden)  # [examples, V]
    return logits.gather(1, batch.labels[:, None])[:, 0]


def query_scores(labels: Sequence[float], scores: Sequence[float], unranked: Sequence[float] = ()) -> common.Scores:
    """trec_eval's recip_rank, map and ndcg_cut_10 for one query, times 100.

    Among equal scores the worse document comes first, so a tie earns nothing, whatever the order of the file.
    To score a retriever's run as trec_eval would, give the labels of the judged documents it missed as `unranked`.
    This script gives none, and so counts only the documents in the file.
    """
    falling = [math.inf if math.isnan(score) else -score for score in scores]  # NaN would keep the file's order.
    ranked = [label for _, label in sorted(zip(falling, labels, strict=True))]
    judged = sorted([*labels, *unranked], reverse=True)
    hits = [place for place, label in enumerate(ranked, 1) if label > 0]

    def gain(order: Sequence[float]) -> float:
        return sum(max(label, 0) / math.log2(place + 1) for place, label in enumerate(order[:10], 1))

    if not hits:
        return {"mrr": 0.0, "map": 0.0, "ndcg@10": 0.0}
    precisions = [found / place for found, place in enumerate(hits, 1)]
    return {
        "mrr": 100 / hits[0],
        "map": 100 * sum(precisions) / sum(label > 0 for label in judged),
        "ndcg@10": 100 * gain(ranked) / gain(judged),
    }


# --- Rows and pairs ---


def _is_list(row: common.Row) -> bool:
    """Whether the documents are in `pos` and `neg`. In a table of both layouts, the filled cells decide."""
    sides = [row[name] for name in ("pos", "neg") if name in row]
    return bool(sides) and ("document" not in row or any(common.as_text(side or "").strip() for side in sides))


def _candidates(row: common.Row) -> list[tuple[str, float | None]]:
    """A row's documents, each with its label if it has one."""
    if "query" in row and _is_list(row):
        lists = [(row.get(name) or [], label) for name, label in (("pos", 1.0), ("neg", 0.0))]
        found = [(text, label) for texts, label in lists for text in (texts if isinstance(texts, list) else [texts])]
        return [(common.as_text(text), label) for text, label in found]
    if "query" not in row or "document" not in row:
        raise common.Mistake(
            f"found the fields {list(row)}, but ranking needs query with pos and neg, or with document and label. "
            "Rename them with --columns NEW=OLD"
        )
    label = common.as_text(row.get("label")).strip().lower()
    try:
        grade = float({"true": "1", "false": "0"}.get(label, label)) if label else None
    except ValueError:
        grade = math.nan
    if grade is not None and not math.isfinite(grade):
        raise common.Mistake(f"the label {label[:50]!r} is not a number; use 0 for irrelevant and more for better")
    return [(common.as_text(row["document"]), grade)]


@dataclass
class CandidateEncoder:
    """Turns a row into one example for each of its documents."""

    model: common.Model
    args: Args

    def __post_init__(self) -> None:
        self._token = self.model.single_token(self.args.relevant_token, "--relevant-token")

    def __call__(self, row: common.Row, training: bool, notes: Counter[str]) -> list[common.Example]:
        examples, candidates = [], _candidates(row)
        if not candidates:
            notes["dropped for having no document"] += 1
        list_id = {"list_id": zlib.crc32(json.dumps(candidates).encode())} if _is_list(row) else {}
        for document, label in candidates:
            if training and label is None:
                notes["dropped for having no label"] += 1
                continue
            ids, whole = self._fit(row, document)
            if not whole:
                notes["with the document shortened"] += 1
            fields: common.Row = {
                name: common.as_text(row[name]) for name in ("query_id", "document_id") if name in row
            }
            fields |= {"query": common.as_text(row["query"]), "document": document, "label": label}
            examples.append(common.Example(ids, [self._token], row=fields | list_id))
        return examples

    def _fit(self, row: common.Row, document: str) -> tuple[list[int], bool]:
        """The input's ids. One that is too long loses the end of its document, never the query or the closing cue."""
        template, budget = TEMPLATE if self.args.template == "auto" else self.args.template, self.args.max_prompt_length

        def encode(characters: int) -> list[int]:
            return self.model.tokenizer.encode(
                common.fill_template(template, row | {"document": document[:characters]})
            )

        if len(ids := encode(len(document))) <= budget:
            return ids, True
        if len(encode(0)) >= budget:
            raise common.Mistake(f"the query and the template alone fill --max-prompt-length {budget}; raise it")
        fits, too_long = 0, len(document)
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            fits, too_long = (middle, too_long) if len(encode(middle)) <= budget else (fits, middle)
        return encode(fits), False


def _query_of(fields: common.Row) -> str:
    """Documents are compared within a query. A row of `pos` and `neg` is a group of its own, whatever others say."""
    return json.dumps([fields.get("query_id"), fields["query"], fields.get("list_id")])


class Pairs:
    """An epoch has a pair for each document that outranks another of its query. The worse one is drawn anew."""

    def __init__(self, candidates: common.Split) -> None:
        rows = (candidates[i].row for i in range(len(candidates)))
        keys = ((hashlib.sha256(_query_of(row).encode()).digest(), row["label"]) for row in rows)
        judged = np.fromiter(keys, dtype=[("query", "S16"), ("label", float)])  # a few bytes each, and no text
        # Sorted by query and then label, the candidates worse than i are order[query_start[i] : label_start[i]].
        self._candidates, self._order = candidates, judged.argsort(kind="stable")
        self._query_start = judged["query"][self._order].searchsorted(judged["query"])
        self._label_start = judged[self._order].searchsorted(judged)
        self._better = np.flatnonzero(self._label_start > self._query_start)  # the candidates that have a worse one

    def __len__(self) -> int:
        return len(self._better)

    def step_share(self, step: int, args: Args) -> list[tuple[common.Example, common.Example]]:
        """This rank's part of a step's pairs, the better document first."""
        pairs = []
        for place, index in common.step_indices(len(self), step, args):
            better = int(self._better[index])
            all_worse = self._order[self._query_start[better] : self._label_start[better]]
            worse = np.random.default_rng([place, args.seed, step]).choice(all_worse)
            pairs.append((self._candidates[better], self._candidates[int(worse)]))
        return pairs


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
    pairs: Sequence[tuple[common.Example, common.Example]],
    lr: float,
    args: Args,
) -> common.Scores:
    count = sum(common.gather(len(pairs)))
    ordered = sorted(pairs, key=lambda pair: max(len(example.prompt) for example in pair))  # for less padding
    total = 0.0
    for part in model.accumulate(common.split_in_step(ordered, args.micro_batch_size)):
        scores = relevance(model, [example for pair in part for example in pair], dropout=True).view(-1, 2)  # [P, 2]
        loss = pair_loss(scores[:, 0], scores[:, 1], args.rank_temperature).sum() / count
        scaler.scale(loss * common.world_size()).backward()  # The ranks' gradients are averaged; we want their sum.
        total += loss.item()
    grad_norm = update(optimizer, scaler, lr, args)
    return common.sum_over_ranks({"loss": total}) | {"lr": lr, "grad_norm": grad_norm, "tokens": 2 * count}


# --- Scoring ---


def _tell_twins_apart(rows: Iterable[common.Row]) -> None:
    """Give each repeat of a `pos` and `neg` row its own `list_id`. A repeat begins where the label rises again.

    Numbering the rows as they are read would be simpler, but the ids are in the digest by which stored runs resume.
    """
    last_label: dict[str, float] = {}
    repeats: Counter[str] = Counter()
    for row in rows:
        query = _query_of(row)
        repeats[query] += row["label"] > last_label.get(query, math.inf)
        last_label[query] = row["label"]
        row["list_id"] += repeats[query] << 32  # above the bits of the checksum


def ranking_scores(rows: Sequence[common.Row], temperature: float) -> common.Scores:
    """Loss and accuracy over all pairs within a query, and the other scores as means over the judged queries."""
    queries = defaultdict(list)
    for row in rows:
        queries[_query_of(row)].append(row)
    judged = [group for group in queries.values() if any(row["label"] is not None for row in group)]
    by_query, loss, right, pairs = [], 0.0, 0, 0
    for group in judged:
        # As in trec_eval, a document that nobody judged is irrelevant. It makes no pair, though.
        by_query.append(query_scores([row["label"] or 0 for row in group], [row["score"] for row in group]))
        known = [(row["label"], row["score"]) for row in group if row["label"] is not None]
        labels, scores = torch.tensor(known, dtype=torch.float64).T
        better, worse = (scores[side] for side in torch.where(labels[:, None] > labels[None, :]))
        loss += pair_loss(better, worse, temperature).sum().item()
        right, pairs = right + int((better > worse).sum()), pairs + len(better)  # A tie is wrong.
    result: common.Scores = {"count": len(rows), "queries": len(queries)}
    if pairs:
        result |= {"loss": loss / pairs, "pair_accuracy": 100 * right / pairs}
    return result | {name: sum(q[name] for q in by_query) / len(judged) for name in (by_query[0] if judged else ())}


@torch.no_grad()
def evaluate(model: common.Model, split: common.Split, args: Args) -> tuple[common.Scores, list[common.Prediction]]:
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        examples.sort(key=lambda example: len(example.prompt))
        for part in common.split_in_step(examples, args.micro_batch_size):
            for example, score in zip(part, relevance(model, part).tolist(), strict=True):
                predictions.append(common.Prediction(example.place, example.row, {"score": score}))
    predictions = common.gather_predictions(predictions)
    _tell_twins_apart(p.shown for p in predictions if "list_id" in p.shown)
    return ranking_scores([p.shown | p.scores for p in predictions], args.rank_temperature), predictions


# --- The run ---


def main(args: Args) -> None:
    with common.Run("rank_ft", args) as run:
        model = common.Model(args.model, args, seq2seq=True)
        data = common.load_data(args, CandidateEncoder(model, args), run.scratch, sample="ranking.jsonl")
        pairs = Pairs(data.train)
        if data.train and not pairs:
            raise common.Mistake("--train has no pair to learn from: no query has two documents with different labels")
        run.begin(data)
        if data.train:
            common.say(f"{len(pairs):,} pairs an epoch.")
            common.show_example(data.train[0], model.tokenizer)

        model.load()
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        for step in run.steps(len(pairs), model.weights, [optimizer], scaler):
            lr = learning_rate(args.lr, step, run.total_steps, args)
            run.log(step, train_step(model, optimizer, scaler, pairs.step_share(step, args), lr, args))
            if data.dev and run.eval_due(step):
                run.report_dev(step, *evaluate(model, data.dev, args), args.best_metric, model.save)
            run.checkpoint(step)
        run.save_final(model.save)

        if data.tests and run.best:
            model.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(model, split, args))
        run.finish()


if __name__ == "__main__":
    common.launch(main, Args)
