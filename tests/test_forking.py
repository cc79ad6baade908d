"""The example of docs/forking.md, done as its reader would."""

import importlib.util
import re
import shutil
import sys

import pytest
from helpers import ROOT, SMALL, argv, assert_golden, execute, golden_inputs, metrics, run

import kd


@pytest.fixture
def fork(tmp_path):
    """A folder with the two files, and the page's diff applied."""
    (diff,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text("utf-8"), re.DOTALL)
    assert len(re.findall(r"^\+(?!\+)", diff, re.MULTILINE)) == 9
    for name in ("kd.py", "common.py"):
        shutil.copy(ROOT / name, tmp_path)
    done = execute(["git", "apply"], input=diff, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return tmp_path


def test_the_new_loss_has_its_reference_value_and_gradient(fork):
    spec = importlib.util.spec_from_file_location("forked", fork / "kd.py")
    spec.loader.exec_module(forked := importlib.util.module_from_spec(spec))
    logits, labels, answer, _ = golden_inputs()
    args = forked.Args(teacher="", student="", loss="mixed_kl")
    value = forked.divergence(logits["teacher_logits"][answer], logits["student_logits"][answer], labels[answer], args)
    assert_golden("symmetric_kl", value.mean(), logits)


@pytest.mark.slow
def test_the_two_files_train_on_their_own(fork, tiny, rows):
    flags = {"teacher": tiny(seed=1), "student": tiny(), "train": rows, "steps": 3, "on_policy": 1, "eval_every": 0}
    done = execute([sys.executable, "kd.py", *argv(**SMALL | flags, loss="mixed_kl", mix=1, out="run")], cwd=fork)
    assert done.returncode == 0, done.stderr[-3000:]
    reverse = run(kd, fork / "reverse", loss="reverse_kl", **flags)
    assert metrics(fork / "run", "loss") == pytest.approx(metrics(reverse, "loss"), rel=1e-4)
