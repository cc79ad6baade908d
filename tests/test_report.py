"""examples/report.py, on runs with chosen scores and on real ones."""

import cProfile
import csv
import importlib
import io
import json
import os
import pstats
import random
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import ROOT, random_rows, ranking_rows, results, run, write_rows
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from scipy import stats

import common
import promptkd
import rank_ft
from _common.flags import declared_flags
from examples import report
from examples._report.runs import FORMAT_VERSION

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
    assert "cut short" in capsys.readouterr().err


@pytest.mark.parametrize("stored", ["NaN", "null"])
def test_a_score_that_is_not_finite_is_left_out(made, shown, stored):
    runs = made("lost", [[1, 1]], lr=1), made("kd", [[1, 3]]), made("kd-seed1", [[1, 1]], seed=1)
    for folder in runs[::2]:
        Path(folder, "results.json").write_text('{"my set": {"loss": NaN, "rougeL": 1}}'.replace("NaN", stored))
    printed = shown(*runs, "--metric", "loss")
    assert "lost: my set loss is not finite" in printed.err
    assert "| lost |  | 1 |\n| kd | **0.20** (1 of 2 seeds) | 2 |" in printed.out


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
    runs = made("a", [[1, 5] * 5]), made("b", [[1, 5] * 5])
    assert "+0.00 [+0.00, +0.00], p = 1.000" in shown(*runs, "--baseline", "a").out


def test_warnings_name_what_differs_and_other_rows_are_not_paired(made, shown):
    runs = made("a", [[1, 2]]), made("b", [[3, 4]], temperature=0.0, test="b" * 64, references="other")
    printed = shown(*runs, "--baseline", "a")
    assert "--temperature: 1 in a; 0 in b" in printed.err and "the data of my set" in printed.err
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
    assert [[(part.type, part.content) for part in cell] for cell in cells[3::3]] == [[("text", x)] for x in names]
    assert list(table(shown(*runs, "--format", "csv"))) == ["'" * (name[0] in "=-@") + name for name in names]


def test_latex(made, shown):
    runs = made("50%_a&b", [[1] * 40] * 2), made("[\\x^{2}]--", [[3] * 40] * 2)
    assert shown(*runs, "--format", "latex", "--digits", "1", "--baseline", "50%_a&b").out.splitlines() == [
        r"\begin{tabular}{lrrr}",
        r"\hline",
        r"Method & my set rougeL (40 rows) & Against 50\%\_a\&b & Seeds (training $\times$ sampling) \\",
        r"\hline",
        r"50\%\_a\&b & 1.0 $\pm$ 0.0 &  & 1 $\times$ 2 \\",
        r"{[}\textbackslash{}x\textasciicircum{}\{2\}{]}-{}- & \textbf{3.0 $\pm$ 0.0} & "
        r"$+2.0$ $[+2.0, +2.0]$, $p < 0.001$ & 1 $\times$ 2 \\",
        r"\hline",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([ROOT / "docs"], "docs is not a whole run"),
        (["--baseline", "none"], "--baseline none: give one of the rows, kd"),
        (["--metric", "bleu"], "my set has no bleu, only count, loss, divergence, rougeL"),
        (["--splits", "other"], "--splits other: the runs were scored on dev, my set"),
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
def test_it_knows_the_scripts_free_flags_and_format(script, made, shown):
    declared = declared_flags(importlib.import_module(script).Args)
    free = {name for name, about in declared.items() if about["free"]}
    ignored = free | {"row_format", "template_date", "micro_batch_tokens", "check", "gpus", "gpu_memory", "baselines"}
    assert not ignored - report.methods._IGNORED_FLAGS, "add these to examples/_report/methods.py"
    runs = [made("kd-seed0", [[1]]), made("kd-seed1", [[1]], seed=1)]
    change_flags(runs[1], dict.fromkeys(ignored, "other") | {"test": []})
    assert list(table(shown(*runs, "--format", "csv"))) == ["kd"]
    assert not (declared.keys() - ignored - {"seed"}) & report.methods._IGNORED_FLAGS
    assert FORMAT_VERSION == common.FORMAT_VERSION


def change_flags(folder, flags):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"flags": config["flags"] | flags}))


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
    assert best(printed, "my set rougeL") == ["mine"]  # A fork is there to be compared with its baseline.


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
    assert f"divergence is not one quantity, and is not ranked: the runs differ in {cause}\n" in printed.err
    header, _, *lines = printed.out.splitlines()
    assert header.startswith("| Method | my set divergence (each method's own, 1 row) | my set loss")
    assert lines == ["| a | 0.10 | **1.00** |  | 1 |", "| b | 0.30 | 3.00 | +2.00 | 1 |"]


