"""examples/report.py, on runs with chosen scores and on real ones."""

import csv
import importlib
import io
import json
import random
import statistics
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, random_rows, ranking_rows, results, run, write_rows
from markdown_it import MarkdownIt
from scipy import stats

import common
import promptkd
import rank_ft
from examples import report


@pytest.fixture
def made(tmp_path):
    """made(name, [scores of the rows for one sampling seed, ...]) is a finished run's folder."""

    def make(name, draws, seed=0, test="a" * 64, references="r", **flags):
        folder = tmp_path / name
        (folder / "predictions").mkdir(parents=True)
        flags = {"out": name, "seed": seed, "lr": 0.1, "temperature": 1.0, "best_metric": "rougeL"} | flags
        data = {"--train": "t", "--dev": "", "--test": f"my set:{test}"}
        (folder / "config.json").write_text(
            json.dumps({"format_version": 1, "script": "kd", "flags": flags, "data": data})
        )
        lines = [
            {"references": [references], "seed": number, "rougeL": draw[row], "topic": "xy"[row > 0]}
            for row in range(len(draws[0]))
            for number, draw in enumerate(draws)
        ]
        write_rows(folder / "predictions/my set.jsonl", lines)
        mean = statistics.mean(line["rougeL"] for line in lines)
        scores = {
            "count": len(draws[0]),
            "loss": mean / 10,
            "rougeL": mean,
        }
        for topic in {line["topic"] for line in lines}:
            scores[f"rougeL/topic/{topic}"] = statistics.mean(x["rougeL"] for x in lines if x["topic"] == topic)
        (folder / "results.json").write_text(json.dumps({"dev": {"rougeL": 99}, "my set": scores}))
        return str(folder)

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
    assert printed.err == "" and printed.out.splitlines() == [
        "| Method | my set rougeL | my set loss |",
        "|---|---:|---:|",
        f"| kd | **30.00 ± {statistics.stdev([15, 25, 35, 45]):.2f}** | 3.00 ± {statistics.stdev([2, 4]):.2f} |",
        "| sft | 2.00 ± 0.00 | **0.20 ± 0.00** |",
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
    assert "cut short" in capsys.readouterr().err


def test_a_score_that_is_not_finite_is_left_out(made, shown):
    runs = made("lost", [[1, 1]]), made("kd", [[1, 3]])
    Path(runs[0], "results.json").write_text('{"my set": {"loss": NaN, "rougeL": 1}}')
    printed = shown(*runs, "--metric", "loss")
    assert "loss is nan" in printed.err and "| lost |  |\n| kd | **0.20 ± 0.00** |" in printed.out


@pytest.mark.parametrize(("limit", "size"), [(20.0, "20"), (0.5, "0.5")])
def test_held_out_slices_of_different_sizes_are_not_taken_for_one_set(made, shown, limit, size):
    warning = shown(made("a", [[1, 2]]), made("b", [[1, 2]], eval_limit=limit)).err
    assert "differ in the data of dev" in warning
    assert f"{size} held out of" in warning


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
    assert "+0.00 [+0.00, +0.00], p = 1.000" in shown(made("a", [[1, 5]]), made("b", [[1, 5]]), "--baseline", "a").out


def test_warnings_name_what_differs_and_other_rows_are_not_paired(made, shown):
    runs = made("a", [[1, 2]]), made("b", [[3, 4]], temperature=0.0, test="b" * 64, references="other")
    printed = shown(*runs, "--baseline", "a")
    assert "--temperature: 1.0 in a; 0.0 in b" in printed.err and "the data of my set" in printed.err
    assert "no bootstrap for b" in printed.err and "| +2.00 |" in printed.out


NAMES = [
    "a|b",
    "*x*",
    "_x_ a_b",
    "<b>&amp;",
    "[x](y)",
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
    assert [[(part.type, part.content) for part in cell] for cell in cells[2::2]] == [[("text", x)] for x in names]
    assert list(table(shown(*runs, "--format", "csv"))) == ["'" * (name[0] in "=-@") + name for name in names]


def test_latex(made, shown):
    runs = made("50%_a&b", [[1, 1]]), made("[\\x^{2}]--", [[3, 3]])
    assert shown(*runs, "--format", "latex", "--digits", "1", "--baseline", "50%_a&b").out.splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\hline",
        r"Method & my set rougeL & Against 50\%\_a\&b \\",
        r"\hline",
        r"50\%\_a\&b & 1.0 $\pm$ 0.0 &  \\",
        r"{[}\textbackslash{}x\textasciicircum{}\{2\}{]}-{}- & \textbf{3.0 $\pm$ 0.0} & "
        r"$+2.0$ $[+2.0, +2.0]$, $p < 0.001$ \\",
        r"\hline",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([ROOT / "docs"], "docs is not a whole run"),
        (["--baseline", "none"], "--baseline none: give one of the rows, kd"),
        (["--metric", "bleu"], "my set has no bleu, only count, loss, rougeL"),
        (["--splits", "other"], "--splits other: the runs were scored on dev, my set"),
        (["--by", "category"], "--by category"),
        (["--plot", "curves.png"], "no training steps"),
    ],
)
def test_mistakes(made, shown, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        shown(made("kd", [[1, 2]]), *words)
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_real_runs_give_their_own_scores_and_three_kinds_of_curve(tiny, rows, tmp_path, shown):
    flags = {
        "teacher": tiny(seed=1),
        "student": tiny(),
        "train": rows,
        "steps": 2,
        "eval_every": 1,
        "eval_seeds": [1, 2],
    }
    flags |= {"test": write_rows(tmp_path / "held.jsonl", random_rows(6, 1)), "exposure_bias": True, "lr": 0.01}
    runs = [run(promptkd, tmp_path / name, seed=seed, **flags) for seed, name in enumerate(["_$a_$", "second"])]
    (row,) = table(shown(*runs, "--format", "csv", "--plot", tmp_path / "curves.svg")).values()
    assert float(row["held rougeL mean"]) == pytest.approx(statistics.mean(results(x)["held"]["rougeL"] for x in runs))
    assert row["held rougeL seeds"] == "4" and float(row["held rougeL deviation"]) > 0
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))  # matplotlib notes each text
    texts = {x.text.strip() for x in ElementTree.parse(tmp_path / "curves.svg", parser).iter(ElementTree.Comment)}
    assert texts >= {"train loss", "dev rougeL", "held exposure bias, %", "_$a_$"}


