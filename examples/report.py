"""Turn runs into a paper's table, on standard output, and into its curves.

    python examples/report.py runs/dolly/* --baseline sft --format latex --plot curves.png

A row is a method, named by its run's folder. Runs that differ only in --seed share a row. A cell is the
mean ± the standard deviation over training and sampling seeds, and the best of a column is marked.
"""

import argparse
import csv
import importlib
import importlib.util
import json
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Row = dict[str, Any]

_FORMAT_VERSION = 1
_RESAMPLES = 10_000
# Flags that don't make another method: they change no result, or name files whose rows are compared by their hash.
_FREE_FLAGS = {
    *("out", "train", "dev", "test", "micro_batch_size", "eval_batch_size", "save_every", "keep", "report_to"),
    *("parallel", "cpu_offload", "activation_checkpointing", "compile", "trust_remote_code"),
}
_DECODING_FLAGS = ("temperature", "top_k", "top_p", "repetition_penalty", "beams", "max_new_tokens", "eval_seeds")


class _Mistake(Exception):
    """Something for the user to put right."""


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


# --- Runs, and the methods that they belong to ---


@dataclass
class _Run:
    folder: Path
    script: str
    flags: Row
    hashes: dict[str, str]  # of the rows of --train and --dev
    tests: dict[str, str]  # and of each test set, by its name
    results: dict[str, dict[str, float]]  # empty until the run is finished

    def setting(self) -> list[Any]:
        """All that two seeds of one method have in common."""
        flags = {name: value for name, value in self.flags.items() if name not in {*_FREE_FLAGS, "seed"}}
        flags |= {name: Path(flags[name]) for name in ("model", "teacher", "student") if name in flags}
        return [self.script, flags, self.hashes, self.tests]

    def hash_of(self, split: str) -> str:
        limit = str(self.flags.get("eval_limit") or "all").removesuffix(".0")
        held_out = f"{limit} held out of {self.hashes['--train'][:8]}"
        return self.tests.get(split, self.hashes["--dev"])[:8] or held_out


Methods = dict[str, list[_Run]]


def _read_run(folder: Path) -> _Run:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if (version := config["format_version"]) > _FORMAT_VERSION:
            raise _Mistake(f"{folder} has format version {version}, and this reads up to {_FORMAT_VERSION}; upgrade")
        tests = dict(re.findall(r"(.+?):([0-9a-f]{64}) ?", config["data"].pop("--test"), re.DOTALL))
        results = json.loads((folder / "results.json").read_bytes()) if (folder / "results.json").exists() else {}
        for split, scores in results.items():
            for name in [name for name, value in scores.items() if value is None or not math.isfinite(value)]:
                _warn(f"{folder}: {split} {name} is {scores.pop(name)}, and is left out")
        return _Run(folder, config["script"], config["flags"], config["data"], tests, results)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise _Mistake(f"{folder} is not a whole run of plainkd. Give the folders that were --out") from None