def test_one_divergence_is_ranked(made, shown):
    runs = made("a", [[10]], code=[KD], loss="jsd"), made("b", [[30]], code=[KD], loss="jsd", lr=1)
    assert best(shown(*runs, "--metric", "divergence", "--format", "csv"), "my set divergence") == ["a"]


@pytest.mark.parametrize(
    ("change", "warning", "rouge", "loss"),
    [
        ({"max_prompt_length": 64}, "--max-prompt-length: 256 in a; 64 in b", [], []),
        ({"max_new_tokens": 64}, "--max-new-tokens: 256 in a; 64 in b", [], []),
        ({"row_format": 2}, "--row-format: 1 in a; 2 in b. Their rows were read differently", [], []),
        ({"temperature": 0.0}, "--temperature: 1 in a; 0 in b", [], ["a"]),
        ({"test": "b" * 64}, "the data of my set", ["b"], []),  # as with another tokenizer
        ({"test": "b" * 64, "references": "other"}, "the data of my set", [], []),
    ],
)
def test_scores_taken_in_other_conditions_get_a_warning_and_no_bold(made, shown, change, warning, rouge, loss):
    budgets = {"max_prompt_length": 256, "max_new_tokens": 256}
    words = [made("a", [[1]], **budgets), made("b", [[2]], **budgets | change), "--metric", "rougeL", "loss"]
    printed = shown(*words, "--format", "csv")
    assert f"the runs differ in {warning}" in printed.err
    assert (best(printed, "my set rougeL"), best(printed, "my set loss")) == (rouge, loss)
    assert best(shown(*words, "--format", "csv", "--reference", "b"), "my set rougeL") == ["a"]


def test_seeds_of_two_row_formats_share_a_row_with_a_warning(made, shown):
    first = made("kd-seed0", [[1]])
    assert shown(first, made("kd-seed1", [[1]], 1, row_format=1)).err == ""
    printed = shown(first, made("kd-seed2", [[1]], 2, row_format=2), "--format", "csv")
    assert list(table(printed)) == ["kd"] and "their scores aren't comparable" in printed.err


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
    *_, p = report.paired_bootstrap([*differences, *[0.0] * 100])  # Rows that tie are no evidence.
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
    runs = made(f"a{red}", [[1]], named=f"set{red}"), made("b", [[1]], named=f"set{red}", max_new_tokens=red)
    change_flags(runs[0], {"max_new_tokens": 1})
    printed = shown(*runs, "--format", kind, "--rename", "b", f"c{red}", "--baseline", "b")
    with pytest.raises(SystemExit):
        shown(*runs, "--baseline", "none")
    for text in (printed.out, printed.err, capsys.readouterr().err):
        assert "x1b" in text and text.replace("\r\n", "").replace("\n", "").isprintable()


def test_the_work_is_linear_in_the_runs(made, shown):
    runs = [made(f"{n // 2}/kd-seed{n % 2}", [[1, n]], n % 2, lr=n // 2) for n in range(500)]

    def calls(count):
        with cProfile.Profile() as profile:
            printed = shown(*runs[:count])
        assert len(printed.out.splitlines()) == 2 + count // 2
        return pstats.Stats(profile).total_calls

    calls(2)  # which compiles the patterns
    assert calls(500) < 11 * calls(50)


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


@pytest.mark.parametrize(("flags", "bold"), [({}, ["b"]), ({"paper_scoring": True}, []), ({"answer": "choice"}, [])])
def test_accuracies_by_different_rules_get_no_bold(made, shown, flags, bold):
    runs = made("a", [[1]], answer="number"), made("b", [[2]], lr=1, **flags)
    for folder in runs:
        path = Path(folder, "results.json")
        path.write_text(path.read_text().replace("rougeL", "accuracy"))
    assert best(shown(*runs, "--metric", "accuracy", "--format", "csv"), "my set accuracy") == bold
