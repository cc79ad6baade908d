"""examples/report.py, on written run folders with chosen scores, and once on real runs."""

import cProfile
import csv
import dataclasses
import importlib
import io
import json
import math
import os
import pstats
import random
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, random_rows, results, run, write_rows
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from scipy import stats

import common
import kd
import sft
from examples import report
from examples._report.runs import FORMAT_VERSION, IGNORED_FLAGS
from examples._report.significance import paired_bootstrap

KD = ("kd.py", "1" * 64)
EDITED = ("kd.py", "2" * 64)
FORK = ("my_fork.py", "3" * 64)


@pytest.fixture
def made(tmp_path):
    """made(name, [scores of the rows for one sampling seed, ...]) is a finished run's folder."""

    def make(name, draws, seed=0, test="a" * 64, references="r", code=(), named="my set", lines_of=(), **flags):
        folder = tmp_path / name
        (folder / "predictions").mkdir(parents=True)
        flags = {"out": name, "seed": seed, "lr": 0.1, "temperature": 1.0, "best_metric": "rougeL"} | flags
        data = {"--train": "t", "--dev": "", "--test": f"{named}:{test}"}
        config = {"format_version": 1, "script": "kd", "flags": flags, "data": data}
        if code:
            config |= {"format_version": 2, "code": [{"file": file, "sha256": digest} for file, digest in code]}
            config |= {"date": name, "sources": [name], "weights": {"student": name}}
        (folder / "config.json").write_text(json.dumps(config))
        write_rows(folder / "metrics.jsonl", lines_of)
        lines = [
            {"references": [references], "seed": number, "rougeL": draw[row], "topic": "xy"[row > 0]}
            for row in range(len(draws[0]))
            for number, draw in enumerate(draws)
        ]
        write_rows(folder / f"predictions/{named}.jsonl", lines)
        mean = statistics.mean(line["rougeL"] for line in lines)
        scores = {
            "count": len(draws[0]),
            "loss": mean / 10,
            "divergence": mean / 100,
            "rougeL": mean,
        }
        for topic in {line["topic"] for line in lines}:
            scores[f"rougeL/topic/{topic}"] = statistics.mean(x["rougeL"] for x in lines if x["topic"] == topic)
        (folder / "results.json").write_text(json.dumps({"dev": {"rougeL": 99}, named: scores}))
        return str(folder)

    return make


def change(folder, file="config.json", **changes):
    """Set keys of one of the run's files. An object is merged into the one that is there."""
    path = Path(folder, file)
    stored = json.loads(path.read_text())
    for key, value in changes.items():
        stored[key] = stored.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(stored))


@pytest.fixture
def current(made):
    """current(name, score) is a run of format 3 with default flags, on twelve rows."""

    def make(name, score, scores=(), config=(), **flags):
        defaults = {"max_prompt_length": None, "max_new_tokens": None, "best_metric": None, "save_minutes": 30}
        defaults |= {"eval_temperature": 0.0, "top_k": 0, "top_p": 1.0, "code": [KD]}
        folder = made(name, [[score] * 12], **defaults | flags)
        change(folder, **{"format_version": 3, "data": {"--dev": "d" * 64}} | dict(config))
        change(folder, "results.json", **{"my set": {"hit_limit": 0.0, "no_value": 0.0} | dict(scores)})
        return folder

    return make


@pytest.fixture
def shown(capsys):
    def show(*words):
        capsys.readouterr()
        report.main(list(map(str, words)))
        return capsys.readouterr()

    return show


def table(printed):
    return {row["method"]: row for row in csv.DictReader(io.StringIO(printed.out, newline=""))}


def test_seeds_share_a_row_and_the_best_is_marked(made, shown):
    runs = [made("kd", [[10, 20], [20, 30]]), made("sft", [[1, 3]], lr=0.2)]
    runs.append(made("kd-seed1", [[30, 40], [40, 50]], seed=1, micro_batch_size=2))
    printed = shown(*runs, runs[0], "--metric", "rougeL", "loss")
    assert printed.err == "the runs differ in --lr: 0.1 in kd; 0.2 in sft\n" and printed.out.splitlines() == [
        "| Method | my set rougeL (2 rows) | my set loss (2 rows) | Seeds (training × sampling) |",
        "|---|---:|---:|---:|",
        f"| kd | **30.00 ± {statistics.stdev([15, 25, 35, 45]):.2f}** | 3.00 ± {2**0.5:.2f} | 2 × 2 |",
        "| sft | 2.00 | **0.20** | 1 × 1 |",
    ]


def test_other_runs_keep_rows_of_their_own(made, shown):
    runs = [made("a/kd", [[1, 2]]), made("b/kd", [[1, 2]]), made("other-data", [[1, 2]], seed=1, test="b" * 64)]
    assert list(table(shown(*runs, "--format", "csv"))) == ["a/kd", "b/kd", "other-data"]


