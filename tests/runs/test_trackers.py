"""--report-to, read back by each tracker's own reader. Weights & Biases is only ever offline here."""

import importlib.util
import json
import re
import signal

import pytest
import toy
from helpers import metrics, run, write_rows
from processes import finish, signal_in_step, spawn
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import common
import sft


@pytest.fixture
def flags(tiny, rows):
    return {"model": tiny(), "train": rows, "dev": rows, "test": rows, "steps": 4, "eval_every": 2, "save_every": 2}


@pytest.mark.slow
def test_tensorboard_has_every_step_once_after_a_kill(flags, tmp_path):
    out, flags = tmp_path / "run", flags | {"report_to": "tensorboard"}
    assert spawn("sft", out, 2, (signal_in_step, 4, signal.SIGKILL), **flags).statuses[0] == -signal.SIGKILL
    finish("sft", out, 2, **flags)
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    for split, name in (("train", "loss"), ("dev", "rougeL"), ("rows", "rougeL")):
        events = board.Scalars(f"{split}/{name}")
        assert [event.step for event in events] == metrics(out, "step", split)
        assert [event.value for event in events] == pytest.approx(metrics(out, name, split))


def test_tensorboard_has_the_baselines_and_the_samples_once(tmp_path):
    for kill_in in (1, 8, None):
        toy.train(tmp_path, kill_in=kill_in, steps=10, save_every=5, report_to=("tensorboard",))
    board = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, *event.tensor_proto.float_val) for event in board.Tensors("dev/teacher/loss")] == [(0, 0.25)]
    samples = [(event.step, event.tensor_proto.string_val[0]) for event in board.Tensors("samples/text_summary")]
    assert samples == [(1, b"    prompt 1\n    -> answer 1"), (6, b"    prompt 6\n    -> answer 6")]


def offline_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, lines = path.read_bytes(), 7, []  # a header, and then records that each have a 7-byte frame
    assert len(data) < 2**15  # or else they would be cut into blocks
    while at < len(data):
        length = int.from_bytes(data[at + 4 : at + 6], "little")
        record, at = Record.FromString(data[at + 7 : at + 7 + length]), at + 7 + length
        if record.HasField("history"):
            lines.append({x.key or "/".join(x.nested_key): json.loads(x.value_json) for x in record.history.item})
    return lines


@pytest.mark.slow
def test_wandb_goes_on_under_one_id_after_a_signal(flags, tmp_path):
    out, flags = tmp_path / "run", flags | {"report_to": "wandb"}
    ended = spawn("sft", out, fault=(signal_in_step, 2, signal.SIGTERM), **flags)
    assert ended.statuses == [143] and "Traceback" not in ended.err
    finish("sft", out, **flags)
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    history = [line for path in files for line in offline_history(path)]
    losses = [(line["step"], line["train/loss"]) for line in history if "train/loss" in line]
    assert losses == list(enumerate(metrics(out, "loss"), 1))
    assert [line["dev/rougeL"] for line in history if "dev/rougeL" in line] == metrics(out, "rougeL", "dev")


@pytest.mark.slow
def test_wandb_gets_no_text_of_the_rows_or_the_flags(tiny, tmp_path):
    rows = [{"prompt": f"secretprompt {n}", "completion": "secretanswer", "category": "secretgroup"} for n in range(12)]
    flags = {"student": tiny(spell={}), "teacher_system": "secretsystem", "template": "secretformat {prompt}"}
    flags |= {"train": write_rows(tmp_path / "secretfile.jsonl", rows), "steps": 2, "max_prompt_length": 60}
    ended = finish("examples.forks.context_kd", tmp_path / "run", report_to="wandb", **flags)
    assert "secretprompt" in ended.out
    # All but its debug logs, which stay on the machine, is what `wandb sync` would send.
    sent = [
        path for path in tmp_path.glob("run/wandb/offline-run-*/**/*") if path.is_file() and "logs" not in path.parts
    ]
    content = b"".join(path.read_bytes() for path in sent)
    assert b"train/loss" in content and b"batch_size" in content
    assert not re.findall(rb".{0,30}secret.{0,30}", content)


def test_a_missing_tracker_is_named_before_anything_is_made(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(common.Mistake, match="pip install wandb"):
        run(sft, tmp_path / "run", report_to="wandb", **flags)
    assert not (tmp_path / "run").exists()
