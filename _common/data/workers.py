"""A long job on the cores that there are, and word of how far it has come."""

import gc
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

from tqdm import tqdm

from ..aliases import T
from ..ranks import rank, say

_MOST_WORKERS = 16  # The one process that reads the rows can't feed more.
_SECONDS_BETWEEN_LINES = 60


def cores() -> int:
    """That this process may use. OMP_NUM_THREADS says nothing here, since torchrun sets it to 1."""
    if sys.platform != "linux":  # Elsewhere it isn't safe to fork.
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def map_in_workers(work: Callable[[Any], T], items: Iterable[Any], workers: int) -> Generator[T, None, None]:
    """`map`, in forked processes, which hold one item each. `work` must change nothing, and use no GPU.

    Whatever a worker fails to do is done again here, so an error is raised as it would be without workers.
    """
    items = iter(items)
    yield from map(work, islice(items, 2))  # A short job is done before a worker could start.
    if workers == 1:
        yield from map(work, items)
        return

    busy: deque[tuple[Connection, Any]] = deque()
    with ExitStack() as cleanup:
        for item in islice(items, workers):
            pipe = _start(work, cleanup)
            _send(pipe, item)
            busy.append((pipe, item))
        for item in items:
            pipe, earlier = busy.popleft()
            result = _receive(pipe, work, earlier)
            _send(pipe, item)
            busy.append((pipe, item))
            yield result
        for pipe, item in busy:
            yield _receive(pipe, work, item)


def _start(work: Callable[[Any], Any], cleanup: ExitStack) -> Connection:
    """Forking spares each worker the import of torch, and `work` need not be picklable."""
    ours, theirs = multiprocessing.Pipe()
    cleanup.callback(ours.close)
    worker = multiprocessing.get_context("fork").Process(target=_serve, args=(work, theirs, ours))
    with theirs, suppress(OSError):  # With no memory to fork, the pipe is dead and its items come back to us.
        worker.start()
        cleanup.callback(worker.join)
        cleanup.callback(worker.kill)
    return ours


def _serve(work: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # so that the pipe, and with it this worker, ends when the parent is killed
    gc.freeze()  # The parent's objects, which may lie on a GPU, are not ours to free.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads don't survive a fork.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # The parent decides what a signal means.
    with suppress(Exception):
        while True:
            pipe.send(work(pipe.recv()))


def _send(pipe: Connection, item: Any) -> None:
    try:
        pipe.send(item)
    except Exception:  # The worker has gone, or the item can't be pickled.
        pipe.close()


def _receive(pipe: Connection, work: Callable[[Any], T], item: Any) -> T:
    with suppress(EOFError, OSError):
        return pipe.recv()
    return work(item)


def with_progress(items: Iterable[T], what: str, unit: str, total: int | None = None) -> Iterator[T]:
    """In a terminal, a bar once the job takes a while. In a log, a plain line each minute."""
    if sys.stderr.isatty():
        yield from tqdm(items, what, total, leave=False, unit=f" {unit}", delay=5, disable=rank() > 0)
        return
    out_of = f" of {total:,}" if total else ""
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            say(f"{what}: {done:,}{out_of} {unit}")
            last_line = time.monotonic()
        yield item
