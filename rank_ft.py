"""Pairwise ranking, from judgments as in CPM-2 (Zhang et al., arXiv 2106.10715), or from a teacher's scores.

The model reads a query and a document, and their score f is the logit of its answer's first token, such as "yes".
A decoder's is taken less the logit of "no". For a better and a worse document of one query, the loss is

    log(1 + exp(-(f⁺ - f⁻) / τ))      from labels, or
    ((f⁺ - f⁻) / τ - (s⁺ - s⁻))²      from a teacher's scores s (Margin-MSE; Hofstätter et al., arXiv 2010.02666),

as a mean over a step's pairs.

    torchrun --nproc_per_node 8 rank_ft.py --model google/flan-t5-small --train judgments.jsonl --test candidates.jsonl

Unlike in CPM-2's code, a tie counts as wrong. Results: docs/results.md#ranking.

Shapes: P pairs, V vocabulary.
"""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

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


TEMPLATE = "Query: {query}\nDocument: {document}\nDoes the document answer the query?"


@dataclass(kw_only=True)
class Args(common.OptimizerArgs):
    model: str = common.flag(MISSING, "Hub name or folder of a decoder or an encoder-decoder")
    train_on: Literal["labels", "scores"] | None = common.flag(
        None, "the judgments, or a teacher's `score`, `pos_scores` and `neg_scores` (default: what the rows have)"
    )
    template: str = common.flag("auto", f"a format string with {{query}} and {{document}}; auto is {TEMPLATE!r}")
    batch_size: int = common.flag(16, "pairs per optimizer step, over all ranks", low=1)
    micro_batch_size: int = common.flag(
        8, "pairs (in evaluation, documents) per forward pass on a rank", low=1, free=True
    )
    relevant_token: str = common.flag("yes", "the word, a single token, whose logit is the score")
    rank_temperature: float = common.flag(1.0, "τ, which divides the difference of a pair's scores", low=1e-6)
    irrelevant_token: str = common.flag("no", "the word whose logit a decoder's score is taken less")
    best_metric: Literal["ndcg@10", "mrr", "map", "pair_accuracy", "loss"] | None = common.flag(
        None, "the dev metric that picks best/ (default: ndcg@10, or without labels, loss)"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target != "auto" or self.labels:
            raise common.Mistake("ranking has no --target or --labels; to name the label's field, use --columns")
        if self.micro_batch_tokens:
            raise common.Mistake("ranking divides a step by pairs: give --micro-batch-size, not --micro-batch-tokens")
        if self.template != "auto" and self.template.lower().count("{document}") != 1:
            raise common.Mistake(f"--template {self.template!r} must hold {{document}} once, like {TEMPLATE!r}")


# --- The objective ---


def pair_loss(better: Tensor, worse: Tensor, temperature: float) -> Tensor:
    """The two-way cross-entropy with the better document as its target: [P], [P] -> [P]."""
    return F.softplus(-(better - worse) / temperature)


def margin_loss(better: Tensor, worse: Tensor, teachers_margin: Tensor, temperature: float) -> Tensor:
    return ((better - worse) / temperature - teachers_margin).square()


def relevance(model: common.Model, examples: Sequence[common.Example], args: Args, dropout: bool = False) -> Tensor:
    """f of each example, whose one answer token is the relevant one."""
    batch = common.Batch(examples)
    hidden = model(batch, dropout=dropout).hidden
    logits = model.head(hidden)  # [examples, V]
    scores = logits.gather(1, batch.labels[:, None])[:, 0]
    if model.seq2seq:
        return scores
    return scores - logits[:, model.single_token(args.irrelevant_token, "--irrelevant-token")]


# --- A step ---


def train_step(
    model: common.Model,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    pairs: Sequence[tuple[common.Example, common.Example]],
    lr: float,
    args: Args,
) -> common.Scores:
    count = sum(common.gather(len(pairs)))
    ordered = sorted(pairs, key=_longer_input)  # for less padding
    parts = common.split_in_step(ordered, args.micro_batch_size)

    sums = common.Sums()
    for part in model.accumulate(parts):
        examples = [example for pair in part for example in pair]
        scores = relevance(model, examples, args, dropout=True)
        better, worse = scores.view(-1, 2).T
        if args.train_on == "scores":
            margins = common.to_device([_score(above) - _score(below) for above, below in part], torch.float32)
            loss = margin_loss(better, worse, margins, args.rank_temperature).sum() / count
        else:
            loss = pair_loss(better, worse, args.rank_temperature).sum() / count
        # Here DDP or FSDP averages the gradients over the ranks. We want their sum.
        scaler.scale(loss * common.world_size()).backward()
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)

    return {
        "loss": common.sum_over_ranks(sums)["loss"],
        "lr": lr,
        "grad_norm": grad_norm,
        "tokens": 2 * count,
    }


