"""Baselines and samples in the log, each once however often the run is stopped."""

import pytest
import toy
from helpers import metrics, read_lines
from processes import records

import common


@pytest.mark.parametrize("kill_in", [1, 3])
def test_baselines_are_scored_once_and_stand_first(tmp_path, capsys, kill_in):
    toy.train(tmp_path, kill_in=kill_in)
    toy.train(tmp_path)
    assert capsys.readouterr().out.count("dev, teacher") == 1
    untrained, teacher, *rest = records(tmp_path)
    assert untrained == {"split": "dev/untrained", "step": 0, "loss": pytest.approx(9 + 7 / 15)}
    assert teacher == {"split": "dev/teacher", "step": 0, "loss": 0.25}
    assert {record["split"] for record in rest} == {"train", "dev", "held"}


def test_baselines_alone_do_not_bind_a_folder_and_go_with_their_command(tmp_path, capsys):
    def fail(*_):
        raise toy.Killed

    for seed in (0, 0, 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(common.Run, "log", fail)
            toy.train(tmp_path, seed=seed, kill_in=1)
    assert capsys.readouterr().out.count("dev, teacher") == 2
    assert len(metrics(tmp_path, split="dev/teacher")) == 1


def test_without_dev_rows_no_baselines_are_needed(tmp_path):
    with common.Run("toy", toy.Args(out=str(tmp_path))) as run:
        run.begin(toy.DATA._replace(dev=None))
        assert not run.needs_baselines


def test_samples_are_thinned_and_stand_once(tmp_path):
    flags = {"steps": 200, "eval_every": 0, "save_every": 100}
    toy.train(tmp_path, kill_in=135, **flags)
    with open(tmp_path / "samples.jsonl", "a") as file:
        file.write('{"step": 13')  # as a kill may leave it
    toy.train(tmp_path, **flags)
    expected = [{"step": n, "prompt": f"prompt {n}", "answer": f"answer {n}"} for n in range(1, 200, 10)]
    assert read_lines(tmp_path / "samples.jsonl") == expected


def test_a_samples_text_stays_text(tmp_path, capsys):
    text = "\x1b[2Jé\n\u2028"
    with common.Run("toy", toy.Args(out=str(tmp_path))) as run:
        run.log_samples(1, [text] * 9, [text] * 9)
    assert "\x1b" not in capsys.readouterr().out
    assert read_lines(tmp_path / "samples.jsonl") == [{"step": 1, "prompt": text, "answer": text}] * 4