def test_groups_of_rows(made, shown):
    row = table(shown(made("kd", [[2, 10, 20, 30]]), "--by", "topic", "--format", "csv"))["kd"]
    means = [float(row[f"my set {name}rougeL mean"]) for name in ("x ", "y ", "mean by topic ", "")]
    assert means == pytest.approx([2, 20, 11, 15.5])


def test_a_row_has_its_shortest_name_and_never_a_bare_seed(made, shown, tmp_path):
    runs = [made("sft-seed1", [[1, 2]], 1, lr=1), made("sft", [[1, 2]], lr=1), made("kd/seed0", [[1, 2]])]
    (tmp_path / "notes.md").write_text("a file among the runs")
    assert list(table(shown(*runs, tmp_path / "notes.md", "--format", "csv"))) == ["sft", "kd/seed0"]


def test_a_reference_is_never_the_best(made, shown):
    rows = table(shown(made("teacher", [[9, 9]]), made("kd", [[1, 2]]), "--reference", "teacher", "--format", "csv"))
    assert [row["my set rougeL best"] for row in rows.values()] == ["False", "True"]


def test_greedy_sampling_seeds_count_once(made, shown):
    runs = [made(f"kd{seed}", [[score] * 2] * 3, seed, temperature=0) for seed, score in enumerate([10, 12])]
    assert "11.00 ± 1.41" in shown(*runs).out


def test_files_saved_anew_give_the_same_table_and_a_cut_one_is_refused(made, shown, tmp_path, capsys):
    expected = shown(made("a/kd", [[1, 5, 9], [2, 3, 4]])).out
    for path in Path(made("b/kd", [[1, 5, 9], [2, 3, 4]])).rglob("*.json*"):
        path.write_text(path.read_text().strip(), "utf-8-sig", newline="\r\n")
    assert shown(tmp_path / "b/kd").out == expected
    path = Path(made("c/kd", [[1, 5, 9], [2, 3, 7]]), "predictions/my set.jsonl")
    path.write_text(path.read_text()[:-20])
    with pytest.raises(SystemExit, match="2"):
        shown(tmp_path / "c/kd")
    assert "truncated" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["NaN", "null"])
def test_a_score_that_is_not_finite_is_left_out(made, shown, stored):
    runs = made("lost", [[1, 1]], lr=1), made("kd", [[1, 3]]), made("kd-seed1", [[1, 1]], seed=1)
    for folder in runs[::2]:
        Path(folder, "results.json").write_text('{"my set": {"loss": NaN, "rougeL": 1}}'.replace("NaN", stored))
    printed = shown(*runs, "--metric", "loss")
    assert "lost: my set loss is not finite" in printed.err
    assert "| lost |  | 1 |\n| kd | **0.20** (1 of 2 seeds) | 2 |" in printed.out


@pytest.mark.parametrize("gain", [0.0, 0.25, 2.0])
def test_the_bootstrap_is_paired_and_agrees_with_scipy(made, shown, gain):
    rng = np.random.default_rng(1)
    hardness = rng.uniform(0, 90, 200)  # which would drown the gain in a test that isn't paired
    ours, theirs = (hardness + shift + rng.normal(size=(2, 200)) for shift in (gain, 0))
    runs = made("new", ours.tolist(), lr=1), made("old", theirs.tolist())
    row = table(shown(*runs, "--baseline", runs[1], "--format", "csv"))["new"]
    difference, low, high, p = (float(row[f"my set rougeL {part}"]) for part in ("difference", "low", "high", "p"))
    differences = ours.mean(0) - theirs.mean(0)
    expected = stats.bootstrap([differences], np.mean, method="percentile", rng=0).confidence_interval
    assert difference == pytest.approx(differences.mean()) and (low, high) == pytest.approx(expected, abs=0.01)
    assert p == pytest.approx(stats.ttest_1samp(differences, 0).pvalue, abs=0.02)


def test_equal_runs_do_not_differ(made, shown):
    runs = made("a", [[1, 5] * 5]), made("b", [[1, 5] * 5])
    assert "+0.00 [+0.00, +0.00], p = 1.000" in shown(*runs, "--baseline", "a").out


NAMES = [
    "a|b",
    "*x*",
    "_x_ a_b",
    "<b>&amp;",
    "[x](y)",
    "![+1][y](z)",
    "`x`",
    "a\\|",
    "~~x~~",
    "$x$",
    "=1+1",
    "-2",
    "@x",
    'a,"b"',
    "名前",
]


def test_names_stay_text_in_markdown_and_csv(made, shown):
    rng = random.Random(0)
    names = [*NAMES, *{"x" + "".join(rng.choices("_*\\|`a []", k=6)) + "x" for _ in range(40)}]
    runs = [made(name, [[1, 2]]) for name in names]
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(shown(*runs).out)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[3::3]] == [[("text", x)] for x in names]
    assert list(table(shown(*runs, "--format", "csv"))) == ["'" * (name[0] in "=-@") + name for name in names]


