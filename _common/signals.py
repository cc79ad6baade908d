"""Ctrl-C, and SIGTERM and SIGUSR1, with which a scheduler asks a job to stop.

A signal ends the run in good order: at once, or during training when the finished steps are saved.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Literal

from .distributed import gather, say
from .errors import Mistake

Mode = Literal["stop", "wait", "give up", "interrupt"]


class Interrupted(Mistake):
    """A signal has cut short some work that can be done again."""


class _Stopped(SystemExit):
    """Unwinds the program from wherever the signal found it."""


class _Signals:
    number = 0  # of the one that was caught
    _mode: Mode = "stop"

    @contextmanager
    def handled(self) -> Iterator[None]:
        self.number, self._mode, self._process = 0, "stop", os.getpid()
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                before = signal.signal(number, self._catch)
                handlers.callback(signal.signal, number, before)
            try:
                yield
            except _Stopped:
                say(f"Stopped on {signal.Signals(self.number).name}. The same command resumes the run.")
                raise

    def _catch(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker inherits the handler, and ends with its parent.
            return
        is_impatient = self.number == number == signal.SIGINT  # A second Ctrl-C doesn't wait for the step.
        self.number = number
        if is_impatient or self._mode == "stop":
            self._mode = "wait"  # A second signal must not cut the tidying short.
            raise _Stopped(128 + number)
        if self._mode == "interrupt":
            raise Interrupted(f"stopped on {signal.Signals(number).name}")

    @contextmanager
    def taken_as(self, mode: Mode) -> Iterator[None]:
        """A signal "wait"s for the step's end, makes an evaluation "give up", or "interrupt"s one rank's own work."""
        before, self._mode = self._mode, mode
        try:
            if self.number and mode == "interrupt":
                raise Interrupted(f"stopped on {signal.Signals(self.number).name}")
            yield
        finally:
            self._mode = before
        if self.number and before == "stop":  # It came after the last step was saved.
            self._catch(self.number, None)

    @property
    def gives_up(self) -> bool:
        return self._mode == "give up" and self.number > 0

    def give_up_together(self) -> None:
        """Every rank calls this, and all raise the error if any has been told to give up."""
        if self._mode == "give up" and any(gather(self.number)):
            raise Interrupted


signals = _Signals()  # A process has one set of handlers.


def interruptible() -> AbstractContextManager[None]:
    """For a wait of one rank's own, such as for a server. A signal ends it with `Interrupted`."""
    return signals.taken_as("interrupt")
