"""Turn runs into a paper's table, on standard output, and into its curves.

    python examples/report.py runs/dolly/* --baseline sft --format latex --plot curves.png

A row is a method, named by its run's folder. Runs that differ only in --seed share the first one's row. A cell is the
mean ± the standard deviation over training and sampling seeds, and the best of a column is marked.
"""

import argparse
import csv
import importlib
import importlib.util
import json
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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
    config: Row
    results: dict[str, dict[str, float]]  # empty until the run is finished

    def setting(self) -> Row:
        """All that two seeds of one method have in common."""
        flags = {name: value for name, value in self.config["flags"].items() if name not in {*_FREE_FLAGS, "seed"}}
        return flags | self.config["data"] | {"script": self.config["script"]}

    def tests(self) -> dict[str, str]:
        """Each test set's name, with the hash of its rows."""
        return dict(re.findall(r"(.+?):([0-9a-f]{64}) ?", self.config["data"]["--test"], re.DOTALL))


Methods = dict[str, list[_Run]]


def _read_run(folder: Path) -> _Run:
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
        if (version := config["format_version"]) > _FORMAT_VERSION:
            raise _Mistake(f"{folder} has format version {version}, and this reads up to {_FORMAT_VERSION}; upgrade")
        finished = (folder / "results.json").exists()
        return _Run(folder, config, json.loads((folder / "results.json").read_text("utf-8")) if finished else {})
    except (OSError, ValueError, LookupError, TypeError):
        raise _Mistake(f"{folder} is not a whole run of plainkd. Give the folders that were --out") from None


@cache
def _read_lines(path: Path) -> list[Row]:
    """A file's whole lines: the last may still be on its way. A run that never wrote the file has none."""
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()]
    except FileNotFoundError:
        return []
    except ValueError as error:
        raise _Mistake(f"{path} is damaged: {error}") from None


def _methods(runs: Sequence[_Run]) -> Methods:
    groups: list[list[_Run]] = []
    for run in runs:
        for group in groups:
            new_seed = all(other.config["flags"]["seed"] != run.config["flags"]["seed"] for other in group)
            if new_seed and group[0].setting() == run.setting():
                group.append(run)
                break
        else:
            groups.append([run])
    paths, methods = [group[0].folder for group in groups], {}
    for path, group in zip(paths, groups, strict=True):
        alike = [other for other in paths if other.name == path.name]  # These are told apart by what they stand in.
        methods[str(path.relative_to(os.path.commonpath([other.parent for other in alike])))] = group
    return methods


def _warn_of_differences(methods: Methods) -> None:
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # what, its value, who has it
    for name, (run, *_) in methods.items():
        hashes = {f"the data of {flag}": run.config["data"][flag] for flag in ("--train", "--dev")}
        hashes |= {f"the data of the test set {split}": digest for split, digest in run.tests().items()}
        for what, digest in hashes.items():
            if digest:
                found[f"{what} (rows, template, tokenizer or budgets)"][digest[:8]].append(name)
        for flag in (flag for flag in _DECODING_FLAGS if flag in run.config["flags"]):
            found[f"decoding, by --{flag.replace('_', '-')}"][str(run.config["flags"][flag])].append(name)
    for what, values in found.items():
        if len(values) > 1:
            _warn(f"the runs differ in {what}: " + "; ".join(f"{x} in {', '.join(who)}" for x, who in values.items()))


# --- Scores ---


class _Column(NamedTuple):
    split: str
    metric: str  # perhaps of one group of rows, like accuracy/task_name/boolq

    def title(self) -> str:
        metric, _, group = [*self.metric.split("/", 2), "", ""][:3]
        return f"{self.split} {group} {metric}" if group else f"{self.split} {self.metric}"


def _main_metric(runs: Sequence[_Run], split: str) -> str:
    flags = runs[0].config["flags"]
    chosen = "accuracy" if flags.get("labels") else flags.get("best_metric")
    liked = ["rougeL", "ndcg@10", "accuracy", "loss"]
    liked = liked if chosen in (None, "loss", "divergence") else [chosen, *liked]
    have = Counter(name for run in runs for name in run.results.get(split, ()))
    return max(liked, key=lambda name: have[name])


def _columns(runs: Sequence[_Run], args: argparse.Namespace) -> list[_Column]:
    scored = list(dict.fromkeys(split for run in runs for split in run.results))
    tested = list(dict.fromkeys(split for run in runs for split in run.tests()))
    columns = []
    for split in args.splits or tested or scored:
        if split not in scored:
            raise _Mistake(f"--splits {split}: the runs were scored on {', '.join(scored)}")
        names = list(dict.fromkeys(name for run in runs for name in run.results.get(split, ())))
        for metric in args.metric or [_main_metric(runs, split)]:
            groups = [name for name in names if name.startswith(f"{metric}/{args.by}/")]
            columns += [_Column(split, name) for name in (*groups, metric) if name in names]
    known = dict.fromkeys(name for run in runs for scores in run.results.values() for name in scores if "/" not in name)
    if missing := [metric for metric in args.metric if metric not in (column.metric for column in columns)]:
        raise _Mistake(f"--metric {missing[0]}: the runs have {', '.join(known)}")
    if args.by and not any(f"/{args.by}/" in column.metric for column in columns):
        raise _Mistake(f"--by {args.by}: no score is grouped so, which needs that field in the rows")
    return columns


