"""What users stored with a release still opens, and their copies of its scripts still run.

The releases' own code wrote tests/stored/, through make_stored.py. If a value differs, mend the product.
"""

import importlib
import importlib.util
import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, load, metrics, random_rows, read_lines, results, run, write_rows
from processes import finish, snapshot

import common
import sft

# These go on otherwise than they would have. Conversations are tokenised whole, a target gets its start token, LoRA
# reaches routed experts too, a teacher's stop tokens count as one, and dev rows that were trained on are left out.
CHANGED = {"sft-chat", "kd-seqkd", "seq2seq_ft", "1-experts-lora", "2-sft-row-format", "2-kd", "2-sft-overlap"}


def listed(version, name):
    with tarfile.open(ROOT / f"tests/stored/format-{version}.tar.xz") as archive:
        return json.load(archive.extractfile(name))


RUNS = listed(1, "runs-1.json") | listed(2, "runs-2.json") | listed(3, "runs-3.json")
FINISHED, EXPECTED = listed(2, "finished.json"), listed(1, "expected.json")
STORED = Path("stored")


@pytest.fixture(autouse=True)
def inputs(stored, tmp_path, monkeypatch):
    """The stored commands name their models and rows relative to the working directory."""
    monkeypatch.chdir(tmp_path)
    STORED.symlink_to(stored)
    for name in ("models", "student", "teacher"):
        Path(name).symlink_to(stored / name)
    for name in ("data", "store", "new"):
        shutil.copytree(stored / name, name)
    shutil.copy(stored / "rows.jsonl", ".")


def restore(folder):
    return Path(shutil.copytree(STORED / folder, folder))


def script_of(case):
    name = case["script"]
    return importlib.import_module(name if (ROOT / f"{name}.py").exists() else f"examples.forks.{name}")


def released_script(case, monkeypatch):
    """The copy that a run keeps of its script, over today's common.py, as a user's fork of it is."""
    (path,) = (STORED / case["out"]).glob("code/*/*.py")
    spec = importlib.util.spec_from_file_location("released", path)
    monkeypatch.setitem(sys.modules, "released", importlib.util.module_from_spec(spec))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    spec.loader.exec_module(sys.modules["released"])
    return sys.modules["released"]


def command(script, words):
    script.main(common.parse_flags(script.Args, words))


def logged(out):
    records = read_lines(Path(out, "metrics.jsonl"))
    return {f"{record['split']} {record['step']} {name}": record[name] for record in records for name in record}


def assert_resumed(name):
    case = RUNS[name]
    before = read_lines(STORED / case["out"] / "metrics.jsonl")
    assert read_lines(Path(case["out"], "metrics.jsonl"))[: len(before)] == before  # with their timings
    assert list(Path("runs").glob("*/")) == [Path(case["out"])] and results(case["out"])
    assert json.loads(Path(case["out"], "config.json").read_text())["format_version"] == 4
    found = {key: logged(case["out"]).get(key) for key in case["losses"]}
    assert None not in found.values() and not list(Path(case["out"]).glob("*.damaged-*"))
    assert {f"train {step} loss" for step in metrics(case["out"], "step")} <= found.keys()
    if name not in CHANGED:
        assert found == pytest.approx(case["losses"], rel=1e-4)
    if "experts" in name or "row-format" in name:  # Their new updates start at 0, so the next step's loss is the old.
        assert found["train 3 loss"] == pytest.approx(case["losses"]["train 3 loss"], rel=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_its_old_command_resumes_a_stopped_run(name, capsys):
    case = RUNS[name]
    restore(case["out"])
    words = [word for word in case["words"] if word != "fsdp" and word != "--parallel"]
    if "--row-format" in words:  # That flag is gone, and was a part of the folder's name.
        at = words.index("--row-format")
        words[at : at + 2] = ["--out", case["out"]]
    command(script_of(case), words)
    assert "It keeps its flags and its rows" in capsys.readouterr().out
    assert_resumed(name)
    old, new = (json.loads((place / case["out"] / "config.json").read_text()) for place in (STORED, Path()))
    assert new["flags"]["parse_cells"] == (old["format_version"] == 3)  # No other release parsed them.


@pytest.mark.parametrize("name", [name for name in RUNS if re.fullmatch(r"[23]-\w+", name)])
def test_a_fork_of_a_released_script_resumes_its_run_and_starts_a_new_one(name, monkeypatch):
    case = RUNS[name]
    restore(case["out"])
    script = released_script(case, monkeypatch)
    command(script, case["words"])
    assert_resumed(name)
    command(script, [*case["words"], "--steps", "1", "--out", "again", "--raw", "--answer-list", "references"])
    assert len(metrics("again")) == 1 and results("again")["dev"]
    if "--dev" in case["words"] and name.startswith("3-"):  # Otherwise the held-out rows may be others.
        assert metrics("again", "loss") == pytest.approx([case["losses"]["train 1 loss"]], rel=1e-4)


def test_an_upgraded_run_resumes_again_and_refuses_other_flags_and_rows():
    case = RUNS["2-sft"]
    out = restore(case["out"])
    with pytest.raises(common.Mistake, match="--lr was 0.0001, now 0.001"):
        command(sft, [*case["words"], "--lr", "0.001", "--out", str(out)])
    rows = Path("data/many.jsonl").read_text()
    Path("data/many.jsonl").write_text(rows.replace("a", "b", 1))
    with pytest.raises(common.Mistake, match="has changed since the run began"):
        command(sft, case["words"])
    assert snapshot(out).keys() == {out / path.relative_to(STORED / out) for path in snapshot(STORED / out)}
    Path("data/many.jsonl").write_text(rows)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common.Run, "eval_due", lambda _, step: step == 4 and sys.exit())
        command(sft, [*case["words"], "--save-every", "1"])
    command(sft, case["words"])
    assert_resumed("2-sft")