@cache
def _read_lines(path: Path) -> list[Row]:
    """A run that never wrote the file has no lines, and one that is writing it may be in the middle of the last."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip() and (line is not lines[-1] or line.endswith(b"}"))]
    except ValueError as error:
        raise _Mistake(f"{path} is damaged: {error}") from None


def _methods(runs: Sequence[_Run]) -> Methods:
    groups: list[list[_Run]] = []
    for run in runs:
        for group in groups:
            if group[0].setting() == run.setting() and all(x.flags["seed"] != run.flags["seed"] for x in group):
                group.append(run)
                break
        else:
            groups.append([run])
    paths, methods = [min((run.folder for run in group), key=lambda path: len(path.name)) for group in groups], {}
    for path, group in zip(paths, groups, strict=True):
        # A name that another row has too, or that only gives a seed, needs the folders above it.
        above = [other.parent for other in paths if other.name == path.name]
        if re.fullmatch(r"(seed[-_=]?)?\d+", path.name):
            above.append(path.parent.parent)
        methods[str(path.relative_to(os.path.commonpath(above)))] = group
    return methods


def _warn_of_differences(methods: Methods) -> None:
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # what, its value, who has it
    for name, (run, *_) in methods.items():
        hashes = {"--train": run.hashes["--train"][:8]} | {split: run.hash_of(split) for split in run.results}
        for split, digest in hashes.items():
            if digest:  # A run of no steps has no training rows.
                found[f"the data of {split} (rows, template, tokenizer or budgets)"][digest].append(name)
        for flag in _DECODING_FLAGS:
            if flag in run.flags:
                found[f"decoding, by --{flag.replace('_', '-')}"][str(run.flags[flag])].append(name)
    for what, values in found.items():
        if len(values) > 1:
            _warn(f"the runs differ in {what}: " + "; ".join(f"{x} in {', '.join(who)}" for x, who in values.items()))


# --- Scores ---


class _Column(NamedTuple):
    split: str
    metric: str
    field: str = ""  # that groups the rows, such as task_name
    group: str = ""  # With a field but no group, the column is the mean over the groups.

    def title(self) -> str:
        part = self.group or (self.field and f"mean by {self.field}")
        return " ".join(filter(None, [self.split, part, self.metric]))

    def stored(self, run: _Run) -> float | None:
        """The score according to results.json."""
        scores, start = run.results.get(self.split, {}), f"{self.metric}/{self.field}/"
        if self.field and not self.group:
            groups = [value for name, value in scores.items() if name.startswith(start)]
            return float(np.mean(groups)) if groups else None
        return scores.get(start + self.group if self.field else self.metric)


def _main_metric(run: _Run, known: Container[str]) -> str:
    chosen = run.flags.get("best_metric") or ("accuracy" if run.flags.get("labels") else "rougeL")
    liked = [chosen, "rougeL", "ndcg@10", "accuracy"]
    return next((name for name in liked if name in known and name not in ("loss", "divergence")), "loss")


def _columns(runs: Sequence[_Run], args: argparse.Namespace) -> list[_Column]:
    scored = list(dict.fromkeys(split for run in runs for split in run.results))
    tested = list(dict.fromkeys(split for run in runs for split in run.tests))
    columns = []
    for split in args.splits or tested or scored:
        if split not in scored:
            raise _Mistake(f"--splits {split}: the runs were scored on {', '.join(scored)}")
        names = list(dict.fromkeys(name for run in runs for name in run.results.get(split, ())))
        for metric in args.metric or [_main_metric(runs[0], names)]:
            if metric not in names:
                _warn(f"{split} has no {metric}, only {', '.join(name for name in names if '/' not in name)}")
                continue
            groups = [name.split("/", 2)[2] for name in names if name.startswith(f"{metric}/{args.by}/")]
            columns += [_Column(split, metric, args.by, group) for group in [*groups, ""] if groups]
            columns.append(_Column(split, metric))
    if not columns:
        raise _Mistake("there is no score to show; see --metric and --splits")
    if args.by and not any(column.field for column in columns):
        raise _Mistake(f"--by {args.by}: no score is grouped so, which needs that field in the rows")
    return columns


def _query_scores(lines: Sequence[Row], metric: str) -> dict[Any, float]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    rank_ft = importlib.import_module("rank_ft")
    queries = defaultdict(list)
    for line in lines:
        queries[line.get("query_id"), line["query"], line.get("list_id")].append(line)
    return {
        query: rank_ft.query_scores([x["label"] or 0 for x in found], [x["score"] for x in found])[metric]
        for query, found in queries.items()
        if any(x["label"] is not None for x in found)
    }


def _row_scores(lines: Sequence[Row], column: _Column) -> dict[Any, float]:
    """The scores whose mean is the column's, from one seed's predictions. A row is known by place and references."""
    groups = Counter(line[column.field] for line in lines if column.field in line)
    scores = {}
    for place, line in enumerate(lines):
        row, group = (place, *line["references"]), line.get(column.field)
        if not column.field or group == column.group:
            scores[row] = line[column.metric]
        elif group and not column.group:  # Groups count equally, whatever their sizes.
            scores[row] = line[column.metric] * groups.total() / (len(groups) * groups[group])
    return scores


def _draws(run: _Run, column: _Column, by_query: bool) -> list[dict[Any, float]]:
    """For each sampling seed, the score of each row or query. There are none for a score of a whole set, like BLEU."""
    path = run.folder / "predictions" / f"{column.split}.jsonl"
    if not (lines := _read_lines(path)) and column.metric not in ("loss", "divergence"):
        _warn(f"{path} is missing, so the sampling seeds count as one")
    seeds = defaultdict(list)
    for line in lines:
        if column.metric in line:
            seeds[line["seed"]].append(line)
    draws = [_row_scores(found, column) for found in seeds.values()]
    if lines and by_query and column.metric in ("mrr", "map", "ndcg@10"):
        draws = [_query_scores(lines, column.metric)]
    if draws and not np.isclose(np.mean([x for draw in draws for x in draw.values()]), column.stored(run) or 0):
        raise _Mistake(f"{path} doesn't give the {column.metric} of results.json; it may have been cut short or edited")
    return draws if run.flags.get("temperature") else draws[:1]  # Greedy answers are the same for every seed.


def _scores(runs: Sequence[_Run], column: _Column, by_query: bool) -> tuple[list[float], dict[Any, float]]:
    """The score for each training seed and sampling seed, and each row's or query's mean over those."""
    by_seed, by_item = [], defaultdict(list)
    for run in runs:
        if (stored := column.stored(run)) is None:
            continue
        draws = _draws(run, column, by_query)
        by_seed += [float(np.mean(list(draw.values()))) for draw in draws] or [stored]
        for draw in draws:
            for item, score in draw.items():
                by_item[item].append(score)
    return by_seed, {item: sum(scores) / len(scores) for item, scores in by_item.items()}


def paired_bootstrap(differences: Sequence[float]) -> tuple[float, float, float]:
    """Resample the rows' differences: the 95% percentile interval of their mean, and the two-sided p of its being 0."""
    rng, found = np.random.default_rng(0), np.array(differences)
    means = np.array([rng.choice(found, len(found)).mean() for _ in range(_RESAMPLES)])
    low, high = np.percentile(means, [2.5, 97.5])
    beyond_zero = min((means <= 0).sum(), (means >= 0).sum())
    return float(low), float(high), min(1.0, 2 * float(beyond_zero + 1) / (_RESAMPLES + 1))