@pytest.mark.parametrize("text", ["a;=1+1;", "a; @x", 'a;"=1+1";', "a\t=1+1\t", "a;-1;+1"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_reader_of_the_csv_finds_a_formula(made, shown, text, delimiter):
    folder = made(text, [[1, 2]])
    for path in Path(folder).rglob("*.json*"):  # The text is also a group's name.
        path.write_text(re.sub(r'(?<=["/])x(?=")', lambda _: json.dumps(text)[1:-1], path.read_text()))
    printed = shown(folder, "--by", "topic", "--format", "csv").out
    assert '"my set a' in printed
    cells = [cell for line in csv.reader(io.StringIO(printed), delimiter=delimiter) for cell in line]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []


def test_latex(made, shown):
    runs = made("50%_a&b", [[3] * 40] * 2), made("[\\x^{2}]--", [[1] * 40] * 2)
    assert shown(*runs, "--format", "latex", "--digits", "1", "--baseline", "50%_a&b").out.splitlines() == [
        r"{\small\setlength{\tabcolsep}{4pt}\noindent",
        r"\begin{tabular}{lrrr} \hline",
        r"Method & my set & Against & Seeds \\",
        r" & rougeL & 50\%\_a\&b & (training $\times$ \\",
        r" & (40 rows) &  & sampling) \\",
        r"\hline",
        r"50\%\_a\&b & \textbf{3.0 $\pm$ 0.0} &  & 1 $\times$ 2 \\",
        r"{[}\textbackslash{}x\textasciicircum{}\{2\}]-{}- & 1.0 $\pm$ 0.0 & "
        r"$-$2.0 {[}$-$2.0, $-$2.0], & 1 $\times$ 2 \\",
        r" &  & p \textless{} 0.001 &  \\",
        r"\hline",
        r"\end{tabular}\par\medskip}",
    ]


@pytest.fixture
def latex_tables(made, shown):
    """A usual table, one with many columns, and one with long names and a row that can't be compared."""
    scores = np.random.default_rng(0).uniform(0, 90, (3, 2, 40)) + [[[0]], [[30]], [[-20]]]
    runs = [made(name, scores[n].tolist(), lr=n) for n, name in enumerate(["sft", "promptkd", "forward_kl"])]
    odd = made("dolly-GPT2-MEDIUM_" * 3, [[1] * 1200], temperature=0, test="b" * 64, max_new_tokens=4)
    extras = [[], ["--by", "topic", "--metric", "rougeL", "loss"], [odd, *(made(x, [[1]]) for x in NAMES[:-1])]]
    return [shown(*runs, *words, "--baseline", "sft", "--format", "latex").out for words in extras]


def test_a_wide_latex_table_continues_below_with_the_names(latex_tables):
    usual, wide, _ = latex_tables
    assert usual.count(r"\begin{tabular}") == 1
    assert wide.count(r"\begin{tabular}") == wide.count("promptkd") > 1
    assert wide.count("Against") == 5


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_tables_fit_an_article(latex_tables, tmp_path):
    document = [r"\documentclass{article}\begin{document}", *latex_tables, r"\end{document}"]
    (tmp_path / "paper.tex").write_text("\n".join(document))
    words = ["pdflatex", "-draftmode", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and r"Overfull \hbox" not in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([ROOT / "docs"], "docs is not a whole run"),
        (["--baseline", "none"], "--baseline none: give one of the rows, kd"),
        (["--metric", "bleu"], "my set has no bleu, only count, loss, divergence, rougeL"),
        (["--splits", "other"], "--splits other: the runs were evaluated on dev, my set"),
        (["--by", "category"], "--by category"),
        (["--plot", "curves.png"], "no training steps"),
        (["--plot", "curves.png", "--curves", "los"], "--curves los: no run's metrics.jsonl has it"),
        (["--rename", "none", "x"], "--rename none: give one of the rows, kd"),
        (["--width", "0"], "expected column, page, or inches"),
        (["--smooth", "-3"], "expected a whole number"),
    ],
)
def test_mistakes(made, shown, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        shown(made("kd", [[1, 2]]), *words)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.slow
def test_real_runs_of_sft_and_kd_give_their_own_scores_and_compare(tiny, rows, tmp_path, shown):
    flags = {"train": rows, "test": write_rows(tmp_path / "held.jsonl", random_rows(10, 1)), "steps": 2}
    first = run(sft, tmp_path / "sft", model=tiny(), **flags)
    second = run(kd, tmp_path / "_$kd_$", teacher=tiny(seed=1), student=tiny(), **flags)
    printed = shown(first, second, "--baseline", "sft", "--format", "csv", "--plot", tmp_path / "curves.svg")
    row = table(printed)["_$kd_$"]
    theirs, ours = (results(folder)["held"]["rougeL"] for folder in (first, second))
    assert float(row["held rougeL mean"]) == pytest.approx(ours)
    assert float(row["held rougeL difference"]) == pytest.approx(ours - theirs) and row["held rougeL low"]
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))  # matplotlib notes each text
    texts = {x.text.strip() for x in ElementTree.parse(tmp_path / "curves.svg", parser).iter(ElementTree.Comment)}
    assert texts >= {"train loss", "dev rougeL", "teacher", "_$kd_$"}