def test_a_command_with_other_flags_gets_a_run_of_its_own():
    case = RUNS["2-distillm"]
    before = snapshot(restore(case["out"]))
    command(script_of(case), [*case["words"], "--share", "0.4"])  # today's default, but not the stored run's
    assert len(list(Path("runs").iterdir())) == 2 and snapshot(Path(case["out"])) == before


def test_it_is_not_evaluated_on_rows_that_it_has_trained_on():
    case = RUNS["2-sft-overlap"]
    restore(case["out"])
    command(sft, case["words"])
    assert metrics(case["out"], "count", "dev") == [3, 3]  # of 5


def test_held_out_rows_that_cannot_be_found_again_are_not_guessed(capsys):
    case = RUNS["2-sft"]
    out = restore(case["out"])
    with pytest.MonkeyPatch.context() as patch:  # as for rows that today's rules read otherwise
        patch.setattr("_common.migrate._digest", lambda *_: "")
        patch.setattr("_common.migrate._is_read_as_before", lambda _: False)
        command(sft, case["words"])
    assert metrics(out, "step", "dev") == [2] and len(metrics(out)) == 4
    assert f"The model is in {out}/final" in capsys.readouterr().out and (out / "best").exists()


@pytest.mark.parametrize("name", ["1-held-out", "2-sft", "3-sft"])
def test_a_run_is_refused_on_other_rows_and_then_resumes_on_its_own(name):
    case = RUNS[name]
    config = restore(case["out"]) / "config.json"
    stored = json.loads(config.read_text())
    stored.pop("sources", None)  # A run on a data set has no hash of its files.
    config.write_text(json.dumps(stored))
    own = Path("data/many.jsonl").read_text()
    write_rows(Path("data/many.jsonl"), random_rows(21, seed=9))
    with pytest.raises(common.Mistake, match="--train has changed since the run began"):
        command(sft, case["words"])
    Path("data/many.jsonl").write_text(own)
    command(sft, case["words"])
    assert_resumed(name)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_two_ranks():
    case = RUNS["sft-fsdp"]
    out = restore(case["out"])
    flags = json.loads((out / "config.json").read_text())["flags"]
    given = {name: value for name, value in flags.items() if f"--{name.replace('_', '-')}" in case["words"]}
    finish("sft", out, ranks=2, **given)
    assert_resumed("sft-fsdp")


@pytest.mark.parametrize("name", EXPECTED)
def test_the_best_model_of_format_1_loads(name):
    again = run(sft, "evaluated", model=STORED / name / "best", test="rows.jsonl")
    stored = json.loads((STORED / name / "best/scores.json").read_text())
    assert results(again)["rows"]["loss"] == pytest.approx(stored["scores"]["loss"], rel=1e-3)


@pytest.mark.parametrize("folder", ["final", "final/adapter"])
def test_a_saved_lora_model_and_its_adapter_load(folder):
    model = load(restore("runs/finished") / folder, trained=False)
    batch = common.Batch([common.Example([5, 9, 4, 7], [8, 3, 6, 0])])
    with torch.no_grad():
        loss = F.cross_entropy(model.head(model(batch).hidden), batch.labels, reduction="sum").item()
    assert loss == pytest.approx(FINISHED["runs/finished/final"], rel=1e-5)
    assert loss != pytest.approx(FINISHED["models/gpt2"], rel=1e-4)


def test_a_finished_run_is_left_as_it_is():
    before = snapshot(restore("runs/finished"))
    with pytest.raises(common.Mistake, match="finished run of other code"):
        command(sft, FINISHED["words"])
    assert snapshot(Path("runs/finished")) == before


def test_a_new_student_learns_from_an_old_store():
    case = RUNS["2-stored_kd"]
    words = [word for word in case["words"] if word not in ("--teacher", "teacher")]
    command(script_of(case), [*words, "--out", "again"])
    assert metrics("again", "loss") == pytest.approx(
        [case["losses"][f"train {n} loss"] for n in (1, 2, 3, 4)], rel=1e-4
    )