def _cells(methods: Methods, column: _Column, baseline: str | None, references: Container[str]) -> dict[str, Row]:
    """The column's figures for each method that has any."""
    cells, items = dict[str, Row](), {}
    for name, runs in methods.items():
        by_seed, items[name] = _scores(runs, column, by_query=bool(baseline))
        if by_seed:
            deviation = float(np.std(by_seed, ddof=1)) if len(by_seed) > 1 else 0.0
            cells[name] = {"mean": float(np.mean(by_seed)), "deviation": deviation, "seeds": len(by_seed)}
    choose = min if re.match("loss|divergence|exaccerr", column.metric) else max
    best, unpaired = choose((cell["mean"] for name, cell in cells.items() if name not in references), default=None), []
    for name, cell in cells.items():
        cell["best"] = cell["mean"] == best and name not in references
        if baseline is None or name == baseline:
            continue
        if baseline in cells:
            cell["difference"] = cell["mean"] - cells[baseline]["mean"]
        if len(items[name]) > 1 and items[name].keys() == items[baseline].keys():
            differences = [score - items[baseline][item] for item, score in items[name].items()]
            cell["low"], cell["high"], cell["p"] = paired_bootstrap(differences)
        else:
            unpaired.append(name)
    if unpaired:
        _warn(f"{column.title()}: no bootstrap for {', '.join(unpaired)}; both sides need scores for the same rows")
    return cells


Table = dict[_Column, dict[str, Row]]

# --- Formats. Each escapes names, so that they stay text. ---

_LATEX = {c: "\\" + c for c in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}


def _escape(text: str, latex: bool) -> str:
    text = re.sub(r"[\r\n]", " ", text)
    if latex:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in text))  # Two hyphens would be a dash.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)  # Inside a word, _ is only itself.