def test_ranking_runs_are_compared_by_query_if_the_candidates_are_the_same(made, shown):
    def ranking(name, ranks, documents="abc", **flags):
        """The one relevant document of each query has this rank."""
        folder = made(name, [[0]], best_metric="ndcg@10", **flags)
        lines = []
        for query, rank in enumerate(ranks):
            for document, label, score in zip(documents, [1, 0, 0], [0.5 - rank, -1, -2], strict=True):
                lines.append({"query": str(query), "document": document, "label": label, "score": score})
        write_rows(Path(folder, "predictions/my set.jsonl"), lines)
        ndcg = statistics.mean(100 / math.log2(1 + rank) for rank in ranks)
        change(folder, "results.json", **{"my set": {"queries": len(ranks), "ndcg@10": ndcg}})
        return folder

    runs = ranking("a", [3] * 12), ranking("b", [1, 3] * 6), ranking("c", [1] * 12, "axy", test="b" * 64)
    header, _, _, second, third = shown(*runs, "--baseline", "a").out.splitlines()
    assert "ndcg@10 (12 queries)" in header and "| differs in rows, template or tokenizer |" in third
    assert re.fullmatch(r"\| b \| 75.00 \| \+25.00 \[.*\], p = 0.031 \| 1 \|", second)  # 2 of the 64 choices of signs


def test_a_stored_unfinished_run_of_format_1_is_drawn_but_not_scored(made, shown, stored, tmp_path):
    printed = shown(stored / "promptkd", made("kd", [[1, 2]]), "--format", "csv", "--plot", tmp_path / "curves.png")
    assert list(table(printed)) == ["kd"] and "promptkd is unfinished" in printed.err
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", ["promptkd", "kd", "sft", "seq2seq_ft", "rank_ft"])
def test_it_knows_the_flags_that_may_change_on_resume(script):
    flags = dataclasses.fields(importlib.import_module(script).Args)
    free = {flag.name for flag in flags if flag.metadata.get("free")}
    assert free and not free - IGNORED_FLAGS, "add these to examples/_report/runs.py"
    binding = {flag.name for flag in flags if flag.metadata and not flag.metadata.get("free")}
    assert binding & IGNORED_FLAGS <= {"seed", "row_format", "template_date"}
    assert FORMAT_VERSION >= common.FORMAT_VERSION


def test_flags_that_say_nothing_of_the_method_do_not_split_a_row(current, shown):
    runs = current("kd-seed0", 1), current("kd-seed1", 3, seed=1, save_minutes=5, micro_batch_tokens=64)
    printed = shown(*runs)
    assert printed.err == "" and "my set rougeL" in printed.out and "| kd | **2.00 ± 1.41** | 2 |" in printed.out


def best(printed, column):
    return [name for name, row in table(printed).items() if row[f"{column} best"] == "True"]


# ---- What is averaged, and what is ranked ----


@pytest.mark.parametrize("other", [[FORK], [EDITED], [KD, EDITED], [EDITED, KD], []])
def test_runs_of_different_code_are_never_averaged(made, shown, other):
    runs = [made(f"kd-seed{seed}", [[10]], seed, code=[KD]) for seed in (0, 1)]
    printed = shown(*runs, made("mine", [[40]], seed=2, code=other), "--format", "csv")
    assert {name: row["my set rougeL mean"] for name, row in table(printed).items()} == {"kd": "10.0", "mine": "40.0"}
    assert "the runs differ in the code of kd: kd.py 11111111 in kd; " in printed.err
    assert ("the code of mine changed while it ran" in printed.err) == (len(other) > 1)
    # A fork is there to be compared with its baseline. A run that records no code is of format 1.
    assert best(printed, "my set rougeL") == (["mine"] if other else [])


def test_a_forks_seeds_share_a_row_apart_from_its_baselines(made, shown):
    runs = [made(f"kd-seed{seed}", [[seed]], seed, code=[KD if seed < 2 else FORK]) for seed in range(4)]
    means = {name: row["my set rougeL mean"] for name, row in table(shown(*runs, "--format", "csv")).items()}
    assert means == {"kd (seeds 0, 1)": "0.5", "kd (seeds 2, 3)": "2.5"}


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"loss": "forward_kl"}, {"loss": "jsd"}, "--loss"),
        ({"beta": 0.5}, {"beta": 0.9}, "--beta"),
        ({"kd_temperature": None}, {"kd_temperature": 2}, "--kd-temperature"),
        ({"teacher": "big"}, {"teacher": "bigger"}, "--teacher"),
        ({"code": [KD]}, {"code": [EDITED]}, "code"),
        ({"code": [FORK], "gate": 1}, {"code": [FORK], "gate": 2}, "--gate"),
    ],
)
def test_different_divergences_are_neither_ranked_nor_subtracted(made, shown, first, second, cause):
    runs = made("a", [[10]], **first), made("b", [[30]], **second)
    printed = shown(*runs, "--metric", "divergence", "loss", "--baseline", "a")
    assert f"divergence: none is marked as the best, since the runs differ in {cause}\n" in printed.err
    header, _, *lines = printed.out.splitlines()
    assert header.startswith("| Method | my set divergence (each method's own, 1 row) | Against a | my set loss")
    assert lines == ["| a | 0.10 |  | **1.00** |  | 1 |", f"| b | 0.30 | differs in {cause} | 3.00 | +2.00 | 1 |"]