def _longer_input(pair: tuple[common.Example, common.Example]) -> int:
    return max(len(example.prompt) for example in pair)


# --- The run ---


def main(args: Args) -> None:
    with common.Run("rank_ft", args) as run:
        model = common.Model(args.model, args, seq2seq=None)
        encode = CandidateEncoder(model, args)
        data = common.load_data(args, encode, run.scratch, sample="ranking.jsonl")
        args = args.changed(train_on=args.train_on or _what_teaches(data.train))
        for split in filter(None, [data.dev, *data.tests.values()]):
            judgments(split)
        pairs = Pairs(data.train, by_score=args.train_on == "scores")
        if data.train and not pairs:
            raise common.Mistake(
                "--train has no pair to learn from: no query has two documents with different " + str(args.train_on)
            )
        data.train.digest += pairs.digest_of_scores  # so that a resumed run refuses others
        common.estimate_memory(data, model, pairs=True)
        run.begin(data, model, rows=len(pairs))
        if data.train:
            common.say(f"{len(pairs):,} pairs an epoch, ordered by their {args.train_on}.")
            common.show_example(data.train[0], model.tokenizer)

        load(model, args)
        optimizer = adamw(model.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")
        run.evaluate_with(partial(evaluate, model, args=args), model.save)

        for step in run.steps(len(pairs), model.weights, [optimizer], scaler):
            share = pairs.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(model, optimizer, scaler, share, lr, args)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(model.save)

        if data.tests and run.best:
            load(model, args, run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(model, split, args))
        run.finish()


# --- Rows and pairs ---


_FIELDS = ("query_id", "document_id", "query", "document", "label", "pos", "neg", "pos_scores", "neg_scores")


def _is_list(row: common.Row) -> bool:
    """Whether the documents are in `pos` and `neg`. In a table of both layouts, the filled cells decide."""
    sides = [row[name] for name in ("pos", "neg") if name in row]
    if "document" not in row:
        return bool(sides)
    return any(common.as_text(side or "").strip() for side in sides)


def _grade(label: object) -> float | None:
    text = common.as_text(label).strip().lower()
    if not text:
        return None
    try:
        grade = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        grade = math.nan
    if not math.isfinite(grade):
        raise common.Mistake(
            f"the label or score {text[:50]!r} is not a number; use 0 for irrelevant and more for better"
        )
    return grade


def _candidates(row: common.Row) -> list[tuple[str, float | None, float | None]]:
    """A row's documents, each with its label and its teacher's score, if it has them."""
    if "query" not in row or not (_is_list(row) or "document" in row):
        raise common.Mistake(
            f"found the fields {list(row)}, but ranking needs query with pos and neg, or with document and label. "
            "Rename them with --columns NEW=OLD"
        )
    if not _is_list(row):
        return [(common.as_text(row["document"]), _grade(row.get("label")), _grade(row.get("score")))]
    found: dict[str, tuple[float, float | None]] = {}
    for name, label in (("pos", 1.0), ("neg", 0.0)):
        texts, scores = (row.get(field) or [] for field in (name, f"{name}_scores"))
        texts, scores = (cell if isinstance(cell, list) else [cell] for cell in (texts, scores))
        if scores and len(scores) != len(texts):
            raise common.Mistake(f"`{name}_scores` must have a score for each document of `{name}`")
        for text, score in zip_longest(texts, scores):
            if found.setdefault(common.as_text(text), (label, _grade(score)))[0] != label:
                raise common.Mistake("a document stands in both `pos` and `neg`; remove one")
    return [(text, label, score) for text, (label, score) in found.items()]


def _score(candidate: common.Example) -> Any:
    return candidate.columns.get("score")


def _what_teaches(train: common.Split) -> str:
    """A `score` beside a label may be a retriever's and no teacher's, unless this script wrote it."""
    scored = [candidate for candidate in train.spread(200) if _score(candidate) is not None]
    for candidate in scored:
        if (
            candidate.row["label"] is not None
            and "listed" not in candidate.row
            and "scored_by" not in candidate.columns
        ):
            raise common.Mistake("the rows have a `label` and a `score`. Give --train-on labels, or --train-on scores")
    return "scores" if scored else "labels"


@dataclass
class CandidateEncoder:
    """Turns a row into one example for each of its documents."""

    model: common.Model
    args: Args
    pure = True  # It remembers nothing from row to row, so rows can be shared out among processes.

    def __post_init__(self) -> None:
        self._token = self.model.single_token(self.args.relevant_token, "--relevant-token")

    def __call__(self, row: common.Row, training: bool, notes: Counter[str]) -> list[common.Example]:
        candidates = _candidates(row)
        if not candidates:
            notes["dropped for having no document"] += 1
        names = [name for name in ("query_id", "document_id", "query") if name in row]
        query: common.Row = {name: common.as_text(row[name]) for name in names}
        columns = {name: value for name, value in row.items() if name not in _FIELDS}

        examples = []
        for document, label, score in candidates:
            known = {"labels": [label], "scores": [score], None: [label, score]}[self.args.train_on]
            if training and set(known) == {None}:
                notes["dropped for having no label or score"] += 1
                continue
            ids, whole = self._fit(row, document)
            if not whole:
                notes["with the document shortened"] += 1
            fields = query | {"document": document, "label": label} | ({"listed": True} if _is_list(row) else {})
            examples.append(common.Example(ids, [self._token], row=fields, columns=columns | {"score": score}))
        return examples

    def _fit(self, row: common.Row, document: str) -> tuple[list[int], bool]:
        """The input's ids. One that is too long loses the end of its document, never the query or the question."""
        template = TEMPLATE if self.args.template == "auto" else self.args.template
        limit = min(self.args.max_prompt_length, self.model.context)

        def encode(characters: int) -> list[int]:
            text = common.fill_template(template, row | {"document": document[:characters]})
            asked = {"prompt": text} | ({"system": self.args.system} if self.args.system else {})
            return common.retold(common.Example([], [], row=asked), self.model).prompt

        ids = encode(len(document))
        if len(ids) <= limit:
            return ids, True
        if len(encode(0)) >= limit:
            raise common.Mistake(
                f"the query and the template alone fill the {limit} tokens of a prompt; see --max-prompt-length"
            )
        fits, too_long = 0, len(document)
        while too_long - fits > 1:
            middle = (fits + too_long) // 2
            if len(encode(middle)) <= limit:
                fits = middle
            else:
                too_long = middle
        return encode(fits), False


def _query_of(candidate: common.Example) -> str:
    """Documents are compared within a query. A row of `pos` and `neg` is a group of its own, whatever others say."""
    fields = candidate.row
    return json.dumps([fields.get("query_id"), fields["query"], "listed" in fields and candidate.index])


def _hash(*texts: str) -> bytes:
    return hashlib.sha256(json.dumps(texts).encode()).digest()[:16]


def judgments(candidates: common.Split, by_score: bool = False) -> np.ndarray:
    """Each candidate's query and label, in a few bytes. A document that a query has twice leaves the split once."""
    judged = np.empty(len(candidates), dtype=[("query", "S16"), ("label", float)])
    documents = np.empty(len(candidates), dtype="S16")
    for i in range(len(candidates)):
        candidate = candidates[i]
        query, fields = _query_of(candidate), candidate.row
        judged[i] = _hash(query), (_score(candidate) if by_score else fields["label"]) or 0
        if by_score and _score(candidate) is None:
            raise common.Mistake(f"row {candidate.index + 1:,} has no score; give --train-on scores to drop such rows")
        has_id = fields.get("document_id") and "listed" not in fields
        documents[i] = _hash(query, fields["document_id" if has_id else "document"])
    _, firsts, same = np.unique(documents, return_index=True, return_inverse=True)
    for i in np.flatnonzero(judged["label"] != judged["label"][firsts[same]]).tolist():
        raise common.Mistake(f"row {candidates[i].index + 1:,} repeats a document of its query with another label")
    firsts.sort()
    candidates.order = candidates.order[firsts]
    return judged[firsts]


class Pairs:
    """An epoch has a pair for each document that outranks another of its query. The worse one is drawn anew."""

    def __init__(self, candidates: common.Split, by_score: bool = False) -> None:
        self._candidates = candidates
        judged = judgments(candidates, by_score)
        self.digest_of_scores = hashlib.sha256(judged.tobytes()).hexdigest() if by_score else ""
        # Sorted by query and then label, the candidates worse than i are order[query_start[i] : label_start[i]].
        self._order = judged.argsort(kind="stable")
        ordered = judged[self._order]
        self._query_start = ordered["query"].searchsorted(judged["query"])
        self._label_start = ordered.searchsorted(judged)
        self._better = np.flatnonzero(self._label_start > self._query_start)  # the candidates that have a worse one

    def __len__(self) -> int:
        return len(self._better)

    def step_share(self, step: int, args: Args) -> list[tuple[common.Example, common.Example]]:
        """This rank's part of a step's pairs, the better document first."""
        pairs = []
        for place, index in common.step_indices(len(self), step, args):
            better = int(self._better[index])
            start, end = self._query_start[better], self._label_start[better]
            generator = np.random.default_rng([place, args.seed, step])
            worse = int(generator.choice(self._order[start:end]))
            pairs.append((self._candidates[better], self._candidates[worse]))
        return pairs


# --- Evaluation ---


@torch.no_grad()
def evaluate(model: common.Model, split: common.Split, args: Args) -> tuple[common.Scores, list[common.Prediction]]:
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        examples.sort(key=lambda example: len(example.prompt))
        for part in common.split_in_step(examples, args.micro_batch_size):
            for example, score in zip(part, relevance(model, part, args).tolist(), strict=True):
                shown = example.row | {"group": _query_of(example), "scored_by": "rank_ft", "columns": example.columns}
                shown |= {"list_id": example.index} if shown.pop("listed", False) else {}
                predictions.append(common.Prediction(example.place, shown, {"score": score}))
    predictions = common.gather_predictions(predictions)
    by_score = all(shown["label"] is None for _, shown, _ in predictions)  # Then the teacher's order is the truth.
    queries = defaultdict(list)
    for _, shown, score in predictions:
        label = shown["columns"].get("score") if by_score else shown["label"]
        queries[shown.pop("group")].append(score | {"label": label})
    scores = ranking_scores(list(queries.values()), args.rank_temperature)
    all_relevant = sum(all((row["label"] or 0) > 0 for row in rows) for rows in queries.values())
    if by_score or all_relevant > len(queries) / 2:  # These need documents that are irrelevant, and nDCG needs gains.
        scores = {name: scores[name] for name in scores if name not in ("mrr", "map", *["ndcg@10"] * by_score)}
    return scores, predictions


def ranking_scores(queries: Sequence[Sequence[common.Row]], temperature: float) -> common.Scores:
    """Loss and accuracy over all pairs within a query, and the other metrics as means over the judged queries."""
    by_pair = common.Sums()
    by_query = common.Sums()
    judged_queries = 0
    for group in queries:
        judged = [row for row in group if row["label"] is not None]
        if not judged:
            continue
        # As in trec_eval, a document that nobody judged is irrelevant. It makes no pair, though.
        labels = [row["label"] or 0 for row in group]
        scores = [row["score"] for row in group]
        by_query.add(**query_scores(labels, scores))
        by_pair.add(**_pair_sums(judged, temperature))
        judged_queries += 1

    result: common.Scores = {"count": sum(map(len, queries)), "queries": len(queries)}
    if by_pair.get("pairs"):
        result["loss"] = by_pair["loss"] / by_pair["pairs"]
        result["pair_accuracy"] = 100 * by_pair["right"] / by_pair["pairs"]
    for name, total in by_query.items():
        result[name] = total / judged_queries
    return result


def _pair_sums(judged: Sequence[common.Row], temperature: float) -> common.Sums:
    """Over one query's pairs: their number, their loss, and how many are in the right order. A tie is wrong."""
    labels = torch.tensor([row["label"] for row in judged], dtype=torch.float64)
    scores = torch.tensor([row["score"] for row in judged], dtype=torch.float64)
    sums = common.Sums()
    for label, better in zip(labels, scores, strict=True):  # one at a time, since all pairs at once may not fit
        worse = scores[labels < label]
        loss = pair_loss(better, worse, temperature).sum()
        right = (better > worse).sum()
        sums.add(pairs=len(worse), loss=loss.item(), right=right.item())
    return sums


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

    if not hits:
        return {"mrr": 0.0, "map": 0.0, "ndcg@10": 0.0}
    precisions = [found / place for found, place in enumerate(hits, 1)]
    relevant = sum(label > 0 for label in judged)
    return {
        "mrr": 100 / hits[0],
        "map": 100 * sum(precisions) / relevant,
        "ndcg@10": 100 * _gain(ranked) / _gain(judged),
    }


def _gain(labels: Sequence[float]) -> float:
    """The discounted gain of the first ten documents."""
    total = 0.0
    for place, label in enumerate(labels[:10], 1):
        total += max(label, 0) / math.log2(place + 1)
    return total


# --- The same in every script: the optimizer, and DDP or FSDP ---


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
