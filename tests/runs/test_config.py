"""What may change when a run resumes, and what is refused by name."""

import json
from datetime import date

import pytest
import toy
from processes import snapshot

import common
import sft


@pytest.mark.parametrize("kill_in", [2, None])
def test_a_changed_flag_or_script_is_refused(tmp_path, kill_in):
    before = snapshot(toy.train(tmp_path, kill_in=kill_in))
    with pytest.raises(common.Mistake, match="--seed was 0, now 1"):
        toy.train(tmp_path, seed=1)
    with pytest.raises(common.Mistake, match="a run of toy.py"), common.Run("kd", toy.Args(out=str(tmp_path))):
        pass
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("name", "role"), [("student", "starts from"), ("teacher", "learns from")])
def test_swapped_weights_are_refused(tmp_path, capsys, name, role):
    sources = {"student": toy.Source(), "teacher": toy.Source("teacher", trained=False)}
    before = snapshot(toy.train(tmp_path, sources=sources.values(), kill_in=3))
    sources[name].content = "second"
    with pytest.raises(common.Mistake, match=f"the weights of {name}, which the run {role}, have changed"):
        toy.train(tmp_path, sources=sources.values())
    assert snapshot(tmp_path).items() >= before.items()
    sources[name].content = "first"
    toy.train(tmp_path, sources=sources.values())
    assert "after step 2" in capsys.readouterr().out


def test_a_finished_run_with_other_weights_is_refused(tmp_path):
    toy.train(tmp_path, sources=[toy.Source()])
    with pytest.raises(common.Mistake, match="the weights of student"):
        toy.train(tmp_path, sources=[toy.Source(content="second")])


def test_a_run_that_recorded_no_weights_records_them_when_it_resumes(tmp_path):
    toy.train(tmp_path, kill_in=2)
    toy.train(tmp_path, sources=[toy.Source()], kill_in=3)
    with pytest.raises(common.Mistake, match="the weights of student"):
        toy.train(tmp_path, sources=[toy.Source(content="second")])


def test_a_resumed_run_keeps_the_day_that_it_began(tmp_path):
    path = toy.train(tmp_path, kill_in=2) / "config.json"
    config = json.loads(path.read_text())
    assert 0 <= (date.today() - date.fromisoformat(config["date"])).days <= 1
    path.write_text(json.dumps(config | {"date": "2020-02-02"}))
    args = toy.Args(out=str(tmp_path), **toy.FLAGS)
    with common.Run("toy", args):
        assert args.template_date == "2020-02-02"


def test_the_default_folder_follows_the_flags_that_matter():
    def folder(**flags):
        return common.Run("sft", sft.Args(model="m", **flags)).out

    assert folder() == folder(micro_batch_size=1, parallel="fsdp", check=True)
    assert len({folder(), folder(lr=0.5), folder(train=("a",))}) == 3


def test_a_newer_format_is_refused(tmp_path):
    config = toy.train(tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"format_version": 4', '"format_version": 5'))
    with pytest.raises(common.Mistake, match="format version 5"):
        toy.train(tmp_path)