def test_one_divergence_is_ranked(made, shown):
    runs = made("a", [[10]], code=[KD], loss="jsd"), made("b", [[30]], code=[KD], loss="jsd", lr=1)
    assert best(shown(*runs, "--metric", "divergence", "--format", "csv"), "my set divergence") == ["a"]


OTHER = "b" * 64
ROWS = "rows, template or tokenizer"
SAMPLED = {"eval_temperature": 1}
STOPPED = {"scores": {"hit_limit": 0.25}}
OLD = {"config": {"format_version": 1}}


def upgraded(version):
    return {"config": {"upgraded": {"from": version}}}


@pytest.mark.parametrize(
    ("first", "second", "rouge", "loss"),
    [
        ({}, {"temperature": 0.5, "top_k": 5, "top_p": 0.9}, "", ""),  # These shape only the training samples.
        ({}, SAMPLED, "--eval-temperature", ""),
        (SAMPLED, SAMPLED | {"top_k": 5, "top_p": 0.9}, "--top-k, --top-p", ""),
        (SAMPLED, SAMPLED | {"eval_seeds": [7]}, "", ""),
        ({}, {"beams": 4}, "--beams", ""),
        ({}, {"repetition_penalty": 1.2}, "--repetition-penalty", ""),
        ({}, {"max_new_tokens": 64}, "", ""),  # No answer reached it.
        ({}, {"max_new_tokens": 64} | STOPPED, "--max-new-tokens", ""),
        (STOPPED, {"max_new_tokens": 64}, "", ""),
        ({"max_new_tokens": 64}, {"max_new_tokens": 64} | STOPPED, "", ""),
        ({}, {"max_prompt_length": 64}, "", ""),  # By the hash, no prompt was truncated.
        ({}, {"max_prompt_length": 64, "test": OTHER}, "--max-prompt-length", f"{ROWS}, --max-prompt-length"),
        (OLD, OLD | {"max_prompt_length": 64}, "--max-prompt-length", "--max-prompt-length"),
        ({}, {"test": OTHER}, "", ROWS),  # as with another tokenizer
        ({}, {"test": OTHER, "references": "other"}, ROWS, ROWS),
        ({}, {"config": {"format_version": 2}}, "run format", "run format"),
        ({}, upgraded(2), "run format", "run format"),
        (upgraded(1), upgraded(2), "run format", "run format"),
        (upgraded(1), upgraded(1), "", ""),
        ({}, {"scores": {"trained_on": 1}}, "training on these rows", "training on these rows"),
    ],
)
def test_runs_that_were_evaluated_differently_get_a_reason_and_no_number(current, shown, first, second, rouge, loss):
    words = [current("a", 1, **first), current("b", 2, lr=1, **second), "--metric", "rougeL", "loss", "--format", "csv"]
    printed = shown(*words, "--baseline", "a")
    row = table(printed)["b"]
    for column, reason in (("my set rougeL", rouge), ("my set loss", loss)):
        assert row[f"{column} not_comparable"] == (reason and f"differs in {reason}")
        assert bool(row[f"{column} difference"]) == bool(best(printed, column)) == (not reason)
    assert {bool(row[f"my set rougeL {part}"]) for part in ("low", "high", "p")} == {not rouge}
    assert best(shown(*words, "--reference", "b"), "my set rougeL") == ["a"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"answer": "number"}, ""),
        ({"answer": "python"}, ""),
        ({"answer": "choice"}, "differs in --answer"),
        ({"answer": "text"}, "differs in --answer"),
        ({"paper_scoring": True}, "differs in --paper-scoring"),
    ],
)
def test_accuracies_by_different_rules_are_not_compared(current, shown, flags, reason):
    runs = current("a", 1, answer=None), current("b", 2, **flags)
    for path in (path for folder in runs for path in Path(folder).rglob("*.json*")):
        path.write_text(path.read_text().replace("rougeL", "accuracy"))  # as for rows with a value
    printed = shown(*runs, "--baseline", "a", "--format", "csv")
    assert table(printed)["b"]["my set accuracy not_comparable"] == reason
    assert best(printed, "my set accuracy") == ([] if reason else ["b"])


def test_an_old_run_was_evaluated_at_its_temperature_and_may_have_hit_its_limit(made, shown):
    runs = [made("a", [[1, 2]], max_new_tokens=8), made("b", [[3, 4]], max_new_tokens=8, temperature=0.0)]
    printed = shown(*runs, made("c", [[3, 4]], max_new_tokens=9), "--baseline", "a")
    assert "--eval-temperature: 1 in a, c; 0 in b" in printed.err and "--max-new-tokens: 8 in a, b; 9" in printed.err
    assert printed.out.splitlines()[3:] == [
        "| b | 3.50 | differs in --eval-temperature | 1 |",
        "| c | 3.50 | differs in --max-new-tokens | 1 |",
    ]