def _texts(cell: Row, digits: int, latex: bool) -> list[str]:
    """A cell's score, and its difference from the baseline."""
    if not cell:
        return ["", ""]
    plus_minus, bold, maths = (r"$\pm$", r"\textbf{%s}", "$%s$") if latex else ("±", "**%s**", "%s")
    score = f"{cell['mean']:.{digits}f} {plus_minus} {cell['deviation']:.{digits}f}"
    difference = maths % f"{cell['difference']:+.{digits}f}" if "difference" in cell else ""
    if "p" in cell:
        interval = f"[{cell['low']:+.{digits}f}, {cell['high']:+.{digits}f}]"
        p = "p < 0.001" if cell["p"] < 0.001 else f"p = {cell['p']:.3f}"
        difference += f" {maths % interval}, {maths % p}"
    return [bold % score if cell["best"] else score, difference]


def _print_text(table: Table, names: Sequence[str], baseline: str | None, digits: int, latex: bool) -> None:
    lines = [[_escape(name, latex)] for name in ("Method", *names)]
    for column, cells in table.items():
        texts = [[_escape(title, latex) for title in (column.title(), f"Against {baseline}")]]
        texts += [_texts(cells.get(name, {}), digits, latex) for name in names]
        for line, (score, difference) in zip(lines, texts, strict=True):
            line += [score, difference] if baseline else [score]
    numbers = len(lines[0]) - 1
    if latex:
        header, *rows = (" & ".join(line) + r" \\" for line in lines)
        opening = rf"\begin{{tabular}}{{l{'r' * numbers}}}"
        print(opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", sep="\n")
    else:
        header, *rows = (f"| {' | '.join(line)} |" for line in lines)
        print(header, "|---|" + "---:|" * numbers, *rows, sep="\n")


def _print_csv(table: Table, names: Sequence[str], baseline: str | None) -> None:
    def text(name: str) -> str:
        return "'" + name if re.match(r"\s*[=+\-@]|[\t\r]", name) else name  # or a spreadsheet would run it

    parts = ["mean", "deviation", "seeds", "best", *(["difference", "low", "high", "p"] if baseline else [])]
    writer = csv.writer(sys.stdout)
    writer.writerow(["method", *(text(f"{column.title()} {part}") for column in table for part in parts)])
    for name in names:
        writer.writerow([text(name), *(cells.get(name, {}).get(part) for cells in table.values() for part in parts)])


# --- Curves ---


def _points(run: _Run, args: argparse.Namespace) -> Iterator[tuple[str, str, int, float]]:
    """Each point of a run's curves: its panel's title and x axis, its x and its value."""
    for line in _read_lines(run.folder / "metrics.jsonl"):
        on_dev = [metric for metric in args.metric if metric in line] or [_main_metric(run, line)]
        for metric in {"train": args.curves, "dev": on_dev}.get(line["split"], []):
            if isinstance(line.get(metric), int | float):
                yield f"{line['split']} {metric}", "step", line["step"], line[metric]
    for split, scores in run.results.items():
        for name, value in scores.items():
            if name.startswith("exaccerr/"):
                yield f"{split} exposure bias, %", "answer length", int(name.removeprefix("exaccerr/")), value


def _curves(methods: Methods, args: argparse.Namespace) -> dict[tuple[str, str], dict[str, dict[int, list[float]]]]:
    """For each panel's title and x axis, and for each method, the seeds' values at each x."""
    panels: dict[tuple[str, str], Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, runs in methods.items():
        for run in runs:
            for title, x_axis, x, value in _points(run, args):
                panels[title, x_axis][name][x].append(value)
    if missing := [metric for metric in args.curves if metric != "loss" and (f"train {metric}", "step") not in panels]:
        raise _Mistake(f"--curves {missing[0]}: no run's metrics.jsonl has it for a training step")
    return dict(sorted(panels.items(), key=lambda panel: (panel[0][1] != "step", not panel[0][0].startswith("train"))))


def _plot(methods: Methods, args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise _Mistake("--plot needs a package: pip install matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    if not (panels := _curves(methods, args)):
        raise _Mistake("--plot: these runs have no training steps, dev scores or exposure bias to draw")
    width = min(3, len(panels))
    height = -(-len(panels) // width)
    figure, drawn = Figure(figsize=(4 * width + 1.5, 3 * height), layout="constrained"), {}
    for place, ((title, x_axis), curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, width, place, xlabel=x_axis)
        axes.set_title(title, parse_math=False)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for name, points in curves.items():
            xs, number = sorted(points), list(methods).index(name)
            colour, dashes = f"C{number}", ["-", "--", ":"][number // 10 % 3]  # There are ten colours.
            means = [np.mean(points[x]) for x in xs]
            (drawn[name],) = axes.plot(xs, means, color=colour, linestyle=dashes, marker="." if len(xs) < 20 else "")
            axes.fill_between(xs, [min(points[x]) for x in xs], [max(points[x]) for x in xs], color=colour, alpha=0.2)
    legend = figure.legend(drawn.values(), [" "] * len(drawn), loc="outside right upper", frameon=False)
    for label, name in zip(legend.get_texts(), drawn, strict=True):
        label.set(text=name, parse_math=False)
    try:
        figure.savefig(args.plot)
    except (OSError, ValueError) as error:
        raise _Mistake(f"--plot {args.plot}: {error}") from None


# --- The command ---


def _find_row(methods: Methods, given: str, option: str) -> str:
    path = Path(os.path.abspath(given))
    found = [name for name, runs in methods.items() if any(r.folder == path or r.folder.name == given for r in runs)]
    if given not in methods and len(found) != 1:
        raise _Mistake(f"{option} {given}: give one of the rows, {', '.join(methods)}")
    return given if given in methods else found[0]


def _report(args: argparse.Namespace) -> None:
    folders = dict.fromkeys(Path(os.path.abspath(given)) for given in args.runs)
    runs = [_read_run(folder) for folder in folders if not folder.is_file()]  # runs/* may hold notes and pictures
    for run in runs:
        if not run.results:
            _warn(f"{run.folder} is unfinished or has no scores, so it is left out of the table")
    scored = [run for run in runs if run.results]
    if not scored and not args.plot:
        raise _Mistake("none of these is a folder with scores. --plot draws the curves of unfinished runs")
    if args.plot:
        _plot(_methods(runs), args)
    if not scored:
        return
    methods = _methods(scored)
    baseline = _find_row(methods, args.baseline, "--baseline") if args.baseline else None
    references = [_find_row(methods, given, "--reference") for given in args.reference]
    _warn_of_differences(methods)
    table = {column: _cells(methods, column, baseline, references) for column in _columns(scored, args)}
    if args.format == "csv":
        _print_csv(table, list(methods), baseline)
    else:
        _print_text(table, list(methods), baseline, args.digits, latex=args.format == "latex")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder")
    add("--format", choices=["markdown", "latex", "csv"], default="markdown", help="of the table (default: markdown)")
    add("--metric", nargs="+", default=[], help="scores in results.json (default: the runs' main one)")
    add("--splits", nargs="+", metavar="NAME", help="the sets to show (default: the test sets, or with none, dev)")
    add("--by", choices=["task_name", "category", "topic"], help="add a column for each such group (default: none)")
    add("--baseline", metavar="ROW", help="a row or its folder, to test each other row against (default: none)")
    add("--reference", nargs="+", metavar="ROW", default=[], help="rows that can't win, like a teacher (default: none)")
    add("--digits", type=int, choices=range(10), metavar="N", default=2, help="after the point (default: 2)")
    add("--plot", metavar="FILE", help="draw loss, dev score and exposure bias: .png, .svg or .pdf (default: none)")
    add("--curves", nargs="+", metavar="NAME", default=["loss"], help="the training metrics to draw (default: loss)")
    try:
        _report(parser.parse_args(argv))
    except _Mistake as mistake:
        parser.exit(2, f"error: {mistake}\n")


if __name__ == "__main__":
    main()
