"""A run records which file trained it."""

import hashlib
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import toy

import common

TEXT = Path(toy.__file__).read_text()
EDITED = TEXT.replace("weight - 3", "weight - 4")


def fork(folder, text, out="run", **options):
    (folder / "mine.py").write_text(text)
    with pytest.MonkeyPatch.context() as patch:  # as `python mine.py` would have it
        patch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=folder / "mine.py"))
        runpy.run_path(str(folder / "mine.py"))["train"](out and folder / out, **options)


def recorded(out):
    """The texts that config.json lists, from their copies."""
    texts = []
    for entry in json.loads((out / "config.json").read_text())["code"]:
        text = (out / "code" / entry["sha256"][:8] / "mine.py").read_text()
        assert entry == {"file": "mine.py", "sha256": hashlib.sha256(text.encode()).hexdigest()}
        texts.append(text)
    return texts


def test_changed_code_is_said_and_recorded_and_the_run_goes_on(tmp_path, capsys):
    fork(tmp_path, TEXT, kill_in=2)
    fork(tmp_path, TEXT, kill_in=3)
    assert not capsys.readouterr().err and recorded(tmp_path / "run") == [TEXT]
    fork(tmp_path, EDITED)
    said = capsys.readouterr()
    assert "the code has changed: mine.py differs from" in said.err and "after step 2" in said.out
    assert recorded(tmp_path / "run") == [TEXT, EDITED]


def test_a_finished_run_of_other_code_is_refused(tmp_path):
    fork(tmp_path, TEXT)
    with pytest.raises(SystemExit, match="0"):
        fork(tmp_path, TEXT)
    with pytest.raises(common.Mistake, match="finished run of other code than this mine.py"):
        fork(tmp_path, EDITED)
    assert recorded(tmp_path / "run") == [TEXT]


def test_a_fork_gets_a_default_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.train("")
    fork(tmp_path, EDITED, out="")
    assert sorted(folder.name.partition("-")[0] for folder in Path("runs").iterdir()) == ["mine", "toy"]


@pytest.mark.parametrize(("kill_in", "trainer"), [(1, EDITED), ("test", TEXT)], ids=["before", "after"])
def test_code_that_took_no_step_that_counts_is_not_listed(tmp_path, kill_in, trainer):
    fork(tmp_path, TEXT, kill_in=kill_in)
    fork(tmp_path, EDITED)
    assert recorded(tmp_path / "run") == [trainer]


def test_a_fork_that_declares_flags_and_imports_main_is_the_code(tmp_path):
    text = "import dataclasses, toy\n@dataclasses.dataclass\nclass Args(toy.Args): pass\n"
    text += f"toy.main(Args(out={str(tmp_path / 'run')!r}, steps=1))\n"
    (tmp_path / "mine.py").write_text(text)
    runpy.run_path(str(tmp_path / "mine.py"))
    assert recorded(tmp_path / "run") == [text]