def test_sft_and_kd_compare_although_each_lacks_flags_of_the_other(current, shown):
    runs = current("sft", 1, config={"script": "sft"}, model="m"), current("kd", 2, teacher="t", loss="jsd")
    path = Path(runs[0], "config.json")
    path.write_text(path.read_text().replace('"temperature"', '"unused"').replace('"top_', '"unused_'))
    printed = shown(*runs, "--baseline", "sft")
    assert printed.err == "" and "| kd | **2.00** | +1.00 [+1.00, +1.00], p < 0.001 | 1 |" in printed.out


def test_seeds_of_different_formats_are_not_averaged(current, made, shown):
    runs = [current("a", 1), current("b", 1, seed=1, **upgraded(2))]
    runs += [made("c", [[1]], 2, code=[KD], row_format=1), made("d", [[1]], 3, code=[KD], row_format=2)]
    printed = shown(*runs, "--format", "csv")
    assert list(table(printed)) == ["a", "b", "c", "d"]
    assert "run format: 3 in a; 3 upgraded from 2 in b; 2 with --row-format 1 in c; 2 in d" in printed.err


def test_a_later_format_is_refused(current, shown, capsys):
    with pytest.raises(SystemExit, match="2"):
        shown(current("kd", 1, config={"format_version": 5}))
    assert "format version 5, and this reads up to 4" in capsys.readouterr().err


def test_the_table_says_that_a_run_trained_on_its_test_rows(current, shown):
    folder = current("kd", 1, scores={"trained_on": 1})
    assert "| kd | **1.00** (trained on these rows) | 1 |" in shown(folder).out
    assert "(trained on these rows)" in shown(folder, "--format", "latex").out
    assert table(shown(folder, "--format", "csv"))["kd"]["my set rougeL trained_on"] == "True"
    assert "**" not in shown(folder, "--metric", "hit_limit", "no_value", "trained_on").out


def test_a_seed_without_predictions_counts_as_much_as_the_others(made, shown):
    runs = made("a", [[0] * 12]), made("b-seed0", [[1] * 12] * 3, lr=1), made("b-seed1", [[5] * 12] * 3, 1, lr=1)
    shutil.rmtree(Path(runs[2], "predictions"))
    assert "| b | **3.00 ± 2.83** | +3.00 | 2 |" in shown(*runs, "--baseline", "a").out


def test_an_abandoned_try_takes_no_finished_seeds_place(made, shown):
    runs = made("abandoned", [[9]]), made("kd-seed0", [[1]]), made("kd-seed1", [[3]], 1)
    Path(runs[0], "results.json").unlink()
    assert shown(*runs).out.splitlines()[2:] == ["| kd | **2.00 ± 1.41** | 2 |"]


# ---- Names and counts ----


@pytest.mark.parametrize(
    ("folders", "name"),
    [
        ("forward_kl-seed0 forward_kl-seed1", "forward_kl"),
        ("gpt2 gpt2-seed1", "gpt2"),
        ("gpt2_seed=7 gpt2_seed=8", "gpt2"),
        ("kd_seed0_lr1 kd_seed1_lr1", "kd_lr1"),
        ("seed0-kd seed1-kd", "kd"),
        ("seed0/kd seed1/kd", "kd"),
        ("kd/seed0 kd/seed1", "kd"),
        ("kd/0 kd/1", "kd"),
        ("kd-s10 kd-s11", "kd"),
        ("kd-seed0 another-try", "kd"),
        ("kd-seed0", "kd-seed0"),
    ],
)
def test_a_mean_is_not_named_after_one_seed(made, shown, folders, name):
    runs = [made(folder, [[1]], seed) for seed, folder in enumerate(folders.split())]
    assert list(table(shown(*runs, "--format", "csv", "--baseline", folders.split()[0]))) == [name]


@pytest.mark.parametrize("baseline", ["sft", "sft-seed1", "SFT (ours)"])
def test_rows_can_be_renamed(made, shown, capsys, baseline):
    runs = made("sft-seed0", [[1]]), made("sft-seed1", [[1]], 1), made("kd", [[3]], lr=1)
    rows = table(shown(*runs, "--rename", "sft", "SFT (ours)", "--baseline", baseline, "--format", "csv"))
    assert {name: row["my set rougeL difference"] for name, row in rows.items()} == {"SFT (ours)": "", "kd": "2.0"}
    with pytest.raises(SystemExit, match="2"):
        shown(*runs, "--rename", "sft", "kd")
    assert "two rows would be called kd" in capsys.readouterr().err


