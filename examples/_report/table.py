"""The table's numbers: each method's mean over its seeds, the best of a column, and the differences from a baseline."""

import argparse
import importlib
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from .comparability import differing, meaning, obstacles
from .runs import Methods, Mistake, Row, Run, read_lines, warn
from .significance import paired_bootstrap

RowScores = dict[Any, float]  # by test row, or by query

GROUP_FIELDS = ["task_name", "category", "topic"]
_ROWS_FOR_AN_INTERVAL = 10  # Resampling fewer gives one that is far too narrow.
_NEVER_RANKED = ("count", "queries", "length", "hit_limit", "no_value", "no_class", "trained_on", "picked_on")


@dataclass
class Cell:
    runs: list[Run]  # those that have the metric
    mean: float
    deviation: float
    seeds: int  # pairs of a training seed and a sampling seed
    training_seeds: int
    rows: int  # of the test set, and 0 if unknown
    trained_on: bool  # The test file was also a training file.
    by_row: RowScores  # each row's mean over the seeds; empty for a metric of a whole set
    best: bool = False
    # Against the baseline:
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    not_comparable: str = ""  # why there is no difference


@dataclass
class Column:
    split: str
    metric: str
    by: str = ""  # the field that groups the rows, such as task_name
    group: str = ""  # With a field but no group, the column is the mean over the groups.
    one_quantity: bool = True  # All runs mean the same by the metric's name.
    cells: dict[str, Cell] = field(default_factory=dict)

    def title(self) -> str:
        group = self.group or (self.by and f"mean by {self.by}")
        return " ".join(filter(None, [self.split, group, self.metric]))

    def stored(self, run: Run) -> float | None:
        """The value according to results.json."""
        scores = run.results.get(self.split, {})
        start = f"{self.metric}/{self.by}/"
        if not self.by or self.group:
            return scores.get(start + self.group if self.by else self.metric)
        groups = [scores[name] for name in scores if name.startswith(start)]
        return fmean(groups) if groups else None


def _choose_columns(runs: Sequence[Run], args: argparse.Namespace) -> list[Column]:
    scored = dict.fromkeys(split for run in runs for split in run.results)
    tested = dict.fromkeys(split for run in runs for split in run.tests)
    columns = []
    for split in args.splits or tested or scored:
        if split == "dev" and split not in scored and "test/dev" in scored:
            split = "test/dev"  # It can mean nothing else.
        if split not in scored:
            raise Mistake(f"--splits {split}: the runs were evaluated on {', '.join(scored)}")
        names = dict.fromkeys(name for run in runs for name in run.results.get(split, ()))
        for metric in args.metric or [runs[0].main_metric(names, split)]:
            if metric not in names:
                warn(f"{split} has no {metric}, only {', '.join(name for name in names if '/' not in name)}")
                continue
            start = f"{metric}/{args.by}/"
            groups = [name.removeprefix(start) for name in names if name.startswith(start)]
            if groups:
                columns += [Column(split, metric, args.by, group) for group in [*groups, ""]]
            columns.append(Column(split, metric))
    if not columns:
        raise Mistake("there is no metric to show; see --metric and --splits")
    if args.by and not any(column.by for column in columns):
        raise Mistake(f"--by {args.by}: no metric is grouped that way; the evaluated rows need that field")
    return columns


def _query_scores(lines: Sequence[Row], metric: str) -> RowScores:
    """Each query's metric, by rank_ft.py's own function. That is imported late, because it needs torch."""
    package = __name__.rpartition("examples._report")[0]  # "plainkd." when installed
    if not package:
        sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    query_scores = importlib.import_module(f"{package}rank_ft").query_scores
    queries = defaultdict(list)
    for line in lines:
        queries[line.get("query_id"), line["query"], line.get("list_id")].append(line)
    found = {}
    for query, documents in queries.items():
        if any(document["label"] is not None for document in documents):
            labels = [document["label"] or 0 for document in documents]
            scores = [document["score"] for document in documents]
            candidates = frozenset((document["document"], document["label"]) for document in documents)
            found[query, candidates] = query_scores(labels, scores)[metric]
    return found


def _row_scores(lines: Sequence[Row], column: Column) -> RowScores:
    """The values whose mean is the column's, from one seed's predictions. A row is known by place and references."""
    sizes = Counter(line[column.by] for line in lines if column.by in line)
    scores = {}
    for place, line in enumerate(lines):
        row = (place, *line["references"])
        group = line.get(column.by)
        if not column.by or group == column.group:
            scores[row] = line[column.metric]
        elif group and not column.group:  # Groups count equally, whatever their sizes.
            scores[row] = line[column.metric] * sizes.total() / len(sizes) / sizes[group]
    return scores


