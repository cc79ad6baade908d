"""Which columns the table has, and one run's scores in one of them: as a whole, and row by row."""

import argparse
import importlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any, NamedTuple

from .runs import TEST_NAMED_DEV, Row, Run
from .terminal import Mistake, warn

ItemScores = dict[Any, float]  # by test row, or by query

_QUERY_METRICS = ("mrr", "map", "ndcg@10")


class Column(NamedTuple):
    split: str
    metric: str
    field: str = ""  # that groups the rows, such as task_name
    group: str = ""  # With a field but no group, the column is the mean over the groups.
    note: str = ""  # for the heading

    def title(self) -> str:
        words = [self.split]
        if self.field:
            words.append(self.group or f"mean by {self.field}")
        words.append(self.metric)
        return " ".join(words)

    def stored(self, run: Run) -> float | None:
        """The score according to results.json."""
        scores = run.results.get(self.split, {})
        if not self.field:
            return scores.get(self.metric)
        start = f"{self.metric}/{self.field}/"
        if self.group:
            return scores.get(start + self.group)
        groups = [scores[name] for name in scores if name.startswith(start)]
        if not groups:
            return None
        return fmean(groups)


# --- Choosing the columns ---


def _union(collections: Iterable[Iterable[str]]) -> list[str]:
    """Every name once, in the order of its first appearance."""
    names: dict[str, None] = {}
    for collection in collections:
        names |= dict.fromkeys(collection)
    return list(names)


def _splits(runs: Sequence[Run], asked: Sequence[str] | None) -> list[str]:
    scored = _union(run.results for run in runs)
    tested = _union(run.tests for run in runs)
    splits = []
    for split in asked or tested or scored:
        if split == "dev" and split not in scored and TEST_NAMED_DEV in scored:
            split = TEST_NAMED_DEV  # It can mean nothing else.
        if split not in scored:
            raise Mistake(f"--splits {split}: the runs were scored on {', '.join(scored)}")
        splits.append(split)
    return splits


def _grouped(split: str, metric: str, field: str, names: Sequence[str]) -> list[Column]:
    """A column for each group of rows, and one for the mean over the groups."""
    start = f"{metric}/{field}/"
    columns = []
    for name in names:
        if name.startswith(start):
            columns.append(Column(split, metric, field, name.removeprefix(start)))
    if columns:
        columns.append(Column(split, metric, field))
    return columns


def choose_columns(runs: Sequence[Run], args: argparse.Namespace) -> list[Column]:
    columns = []
    for split in _splits(runs, args.splits):
        names = _union(run.results.get(split, ()) for run in runs)
        for metric in args.metric or [runs[0].main_metric(names)]:
            if metric in names:
                columns += _grouped(split, metric, args.by or "", names)
                columns.append(Column(split, metric))
            else:
                overall = [name for name in names if "/" not in name]
                warn(f"{split} has no {metric}, only {', '.join(overall)}")
    if not columns:
        raise Mistake("there is no score to show; see --metric and --splits")
    if args.by and not any(column.field for column in columns):
        raise Mistake(f"--by {args.by}: no score is grouped so, which needs that field in the rows")
    return columns


# --- The scores behind a column's mean, from the predictions ---


def _rank_ft() -> ModuleType:
    """The script beside examples/. It is imported late, because it needs torch."""
    package = __name__.rpartition("examples._report")[0]  # "plainkd." when installed
    if not package:
        sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    return importlib.import_module(f"{package}rank_ft")


def _query_scores(lines: Sequence[Row], metric: str) -> ItemScores:
    query_scores = _rank_ft().query_scores
    queries = defaultdict(list)
    for line in lines:
        query = (line.get("query_id"), line["query"], line.get("list_id"))
        queries[query].append(line)
    found = {}
    for query, documents in queries.items():
        if all(document["label"] is None for document in documents):
            continue
        labels = [document["label"] or 0 for document in documents]
        scores = [document["score"] for document in documents]
        found[query] = query_scores(labels, scores)[metric]
    return found


def _row_scores(lines: Sequence[Row], column: Column) -> ItemScores:
    """The scores whose mean is the column's, from one seed's predictions. A row is known by place and references."""
    sizes = Counter(line[column.field] for line in lines if column.field in line)
    grouped_rows = sizes.total()
    scores = {}
    for place, line in enumerate(lines):
        row = (place, *line["references"])
        group = line.get(column.field)
        score = line[column.metric]
        if not column.field or group == column.group:
            scores[row] = score
        elif group and not column.group:  # Groups count equally, whatever their sizes.
            mean_size = grouped_rows / len(sizes)
            scores[row] = score * mean_size / sizes[group]
    return scores


def _all_draws(lines: Sequence[Row], column: Column, by_query: bool) -> list[ItemScores]:
    if lines and by_query and column.metric in _QUERY_METRICS:
        return [_query_scores(lines, column.metric)]
    by_seed = defaultdict(list)
    for line in lines:
        if column.metric in line:
            by_seed[line["seed"]].append(line)
    return [_row_scores(found, column) for found in by_seed.values()]


def draws_of(run: Run, column: Column, by_query: bool) -> list[ItemScores]:
    """For each sampling seed, the score of each row or query. There are none for a score of a whole set, like BLEU."""
    path = run.predictions_path(column.split)
    lines = run.predictions(column.split)
    if not lines and column.metric not in ("loss", "divergence"):
        warn(f"{path} is missing, so the sampling seeds count as one")
    scores: list[float] = []
    try:
        draws = _all_draws(lines, column, by_query)
        for draw in draws:
            scores += draw.values()
        stored = column.stored(run) or 0
        agrees = not draws or math.isclose(fmean(scores), stored, rel_tol=1e-5, abs_tol=1e-8)
    except (LookupError, TypeError, ValueError):
        agrees = False
    if not agrees:
        raise Mistake(f"{path} doesn't give the {column.metric} of results.json; it may have been cut short or edited")
    if not run.flags.get("temperature"):  # Greedy answers are the same for every seed.
        return draws[:1]
    return draws