def test_each_cell_says_how_many_rows_it_has_where_they_differ(made, shown):
    runs = made("a", [[1] * 3] * 2), made("b", [[2] * 1200], test="b" * 64)
    assert shown(*runs).out.splitlines()[2:] == [
        "| a | 1.00 ± 0.00 (3 rows) | 1 × 2 |",
        "| b | 2.00 (1,200 rows) | 1 × 1 |",
    ]
    row = table(shown(*runs, "--format", "csv"))["a"]
    assert [row[f"my set rougeL {part}"] for part in ("rows", "training_seeds", "seeds")] == ["3", "1", "2"]


def test_four_rows_prove_nothing(made, shown):
    runs = made("a", [[1, 2, 3, 4]]), made("b", [[11, 13, 15, 17]])
    assert "| +11.50, p = 0.125 |" in shown(*runs, "--baseline", "a").out  # 2 of the 16 ways to choose four signs


@pytest.mark.parametrize("count", [2, 5, 9, 13, 15])
def test_the_p_of_few_rows_is_scipys_exact_one(count):
    differences = np.random.default_rng(count).normal(0.5, size=count)
    exact = stats.permutation_test([differences], np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    *_, p = paired_bootstrap([*differences, *[0.0] * 100])  # Rows that tie are no evidence.
    assert p == pytest.approx(exact, abs=1e-9 if count <= 13 else 0.015)


def test_a_test_file_named_dev_is_not_the_dev_slice(made, shown):
    runs = made("named", [[1, 3]], named="dev"), made("plain", [[5, 5]], lr=1)  # The second's dev slice scores 99.
    assert table(shown(*runs, "--format", "csv"))["plain"]["test/dev rougeL mean"] == ""
    rows = table(shown(*runs, "--format", "csv", "--splits", "dev", "test/dev")).values()
    assert [(row["dev rougeL mean"], row["test/dev rougeL mean"]) for row in rows] == [("", "2.0"), ("99.0", "")]
    assert "| test/dev rougeL (2 rows) |" in shown(runs[0], "--splits", "dev").out


def test_a_dev_file_that_was_only_scored_is_still_dev(made, shown):
    folder = made("teacher", [[1, 3]], named="dev", dev="valid.jsonl", steps=0)
    assert "| dev rougeL (2 rows) |" in shown(folder).out


# ---- As a program ----


@pytest.mark.parametrize("kind", ["markdown", "latex", "csv"])
def test_terminal_escapes_come_out_as_text(made, shown, capsys, kind):
    red = "\x1b[31m\x9b2J\x07\u202e\r"
    runs = made(f"a{red}", [[1]], named=f"set{red}"), made("b", [[1]], named=f"set{red}", beams=red)
    printed = shown(*runs, "--format", kind, "--rename", "b", f"c{red}", "--baseline", "b")
    with pytest.raises(SystemExit):
        shown(*runs, "--baseline", "none")
    refusal = capsys.readouterr().err
    with pytest.raises(SystemExit):
        shown(*runs, f"--{red}")
    for text in (printed.out, printed.err, refusal, capsys.readouterr().err):
        assert "x1b" in text and text.replace("\r\n", "").replace("\n", "").isprintable()


def test_the_work_is_linear_in_the_runs(made, shown):
    runs = [made(f"{n // 2}/kd-seed{n % 2}", [[1, n]], n % 2, lr=n // 2) for n in range(200)]

    def calls(count):
        with cProfile.Profile() as profile:
            printed = shown(*runs[:count])
        assert len(printed.out.splitlines()) == 2 + count // 2
        return pstats.Stats(profile).total_calls

    calls(2)  # which compiles the patterns
    assert calls(200) < 11 * calls(20)


@pytest.mark.parametrize("way", [["plainkd/examples/report.py"], ["-m", "plainkd.examples.report"]])
def test_it_runs_from_a_clone_and_from_the_package_in_any_encoding(made, tmp_path, way):
    shutil.copytree(ROOT / "examples", tmp_path / "plainkd/examples")
    words = [sys.executable, *way, made("名", [[1], [3]])]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout.decode().splitlines()[-1] == "| 名 | **2.00 ± 1.41** | 1 × 2 |", done.stderr


# ---- The figure ----


@pytest.fixture
def drawn(shown, monkeypatch):
    """drawn(words...) is the figure that would have been saved."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))

    def draw(*words):
        shown(*words, "--plot", "unwritten.png")
        return figures.pop()

    return draw


def training(losses):
    return [{"split": "train", "step": step, "loss": loss} for step, loss in enumerate(losses, 1)]


def test_the_dev_curve_starts_untrained_and_the_teacher_is_a_level_line(made, drawn):
    def history(gain):
        scores = [("dev/untrained", 0, 10), ("dev/teacher", 0, 30), ("dev", 2, 20 + gain), ("dev", 3, None)]
        scores += [("test/dev", 3, 77)]
        return training([3, 2, 1]) + [{"split": split, "step": step, "rougeL": x} for split, step, x in scores]

    runs = [made(f"kd-seed{seed}", [[1]], seed, lines_of=history(2 * seed)) for seed in (0, 1)]
    figure = drawn(*runs, "--rename", "kd", "Ours\x1b")
    train, dev = figure.axes
    labels = [(axes.get_xlabel(), axes.get_ylabel(), axes.get_xlim()[0]) for axes in figure.axes]
    assert labels == [("step", "train loss", 0), ("step", "dev rougeL", 0)]
    student, teacher = dev.lines
    assert student.get_xydata().tolist() == [[0, 10], [2, 21]] and list(teacher.get_ydata()) == [30, 30]
    assert [text.get_text() for text in dev.texts] == ["teacher"] and not train.get_title()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["Ours\\x1b"]


def test_exposure_bias_is_drawn_against_the_length(made, drawn):
    folder = made("kd", [[1]])
    change(folder, "results.json", **{"my set": {"exaccerr/8": 3, "exaccerr/16": 5}})
    (axes,) = drawn(folder).axes
    assert axes.get_ylabel() == "my set exposure bias, %" and axes.lines[0].get_xydata().tolist() == [[8, 3], [16, 5]]


@pytest.mark.parametrize(
    ("second", "title", "labels"),
    [
        ({"teacher": "/runs/dolly/small/best"}, "", ["teacher large/best", "teacher small/best"]),
        ({"temperature": 0}, "evaluated differently", ["teacher for a", "teacher for b"]),
    ],
)
def test_teachers_have_short_names_and_unlike_scores_are_not_averaged(made, drawn, second, title, labels):
    runs = []
    for name, score, flags in [("a", 30, {}), ("b", 50, second)]:
        lines = [{"split": "dev/teacher", "step": 0, "rougeL": score}, {"split": "dev", "step": 1, "rougeL": 5}]
        runs.append(made(name, [[1]], lines_of=lines, **{"teacher": "/runs/dolly/large/best"} | flags))
    (axes,) = drawn(*runs).axes
    assert axes.get_title() == title and [text.get_text() for text in axes.texts] == labels
    assert [line.get_ydata()[0] for line in axes.lines[2:]] == [30, 50]


def test_teachers_at_the_same_level_share_a_label(made, drawn):
    lines = [{"split": "dev/teacher", "step": 0, "rougeL": 30}, {"split": "dev", "step": 1, "rougeL": 5}]
    (axes,) = drawn(made("a", [[1]], lines_of=lines), made("b", [[1]], lines_of=lines, temperature=0)).axes
    assert [text.get_text() for text in axes.texts] == ["teacher for a, b"]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["dolly-gpt2-medium-skew_kl", "dolly-gpt2-medium-sft"], ["skew_kl", "sft"]),
        (["dolly-skew_kl-gpt2-lr1e-4", "dolly-reverse_kl-gpt2-lr1e-4"], ["skew_kl", "reverse_kl"]),
        (["sft-49aa84e9", "kd-460d9f2c", "kd-83231e04"], ["sft", "kd-460d9f2c", "kd-83231e04"]),
        (["sft", "sft-49aa84e9"], ["sft", "sft-49aa84e9"]),
    ],
)
def test_the_legend_has_short_names_that_still_differ(made, drawn, names, labels):
    runs = [made(name, [[1]], lines_of=training([2, 1])) for name in names]
    assert [text.get_text() for text in drawn(*runs).legends[0].get_texts()] == labels


def test_lines_differ_without_colour_and_different_losses_are_called_so(made, drawn):
    runs = [made(f"run-{n}", [[1]], loss=f"loss {n}", lines_of=training([n, n])) for n in range(12)]
    (axes,) = drawn(*runs).axes
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in axes.lines}) == 12
    assert axes.get_title() == "each method's own loss"


def test_smoothing_is_a_centred_mean_and_is_named_on_the_axis(made, drawn):
    losses = np.random.default_rng(0).normal(size=100)
    folder = made("kd", [[1]], lines_of=training(losses))
    for words, window in [([], 5), (["--smooth", 9], 9), (["--smooth", 1], 1)]:
        (axes,) = drawn(folder, *words).axes
        shown, reach = axes.lines[0].get_ydata(), window // 2
        assert shown[reach : 100 - reach] == pytest.approx(np.convolve(losses, np.ones(window) / window, "valid"))
        assert (shown[0], shown[-1]) == pytest.approx((losses[0], losses[-reach - 1 :].mean()))
        assert axes.get_ylabel() == "train loss" + f", {window}-step mean" * (window > 1)


@pytest.mark.parametrize(("width", "inches"), [("column", 3.25), ("page", 6.75), ("5.5", 5.5)])
def test_everything_fits_the_width_that_was_asked_for(made, drawn, width, inches):
    lines = [*training([3, 2]), {"split": "dev", "step": 2, "rougeL": 5}]
    names = ["kd", "a_long_name_" * 8, "sft"]
    figure = drawn(*[made(name, [[1]], lines_of=lines) for name in names], "--width", width)
    figure.draw_without_rendering()
    ink = figure.get_tightbbox()
    assert figure.get_figwidth() == inches
    assert ink.x0 >= 0 and ink.x1 <= inches and ink.y0 >= 0 and ink.y1 <= figure.get_figheight()
    legend = figure.legends[0].get_window_extent()
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
