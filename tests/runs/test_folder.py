"""A folder is claimed only if it is ours and free, and whatever is in it is whole or absent."""

import errno
import itertools
import os
import shutil

import pytest
import toy
from processes import assert_identical, snapshot

import common


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_that_is_not_ours_is_left_untouched(tmp_path, name):
    (tmp_path / name).write_text('{"model_type": "gpt2"}')
    before = snapshot(tmp_path)
    with pytest.raises(common.Mistake, match="no run of ours"):
        toy.train(tmp_path)
    assert snapshot(tmp_path) == before


def test_a_run_that_is_being_written_is_left_untouched(tmp_path):
    with common.Run("toy", toy.Args(out=str(tmp_path))) as held:
        (held.scratch / "rows.arrow").write_text("in use")
        before = snapshot(tmp_path)
        with pytest.raises(common.Mistake, match="another process"):
            toy.train(tmp_path)
        assert snapshot(tmp_path) == before


def test_the_tokenised_rows_stay_until_the_run_is_finished(tmp_path):
    with common.Run("toy", toy.Args(out=str(tmp_path))) as run:
        (run.scratch / "rows.arrow").write_text("kept")
    toy.train(tmp_path, kill_in=2)
    assert (run.scratch / "rows.arrow").read_text() == "kept"
    toy.train(tmp_path)
    assert not run.scratch.exists()


@pytest.mark.parametrize("save_every", [0, 2])
def test_a_run_resumes_from_what_is_on_the_disk_before_any_rename_or_removal(tmp_path, monkeypatch, save_every):
    """The folder is copied at each such moment, which is what a kill there would leave."""
    whole, numbers = tmp_path / "whole", itertools.count()

    def copying_first(change):
        def both(*arguments, **options):
            shutil.copytree(whole, tmp_path / f"cut-{next(numbers)}")
            return change(*arguments, **options)

        return both

    monkeypatch.setattr(toy, "dev_loss", lambda step, _: [3, 2, 1, 2][step - 1])
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        toy.train(whole, save_every=save_every, keep=1)
    assert next(numbers) > 20
    for out in tmp_path.glob("cut-*"):
        if not (out / "results.json").exists():
            toy.train(out, save_every=save_every, keep=1)
        assert_identical(out, whole)
        for name in ("predictions/dev.jsonl", "samples.jsonl"):
            assert (out / name).read_text() == (whole / name).read_text()
        assert not list(out.rglob("*.damaged-*"))


def test_a_file_system_without_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert (toy.train(tmp_path) / "results.json").exists()
