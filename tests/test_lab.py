"""The lab at toy size: its rows, its choices on dev, and its table against the runs' own files."""

import csv
import json
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from helpers import ROOT, metrics, random_rows, read_lines, results, write_rows
from scipy import stats

import common
from examples import lab, report

grammar, rows = lab.grammar, lab.rows


def e2e_csv(path, count, start=0):
    with open(path, "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file)
        writer.writerow(["mr", "ref"])
        for n in range(start, start + count):
            writer.writerow([f"name[Café {n}], price[£{n}]", f"Café {n} costs £{n}."])
            writer.writerow([f"name[Café {n}], price[£{n}]", f"For £{n}, go to Café {n}."])
    return str(path)


def prompts(path):
    return {row["prompt"] for row in read_lines(path)}


def test_no_answer_of_the_grammar_fits_two_prompts_and_the_first_is_drawn_by_its_odds():
    answers = grammar.make_answers()
    assert answers == grammar.make_answers()
    assert "a ruby mouse hides by the ladder." in answers["mouse red barn"]
    assert len({answer for right in answers.values() for answer in right}) == 64 * len(answers)
    firsts = [right[0] for prompt, right in answers.items() if prompt.startswith("mouse")]
    counts = [sum(word in first for first in firsts) for word in ("squeaks", "nibbles", "hides", "scurries")]
    assert stats.chisquare(counts, [100 * odds / 15 for odds in (8, 4, 2, 1)]).pvalue > 0.01


@pytest.mark.parametrize("own_test", [False, True])
def test_no_prompt_is_in_two_splits_and_no_reference_is_lost(tmp_path, own_test):
    train = rows.read_answers([e2e_csv(tmp_path / "a.csv", 20), e2e_csv(tmp_path / "b.csv", 10, start=20)])
    test = rows.read_answers([e2e_csv(tmp_path / "c.csv", 5, start=25)] if own_test else [])
    rows.write_rows(tmp_path, train, test)
    splits = [prompts(tmp_path / f"{name}.jsonl") for name in ("all", "dev", "test")]
    assert list(map(len, splits)) == ([20, 5, 5] if own_test else [20, 4, 6])
    assert len(set.union(*splits)) == 30
    assert len(read_lines(tmp_path / "all.jsonl")) == 40
    assert all(len(row["completion"]) == 2 for row in read_lines(tmp_path / "test.jsonl"))
    # The teacher's last epoch gives nothing away.
    labelled = read_lines(tmp_path / "all.jsonl")
    strays = list(zip(read_lines(tmp_path / "stray.jsonl"), labelled, strict=True))
    assert all(ours["prompt"].endswith(row["prompt"]) for ours, row in strays)
    assert 10 < sum(ours != row for ours, row in strays) < 30
    # Each half's teacher learns the very prompts that are sent to it, and no others.
    halves = read_lines(tmp_path / "halves.jsonl")
    for half in ("first", "second"):
        sent = {row["prompt"] for row in halves if row["half"] == half}
        assert sent == prompts(tmp_path / f"{half}.jsonl") and len(sent) == 10
    assert prompts(tmp_path / "halves.jsonl") == splits[0]


def test_bad_input_is_named_and_other_rows_are_not_overwritten(tmp_path):
    def start(train, **flags):
        lab.main(lab.Args(train=(str(train),), out=str(tmp_path), **flags))

    with pytest.raises(common.Mistake, match="line 1: the lab needs text in `prompt`"):
        start(write_rows(tmp_path / "other.jsonl", [{"question": "a", "answer": "b"}]))
    with pytest.raises(common.Mistake, match="too few different prompts"):
        start(e2e_csv(tmp_path / "few.csv", 4))
    with pytest.raises(common.Mistake, match="--methods has magic; choose from .*promptkd"):
        start(tmp_path / "few.csv", methods=("magic",))
    rows.write_rows(tmp_path / "rows", grammar.make_answers(), {}, most=1)
    before = (tmp_path / "rows/all.jsonl").read_bytes()
    with pytest.raises(common.Mistake, match="holds other rows"):
        start(e2e_csv(tmp_path / "enough.csv", 10))
    assert (tmp_path / "rows/all.jsonl").read_bytes() == before


def toy(tmp_path, monkeypatch, **flags):
    monkeypatch.setattr("_lab.running._EVERY_RUN", "--max-new-tokens 8 --dtype fp32 --save-every 0")
    train = (e2e_csv(tmp_path / "rows.csv", 15),)
    return lab.Args(train=train, out=str(tmp_path / "my lab"), labelled=6, steps=2, **flags)


@pytest.mark.slow
def test_the_table_is_of_the_runs_that_dev_chose(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(lab, "draw", lambda *_: None)
    args = toy(tmp_path, monkeypatch, methods=("kd",), rates=(1e-6, 0.1), seeds=2)
    lab.main(args)
    students = tmp_path / "my lab/6-rows"
    table = (students / "table.md").read_text()
    assert table in capsys.readouterr().out

    greedy = {}
    for name in ("sft", "kd"):
        tried = (students / ".scores").glob(f"{name}-*seed0")
        dev = {path.name: results(path / "dev-at-0")["dev"]["rougeL"] for path in tried}
        (second,) = students.glob(f"{name}-*seed1")
        first = second.name.replace("seed1", "seed0")
        assert dev[first] == max(dev.values()) > min(dev.values())
        tests = [results(students / ".scores" / run / "test-at-0") for run in (first, second.name)]
        greedy[name] = fmean(found["test"]["rougeL"] for found in tests)
        assert f"| {name} | {greedy[name]:.1f} ± " in table
    assert f"| {greedy['kd'] - greedy['sft']:+.1f} [" in table
    flags = json.loads((second / "config.json").read_text())["flags"]
    assert flags["train_limit"] == 6 and re.search("sft-.*seed1/final", flags["student"])
    report.main([*map(str, students.glob("[!.]*")), "--digits", "4"])
    assert (
        f"{results(students / '.scores' / second.name / 'test-at-0')['test']['rougeL']:.4f}" in capsys.readouterr().out
    )

    monkeypatch.setattr(common.Run, "log", lambda *_: pytest.fail("a finished run was trained again"))
    lab.main(args)
    assert (students / "table.md").read_text() == table
    for path in students.glob("sft-*/cpu_seconds.txt"):
        path.unlink()  # as after a kill at the very end of that run
    lab.main(args)
    assert re.search(r"^\| sft .* \|  \|$", (students / "table.md").read_text(), re.MULTILINE)


EXERCISES = re.findall(r"```diff\n# (.*)\n-(.*)\n\+(.*)\n```", (ROOT / "docs/tutorial.md").read_text("utf-8"))


@pytest.mark.parametrize("number", range(3))
def test_an_exercise_of_the_tutorial_changes_what_its_script_learns(number, tiny, tmp_path):
    script, old, new = EXERCISES[number]
    source = (ROOT / script).read_text("utf-8")
    assert source.count(old + "\n") == 1
    fork = tmp_path / "fork.py"
    fork.write_text(source.replace(old + "\n", new + "\n"), "utf-8")
    train = write_rows(tmp_path / "rows.jsonl", random_rows(4))
    flags = ["--teacher", Path(tiny(seed=1)), "--student", Path(tiny()), "--train", Path(train)]
    flags += ["--steps 4 --lr 0.01 --eval-every 0 --max-new-tokens 8", "--on-policy 1" if number == 1 else ""]
    ours = metrics(lab.run(str(fork), tmp_path / "ours", *flags), "loss")
    theirs = metrics(lab.run(script, tmp_path / "theirs", *flags), "loss")
    assert len(ours) == 4 and ours != pytest.approx(theirs, rel=1e-3)


@pytest.mark.slow
def test_every_method_runs_and_the_pictures_are_drawn(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    lab.main(toy(tmp_path, monkeypatch, methods=tuple(lab.METHODS)))
    students = tmp_path / "my lab/6-rows"
    for name in lab.METHODS:
        (run,) = students.glob(f"{name}-2-*seed0")
        assert metrics(run, "step") == [1, 2]
        assert json.loads((run / "config.json").read_text())["flags"]["train_limit"] == 6 or name == "all-prompts"
        assert f"| {name} |" in (students / "table.md").read_text()
    assert {path.name for path in students.glob("*.png")} == {"temperature.png", "cover_or_seek.png"}


@pytest.mark.slow
def test_a_student_with_a_vocabulary_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(lab, "draw", lambda *_: None)
    lab.main(toy(tmp_path, monkeypatch, methods=("seqkd", "cross-labelled"), vocabulary=270))
    (run,) = (tmp_path / "my lab/6-rows-270-tokens").glob("cross-labelled-*seed0")
    sizes = [
        json.loads((x / "final/config.json").read_text())["vocab_size"] for x in (run, tmp_path / "my lab/teacher")
    ]
    assert sizes[0] == 270 < sizes[1] and sum(metrics(run, "tokens")) > 0


@pytest.mark.slow
def test_exposure_bias_is_the_mean_of_ten_parts_with_students_interval(tiny, tmp_path):
    for name, seed in (("teacher", 1), ("student", 0)):
        shutil.copytree(tiny(seed=seed), tmp_path / name / "final")
    test = Path(write_rows(tmp_path / "test.jsonl", random_rows(20)))
    table = lab.exposure.make_table({"ours": tmp_path / "student"}, tmp_path / "teacher", test)
    parts = results(tmp_path / ".scores/student/exposure").values()
    assert [part["count"] for part in parts] == [2] * 10
    found = stats.ttest_1samp([part["exaccerr/16"] for part in parts], 0).confidence_interval()
    assert f"| [{found.low:+.1f}, {found.high:+.1f}] |" in table