def test_ranking_runs_are_compared_by_query(tiny, tmp_path, shown):
    flags = {"test": write_rows(tmp_path / "held.jsonl", ranking_rows(12)), "steps": 0, "relevant_token": "k"}
    flags |= {"template": "{query} m {document}"}
    runs = [run(rank_ft, tmp_path / f"model-{seed}", model=tiny("t5", seed), **flags) for seed in (0, 1)]
    row = table(shown(*runs, "--baseline", "model-0", "--format", "csv"))["model-1"]
    assert float(row["held ndcg@10 mean"]) == pytest.approx(results(runs[1])["held"]["ndcg@10"])
    assert float(row["held ndcg@10 low"]) < float(row["held ndcg@10 difference"]) < float(row["held ndcg@10 high"])


def test_a_stored_unfinished_run_of_format_1_is_drawn_but_not_scored(made, shown, tmp_path):
    stored = ROOT / "tests/format-1/promptkd"
    printed = shown(stored, made("kd", [[1, 2]]), "--format", "csv", "--plot", tmp_path / "curves.png")
    assert list(table(printed)) == ["kd"] and "promptkd is unfinished" in printed.err
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", ["promptkd", "kd", "sft", "seq2seq_ft", "rank_ft"])
def test_it_knows_the_scripts_free_flags_and_format(script):
    flags = common._flags(importlib.import_module(script).Args)
    assert {name for name, about in flags.items() if about["free"]} == report._FREE_FLAGS
    assert report._FORMAT_VERSION == common.FORMAT_VERSION