class _Scores(NamedTuple):
    by_seed: list[float]  # one for each training seed and sampling seed
    by_item: dict[Any, float]  # each row's or query's mean over those; empty for a score of a whole set, like BLEU


def _query_scores(lines: Sequence[Row], metric: str) -> dict[Any, float]:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    rank_ft = importlib.import_module("rank_ft")  # slow, so only for ranking runs
    queries = defaultdict(list)
    for line in lines:
        queries[line.get("query_id"), line["query"], line.get("list_id")].append(line)
    return {
        query: rank_ft.query_scores([x["label"] or 0 for x in found], [x["score"] for x in found])[metric]
        for query, found in queries.items()
        if any(x["label"] is not None for x in found)
    }


def _item_scores(run: _Run, column: _Column) -> list[dict[Any, float]]:
    """For each sampling seed, the score of each row. A row is known by its place and its references."""
    lines = _read_lines(run.folder / "predictions" / f"{column.split}.jsonl")
    if lines and column.metric in ("mrr", "map", "ndcg@10"):
        return [_query_scores(lines, column.metric)]
    metric, field, group = [*column.metric.split("/", 2), "", ""][:3]
    seeds: dict[int, dict[Any, float]] = defaultdict(dict)
    for line in lines:
        if metric in line and line.get(field, "") == group:
            scores = seeds[line.get("seed", 0)]
            scores[len(scores), *line.get("references", ())] = line[metric]
    return list(seeds.values())


def _scores(runs: Sequence[_Run], column: _Column) -> _Scores:
    by_seed, by_item = [], defaultdict(list)
    for run in (run for run in runs if column.metric in run.results.get(column.split, ())):
        draws = _item_scores(run, column)
        by_seed += [np.mean(list(draw.values())) for draw in draws] or [run.results[column.split][column.metric]]
        for item, score in (pair for draw in draws for pair in draw.items()):
            by_item[item].append(score)
    return _Scores(list(map(float, by_seed)), {item: float(np.mean(scores)) for item, scores in by_item.items()})


def paired_bootstrap(differences: Sequence[float]) -> tuple[float, float, float]:
    """Resample the rows' differences: the 95% percentile interval of their mean, and the two-sided p of its being 0."""
    rng, found = np.random.default_rng(0), np.array(differences)
    means = np.array([rng.choice(found, len(found)).mean() for _ in range(_RESAMPLES)])
    low, high = np.percentile(means, [2.5, 97.5])
    beyond_zero = min((means <= 0).sum(), (means >= 0).sum())
    return float(low), float(high), min(1.0, 2 * float(beyond_zero + 1) / (_RESAMPLES + 1))


def _cells(methods: Methods, column: _Column, baseline: str | None) -> dict[str, Row]:
    """The column's figures for each method that has any."""
    scores = {name: found for name, runs in methods.items() if (found := _scores(runs, column)).by_seed}
    means = {name: float(np.mean(found.by_seed)) for name, found in scores.items()}
    best = (min if re.match("loss|divergence|exaccerr", column.metric) else max)(means.values())
    cells, unpaired = {}, []
    for name, (by_seed, by_item) in scores.items():
        deviation = float(np.std(by_seed, ddof=1)) if len(by_seed) > 1 else 0.0
        cells[name] = {"mean": means[name], "deviation": deviation, "seeds": len(by_seed), "best": means[name] == best}
        if baseline in scores and name != baseline:
            cells[name]["difference"] = means[name] - means[baseline]
            theirs = scores[baseline].by_item
            if len(by_item) > 1 and by_item.keys() == theirs.keys():
                low, high, p = paired_bootstrap([score - theirs[item] for item, score in by_item.items()])
                cells[name] |= {"low": low, "high": high, "p": p}
            else:
                unpaired.append(name)
    if unpaired:
        _warn(f"{column.title()}: no bootstrap for {', '.join(unpaired)}; it needs scores by row, of the same rows")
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


