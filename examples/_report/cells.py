"""The table's cells: each method's mean over its seeds, the best of a column, and the differences from a baseline."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from .columns import Column, ItemScores, draws_of
from .comparing import OWN_QUANTITY, differing_conditions, differing_meanings
from .methods import Methods
from .runs import Run
from .significance import paired_bootstrap
from .terminal import warn

_ROWS_FOR_AN_INTERVAL = 10  # Resampling fewer gives one that is far too narrow.
_NEITHER_GOOD_NOR_BAD = ("count", "queries", "length")


@dataclass
class Cell:
    mean: float
    deviation: float
    seeds: int  # pairs of a training seed and a sampling seed
    training_seeds: int
    rows: int  # of the test set, and 0 if unknown
    by_query: bool  # `rows` counts queries
    items: ItemScores  # each row's or query's mean over the seeds
    best: bool = False
    # Against the baseline:
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


Table = dict[Column, dict[str, Cell]]


def _cell(runs: Sequence[Run], column: Column, paired: bool) -> Cell | None:
    scored = []
    by_seed = []
    by_item = defaultdict(list)
    for run in runs:
        stored = column.stored(run)
        if stored is None:
            continue
        scored.append(run)
        draws = draws_of(run, column, by_query=paired)
        if not draws:
            by_seed.append(stored)
        for draw in draws:
            by_seed.append(fmean(draw.values()))
            for item, score in draw.items():
                by_item[item].append(score)
    if not scored:
        return None
    items = {item: fmean(scores) for item, scores in by_item.items()}
    deviation = 0.0
    if len(by_seed) > 1:
        deviation = float(np.std(by_seed, ddof=1))
    counts = scored[0].results[column.split]
    rows = len(items)
    if not rows and not column.field:
        rows = int(counts.get("queries") or counts.get("count", 0))
    return Cell(fmean(by_seed), deviation, len(by_seed), len(scored), rows, "queries" in counts, items)


def _same_references(cells: Sequence[Cell]) -> bool:
    first = cells[0].items.keys()
    return bool(first) and all(cell.items.keys() == first for cell in cells)


def _mark_best(cells: dict[str, Cell], column: Column, rivals: Methods) -> None:
    if not rivals or column.metric in _NEITHER_GOOD_NOR_BAD:
        return
    competing = [cells[name] for name in rivals]
    differing = differing_conditions(rivals, column.split, column.metric, _same_references(competing))
    if differing:
        if not column.field:  # Once is enough for a score and all its groups.
            warn(f"{column.title()}: none is marked as the best, since the runs differ in {'; '.join(differing)}")
        return
    choose = max
    if re.search("loss|divergence|exaccerr", column.metric):
        choose = min
    best = choose(cell.mean for cell in competing)
    for cell in competing:
        cell.best = cell.mean == best


def _compare(cells: dict[str, Cell], column: Column, baseline: str) -> None:
    base = cells.get(baseline)
    if base is None:
        warn(f"{column.title()}: {baseline} has no such score, so there is no difference from it")
        return
    unpaired = []
    for name, cell in cells.items():
        if name == baseline:
            continue
        cell.difference = cell.mean - base.mean
        if len(cell.items) < 2 or not _same_references([cell, base]):
            unpaired.append(name)
            continue
        differences = [cell.items[item] - base.items[item] for item in cell.items]
        low, high, cell.p = paired_bootstrap(differences)
        if len(differences) >= _ROWS_FOR_AN_INTERVAL:
            cell.low, cell.high = low, high
    if unpaired:
        warn(f"{column.title()}: no bootstrap for {', '.join(unpaired)}; both sides need scores for the same rows")


def make_table(methods: Methods, columns: Sequence[Column], baseline: str | None, references: Container[str]) -> Table:
    table = {}
    for column in columns:
        cells = {}
        for name, runs in methods.items():
            cell = _cell(runs, column, paired=baseline is not None)
            if cell is not None:
                cells[name] = cell
        scored = {name: methods[name] for name in cells}
        differing = differing_meanings(scored, column.metric)
        if differing:
            warn(f"{column.title()} is not one quantity, and is not ranked: the runs differ in {', '.join(differing)}")
            table[column._replace(note=OWN_QUANTITY)] = cells
            continue
        rivals = {name: scored[name] for name in scored if name not in references}
        _mark_best(cells, column, rivals)
        if baseline is not None:
            _compare(cells, column, baseline)
        table[column] = cells
    return table
