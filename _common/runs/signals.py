"""SIGTERM and SIGUSR1, with which a scheduler asks a job to stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from ..ranks import gather, say


class _Stopped(SystemExit):
    """Unwinds the program from wherever the signal found it."""


class Signals:
    """A signal ends the run in good order: at once, or during training when the step is saved."""

    def __init__(self) -> None:
        self._caught = 0
        self._waits = False
        self._process = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        with ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                before = signal.signal(number, self._catch)
                handlers.callback(signal.signal, number, before)
            try:
                yield
            except _Stopped:
                say(f"Stopped on {signal.Signals(self._caught).name}. The same command resumes the run.")
                raise

    def _catch(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker inherits the handler, but has nothing to save.
            os._exit(128 + number)
        self._caught = number
        if not self._waits:
            self._waits = True  # A second signal must not cut the tidying short.
            raise _Stopped(128 + number)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        self._waits = True
        try:
            yield
        finally:
            self._waits = False
        if self._caught:  # after the last step was saved
            self._catch(self._caught, None)

    def caught(self) -> int:
        """The number of a signal that any rank has caught, or 0."""
        return max(gather(self._caught))