def _print_text(table: Table, names: Iterable[str], baseline: str | None, digits: int, latex: bool) -> None:
    shown = slice(2 if baseline else 1)
    titles = ["Method", *(t for column in table for t in [column.title(), f"Against {baseline}"][shown])]
    lines = [[_escape(title, latex) for title in titles]]
    for name in names:
        texts = [text for cells in table.values() for text in _texts(cells.get(name, {}), digits, latex)[shown]]
        lines.append([_escape(name, latex), *texts])
    if latex:
        header, *rows = (" & ".join(line) + r" \\" for line in lines)
        opening = rf"\begin{{tabular}}{{l{'r' * (len(titles) - 1)}}}"
        print(opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", sep="\n")
    else:
        header, *rows = (f"| {' | '.join(line)} |" for line in lines)
        print(header, "|---|" + "---:|" * (len(titles) - 1), *rows, sep="\n")


def _print_csv(table: Table, names: Iterable[str], baseline: str | None) -> None:
    def text(name: str) -> str:
        return "'" + name if re.match(r"\s*[=+\-@]|[\t\r]", name) else name  # or a spreadsheet would run it

    parts = ["mean", "deviation", "seeds", "best", *(["difference", "low", "high", "p"] if baseline else [])]
    writer = csv.writer(sys.stdout)
    writer.writerow(["method", *(text(f"{column.title()} {part}") for column in table for part in parts)])
    for name in names:
        writer.writerow([text(name), *(cells.get(name, {}).get(part) for cells in table.values() for part in parts)])


# --- Curves ---


def _curves(methods: Methods, args: argparse.Namespace) -> dict[tuple[str, str], dict[str, dict[int, list[float]]]]:
    """For each panel's title and x axis, and for each method, the seeds' values at each x."""
    panels: dict[tuple[str, str], Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, run in ((name, run) for name, runs in methods.items() for run in runs):
        for line in _read_lines(run.folder / "metrics.jsonl"):
            wanted = {"train": args.curves, "dev": args.metric or [_main_metric([run], "dev")]}.get(line["split"], [])
            if line["split"] == "dev" and not line.keys() & wanted:  # as when --best-metric loss skips generating
                wanted = [next((key for key in ("rougeL", "ndcg@10", "accuracy") if key in line), "loss")]
            for metric in (metric for metric in wanted if line.get(metric) is not None):
                panels[f"{line['split']} {metric}", "step"][name][line["step"]].append(line[metric])
        for split, scores in run.results.items():
            for key in (key for key in scores if key.startswith("exaccerr/")):
                panels[f"{split} exposure bias, %", "answer length"][name][int(key.split("/")[1])].append(scores[key])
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
            xs, colour = sorted(points), f"C{list(methods).index(name)}"
            means = [np.mean(points[x]) for x in xs]
            (drawn[name],) = axes.plot(xs, means, color=colour, marker="." if len(xs) < 20 else "")
            axes.fill_between(xs, [min(points[x]) for x in xs], [max(points[x]) for x in xs], color=colour, alpha=0.2)
    legend = figure.legend(drawn.values(), [" "] * len(drawn), loc="outside right upper", frameon=False)
    for label, name in zip(legend.get_texts(), drawn, strict=True):
        label.set(text=name, parse_math=False)
    try:
        figure.savefig(args.plot)
    except (OSError, ValueError) as error:
        raise _Mistake(f"--plot {args.plot}: {error}") from None


# --- The command ---


def _find_baseline(methods: Methods, given: str) -> str:
    path = Path(os.path.abspath(given))
    found = [name for name, runs in methods.items() if any(r.folder == path or r.folder.name == given for r in runs)]
    if given not in methods and len(found) != 1:
        raise _Mistake(f"--baseline {given}: give one of the rows, {', '.join(methods)}")
    return given if given in methods else found[0]


def _report(args: argparse.Namespace) -> None:
    runs = [_read_run(folder) for folder in dict.fromkeys(Path(os.path.abspath(given)) for given in args.runs)]
    for run in (run for run in runs if not run.results):
        _warn(f"{run.folder} is unfinished or has no scores, so it is left out of the table")
    scored = [run for run in runs if run.results]
    if not scored and not args.plot:
        raise _Mistake("no run has scores yet. --plot draws the curves of unfinished ones")
    if args.plot:
        _plot(_methods(runs), args)
    if not scored:
        return
    methods = _methods(scored)
    baseline = args.baseline and _find_baseline(methods, args.baseline)
    _warn_of_differences(methods)
    table = {column: _cells(methods, column, baseline) for column in _columns(scored, args)}
    if not table:
        raise _Mistake("the runs have predictions but no scores: their test rows have no references")
    if args.format == "csv":
        _print_csv(table, methods, baseline)
    else:
        _print_text(table, methods, baseline, args.digits, latex=args.format == "latex")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder")
    add("--format", choices=["markdown", "latex", "csv"], default="markdown", help="of the table (default: markdown)")
    add("--metric", nargs="+", default=[], help="scores in results.json (default: the runs' main one)")
    add("--splits", nargs="+", metavar="NAME", help="the sets to show (default: the test sets, or with none, dev)")
    add("--by", choices=["task_name", "category", "topic"], help="add a column for each such group (default: none)")
    add("--baseline", metavar="ROW", help="a row or its folder, to test each other row against (default: none)")
    add("--digits", type=int, choices=range(10), metavar="N", default=2, help="after the point (default: 2)")
    add("--plot", metavar="FILE", help="draw loss, dev score and exposure bias into a .png, .svg or .pdf")
    add("--curves", nargs="+", metavar="NAME", default=["loss"], help="the training metrics to draw (default: loss)")
    try:
        _report(parser.parse_args(argv))
    except _Mistake as mistake:
        parser.exit(2, f"error: {mistake}\n")


if __name__ == "__main__":
    main()