def _draws(run: Run, column: Column, by_query: bool) -> list[RowScores]:
    """For each sampling seed, the metric of each row or query. A metric of a whole set, like BLEU, has none."""
    path = run.folder / "predictions" / f"{column.split.removeprefix('test/')}.jsonl"
    if column.split not in run.predictions:  # Several columns read one file.
        groups = run.predictions[column.split] = defaultdict(list)
        for line in read_lines(path):
            for group in [(), *((by, str(line[by])) for by in GROUP_FIELDS if by in line)]:
                groups[group].append(line)
    lines = run.predictions[column.split].get((column.by, column.group) if column.group else (), [])
    if not lines and column.metric not in ("loss", "divergence"):
        warn(f"{path} is missing, so the sampling seeds count as one")
    try:
        by_seed = defaultdict(list)
        for line in lines:
            if column.metric in line:
                by_seed[line["seed"]].append(line)
        draws = [_row_scores(found, column) for found in by_seed.values()]
        if lines and by_query and column.metric in ("mrr", "map", "ndcg@10"):
            draws = [_query_scores(lines, column.metric)]
        scores = [score for draw in draws for score in draw.values()]
        agrees = not draws or math.isclose(fmean(scores), column.stored(run) or 0, rel_tol=1e-5, abs_tol=1e-8)
    except (LookupError, TypeError, ValueError):
        agrees = False
    if not agrees:
        raise Mistake(f"{path} doesn't give the {column.metric} of results.json; it may have been truncated or edited")
    return draws if run.flags["eval_temperature"] else draws[:1]  # Greedy answers are the same for every seed.


def _cell(runs: list[Run], column: Column, by_query: bool) -> Cell:
    by_run = [_draws(run, column, by_query) for run in runs]
    values = [column.stored(run) or 0 for run in runs]
    by_row = {}
    if all(by_run):  # Otherwise a run with predictions would outweigh one without.
        draws = [draw for found in by_run for draw in found]
        values = [fmean(draw.values()) for draw in draws]
        by_row = {row: fmean(draw[row] for draw in draws if row in draw) for row in draws[0]}
    deviation = stdev(values) if len(values) > 1 else 0.0
    scores = runs[0].results[column.split]
    rows = len(by_row) if by_row or column.by else int(scores.get("queries") or scores.get("count", 0))
    return Cell(runs, fmean(values), deviation, len(values), len(runs), rows, bool(scores.get("trained_on")), by_row)


def _obstacles(cells: Sequence[Cell], column: Column) -> str:
    same_references = all(cell.by_row and cell.by_row.keys() == cells[0].by_row.keys() for cell in cells)
    runs = [run for cell in cells for run in cell.runs]
    return ", ".join(obstacles(runs, column.split, column.metric, same_references))


def _mark_best(rivals: Sequence[Cell], column: Column) -> None:
    if reasons := _obstacles(rivals, column):
        if not column.by:  # Once is enough for a metric and all its groups.
            warn(f"{column.title()}: none is marked as the best, since the runs differ in {reasons}")
        return
    choose = min if re.search("loss|divergence|exaccerr", column.metric) else max
    best = choose(cell.mean for cell in rivals)
    for cell in rivals:
        cell.best = cell.mean == best


def _compare(cell: Cell, baseline: Cell, column: Column) -> None:
    if reasons := _obstacles([cell, baseline], column):
        cell.not_comparable = f"differs in {reasons}"
        return
    cell.difference = cell.mean - baseline.mean
    if len(cell.by_row) > 1 and cell.by_row.keys() == baseline.by_row.keys():
        differences = [score - baseline.by_row[row] for row, score in cell.by_row.items()]
        low, high, cell.p = paired_bootstrap(differences)
        if len(differences) >= _ROWS_FOR_AN_INTERVAL:
            cell.low, cell.high = low, high


def make_table(methods: Methods, args: argparse.Namespace) -> list[Column]:
    columns = _choose_columns([run for runs in methods.values() for run in runs], args)
    for column in columns:
        cells = column.cells
        for name, runs in methods.items():
            if scored := [run for run in runs if column.stored(run) is not None]:
                cells[name] = _cell(scored, column, by_query=bool(args.baseline))
        meanings = [meaning(cell.runs[0], column.split, column.metric) for cell in cells.values()]
        column.one_quantity = not differing(meanings)
        rivals = [cell for name, cell in cells.items() if name not in args.reference]
        if rivals and column.metric not in _NEVER_RANKED:
            _mark_best(rivals, column)
        if args.baseline in cells:
            for name in cells.keys() - {args.baseline}:
                _compare(cells[name], cells[args.baseline], column)
        elif args.baseline:
            warn(f"{column.title()}: {args.baseline} has no such metric, so there is no difference from it")
    return columns
