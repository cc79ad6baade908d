"""What a run prints."""

import itertools
import sys
from types import SimpleNamespace

import toy
from helpers import results

from _common.run import log as display


def test_outside_a_terminal_progress_is_a_line_a_minute(monkeypatch, capsys):
    clock = itertools.count(step=20)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    progress = display.Progress(2, 10)
    for step in range(3, 11):
        progress.show(step, {"loss": 1.5, "tokens": 4}, 2000)
    progress.close()
    said = capsys.readouterr()
    left = {3: "02:20", 6: "01:20", 9: "00:20", 10: "00:00"}
    lines = [f"step {step} of 10: loss 1.500, 2,000 tokens/s, {time} left" for step, time in left.items()]
    assert said.out.splitlines() == lines and not said.err


def test_in_a_terminal_it_is_a_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    toy.train(tmp_path)
    said = capsys.readouterr()
    assert "4/4" in said.err and "of 4" not in said.out


def test_the_last_lines_set_the_baselines_beside_the_result_after_a_resume(tmp_path, capsys):
    toy.train(tmp_path, kill_in=3)
    toy.train(tmp_path)
    heading, row, ending = capsys.readouterr().out.splitlines()[-3:]
    assert heading.split() == ["dev", "untrained", "teacher", "trained"]
    assert row.split() == ["loss", "9.467", "0.25", f"{results(tmp_path)['dev']['loss']:.4g}"]
    assert ending.startswith(f"Done. The model is in {tmp_path / 'best'}")
