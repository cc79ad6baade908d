"""What users stored with the first release (fc8f867) still opens, and their copies of its scripts still run.

Every expected value comes from that release's own code, through make_format_1.py. If one differs, mend the product.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pins
import pytest
from processes import finish

import common

LAYOUTS = pins.stored("layouts")
RUNS = pins.stored("runs")
WEIGHTS = pins.stored("weights")
FINISHED = pins.stored("finished")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """The stored commands name their models and rows relative to the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("models", "student", "teacher", "data"):
        Path(name).symlink_to(pins.STORED / name)
    shutil.copy(pins.STORED / "rows.jsonl", ".")


def restore(folder):
    return Path(shutil.copytree(pins.STORED / folder, folder))


def assert_losses(out, expected, rel=1e-4):
    found = pins.losses(out)
    assert {key: found.get(key) for key in expected} == pytest.approx(expected, rel=rel)


def assert_resumed(case):
    """The first two steps keep their timings, which a run that began again would not."""
    before = pins.records(pins.STORED / case["out"])
    assert pins.records(case["out"])[: len(before)] == before
    assert_losses(case["out"], case["losses"])
    assert Path(case["out"], "results.json").exists()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_begun_run_knows_its_rows_and_encodes_them_as_it_did(name):
    case = LAYOUTS[name]
    script = pins.module(case["config"]["script"])
    Path("run").mkdir()
    Path("run/config.json").write_text(json.dumps(case["config"]))
    Path("run/metrics.jsonl").touch()  # With config.json alone, a run has not begun and takes any rows.
    rows = "".join(json.dumps(row) + "\n" for row in case["rows"])

    Path("rows.jsonl").write_text(rows.replace("cat", "cow", 1))
    with pytest.raises(common.Mistake, match="--train has changed"):
        pins.run(script, case["words"])

    Path("rows.jsonl").write_text(rows)
    pins.run(script, case["words"])
    assert_losses("run", case["losses"], rel=1e-5)


@pytest.mark.parametrize("name", WEIGHTS)
def test_the_trained_weights_keep_their_names(name):
    case = WEIGHTS[name]
    shapes, loss = pins.named_weights(f"models/{case['family']}", case["words"])
    assert shapes == case["shapes"]
    assert loss == pytest.approx(case["loss"], rel=1e-5)


@pytest.mark.parametrize("source", [pins.module, pins.fork], ids=["current", "fork"])
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_to_the_same_losses(name, source):
    case = RUNS[name]
    restore(case["out"])
    pins.run(source(case["script"]), [*case["words"], "--parallel", "ddp"])
    assert_resumed(case)


def test_a_recipe_that_asks_for_the_papers_scoring_resumes_its_stopped_run():
    case = RUNS["kd-seqkd"]
    restore(case["out"])
    pins.run(pins.module("kd"), [*case["words"], "--paper-scoring", "--out", case["out"]])
    assert_resumed(case)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_two_ranks():
    case = RUNS["sft-fsdp"]
    out = restore(case["out"])
    flags = json.loads((out / "config.json").read_text())["flags"]
    given = {name: value for name, value in flags.items() if f"--{name.replace('_', '-')}" in case["words"]}
    finish("sft", out, ranks=2, **given)
    assert_resumed(case)


def test_seqkd_goes_on_from_half_of_the_teachers_answers():
    case = RUNS["kd-seqkd"]
    stored, out = pins.STORED / case["out"], Path(case["out"])
    out.mkdir(parents=True)
    shutil.copy(stored / "config.json", out)
    answers = (stored / "seqkd.jsonl").read_bytes()
    (out / "seqkd.jsonl.partial").write_bytes(answers[: len(answers) // 2])
    pins.run(pins.module("kd"), case["words"])
    assert_losses(out, case["losses"])


@pytest.mark.parametrize("folder", ["final", "final/adapter"])
def test_a_saved_lora_model_and_its_adapter_load(folder):
    out = restore("runs/finished")
    loss = pins.loss_on_fixed_ids(pins.load(out / folder, trained=False))
    assert loss == pytest.approx(FINISHED["runs/finished/final"], rel=1e-5)
    assert loss != pytest.approx(FINISHED["models/gpt2"], rel=1e-4)


def test_a_finished_run_is_not_trained_again():
    out = restore("runs/finished")
    with pytest.raises(SystemExit) as ended:
        pins.run(pins.module("sft"), FINISHED["words"])
    assert ended.value.code == 0
    assert pins.records(out) == pins.records(pins.STORED / out)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "sft-fsdp"])
def test_a_fork_starts_a_run_and_logs_what_the_current_script_does(name):
    case = RUNS[name]
    words = [*case["words"], "--steps", "2", "--save-every", "0"]
    if case["script"] != "rank_ft":
        words += ["--best-metric", "rougeL"]  # so that the dev rows are answered too
    pins.run(pins.fork(case["script"]), [*words, "--out", "fork"])
    pins.run(pins.module(case["script"]), [*words, "--out", "current"])
    forked = pins.records("fork")
    assert {"train", "dev"} <= {record["split"] for record in forked}
    current = [record for record in pins.records("current") if record["split"] not in ("dev/untrained", "dev/teacher")]
    for theirs, ours in zip(forked, current, strict=True):
        assert ours["split"] == theirs.pop("split")
        expected = {key: value for key, value in theirs.items() if key not in ("seconds", "peak_gib")}
        assert {key: ours.get(key) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_the_released_scripts_are_verbatim():
    found = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in pins.RELEASED.glob("*.py")}
    assert found == pins.stored("scripts")
