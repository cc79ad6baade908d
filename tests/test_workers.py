"""Workers change neither results nor errors, and don't outlive their parent."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
from helpers import ROOT

from _common.data import workers
from _common.data.workers import map_in_workers, with_progress


@pytest.mark.parametrize("size", [0, 1, 3, 20])
def test_results_come_in_order(size):
    assert list(map_in_workers(str, range(size), 3)) == list(map(str, range(size)))


def test_every_worker_works_and_none_is_left():
    others = set(map_in_workers(lambda _: os.getpid(), range(20), 3)) - {os.getpid()}
    assert len(others) == 3
    for pid in others:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_items_are_taken_only_as_they_are_needed():
    items = count()
    results = map_in_workers(str, items, 2)
    assert [next(results) for _ in range(10)][-1] == "9"
    assert next(items) <= 13
    results.close()


def test_a_workers_error_is_raised_here():
    with pytest.raises(ZeroDivisionError):
        list(map_in_workers(lambda item: 1 / (item - 7), range(20), 2))


def test_the_items_of_a_worker_that_dies_are_not_lost():
    parent = os.getpid()

    def work(item):
        if item == 7 and os.getpid() != parent:
            os._exit(1)
        return item

    assert list(map_in_workers(work, range(20), 2)) == list(range(20))


@pytest.mark.slow
def test_workers_end_with_a_killed_parent():
    """They share its standard output, whose end of file shows that all have gone."""
    code = """
import time
from _common.data.workers import map_in_workers
for result in map_in_workers(int, range(20), 3):
    if result == 10:
        print(flush=True)
        time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, process_group=0) as parent:
        assert parent.stdout.readline()
        parent.kill()
        ended = select.select([parent.stdout], [], [], 60)[0]
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
    assert ended


def test_progress_in_a_log_is_a_line_a_minute(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(workers, "time", SimpleNamespace(monotonic=lambda: clock.now))
    for _ in with_progress(range(150), "answering", "batches", 150):
        clock.now += 1
    assert capsys.readouterr() == ("answering: 60 of 150 batches\nanswering: 120 of 150 batches\n", "")
