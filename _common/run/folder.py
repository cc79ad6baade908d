"""A run's folder on the disk: whether it is ours, its lock, and folders in it that are whole or absent."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from ..data.leaks import RECORD
from ..disk import checksum, locked, read_stored
from ..distributed import on_rank_zero, rank, wait_for_ranks
from ..errors import Mistake
from ..types import Row
from .log import TRACKERS, holds_only_baselines

SCRATCH = ".rows"  # the cache of tokenised rows
UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)  # what reading a damaged record raises


def read_config(out: Path) -> Row:
    """The folder's config.json, or nothing if no run has got that far."""
    if not _names(out) - {".lock", SCRATCH, RECORD, "config.json.partial"}:
        return {}
    with suppress(*UNREADABLE):
        config = read_stored(out / "config.json")
        if config.keys() >= {"script", "flags", "data"}:
            return config
    raise Mistake("it holds files, but no run of ours; choose another")


def has_begun(out: Path) -> bool:
    """Whether the folder holds work that a changed command would spoil."""
    preparations = {".lock", SCRATCH, "config.json", "config.json.partial", "metrics.jsonl.partial", "code"}
    preparations |= {"predictions", RECORD, ".best.partial", *TRACKERS}
    work = _names(out) - preparations
    with suppress(*UNREADABLE):
        if read_stored(out / "best/scores.json")["step"] == 0:  # the model that it starts from
            work.remove("best")
    if work == {"metrics.jsonl"}:
        return not holds_only_baselines(out)
    return bool(work)


def is_finished(out: Path) -> bool:
    return (out / "results.json").exists()


def _names(out: Path) -> set[str]:
    return set(os.listdir(out)) if out.exists() else set()


@contextmanager
def claim(out: Path) -> Iterator[None]:
    """Make the folder and keep other processes out of it."""
    read_config(out)  # Someone else's folder gets no lock file either.
    out.mkdir(parents=True, exist_ok=True)
    with locked(out):
        shutil.rmtree(out / SCRATCH / "once", ignore_errors=True)
        (out / SCRATCH).mkdir(exist_ok=True)
        for name in ("best", "final"):  # A kill between two renames leaves only the old one.
            old = _hidden(out / name, "replaced")
            if old.exists() and not (out / name).exists():
                old.rename(out / name)
        try:
            yield
        except Mistake:
            if _names(out) == {".lock", SCRATCH}:  # A mistake leaves nothing behind.
                shutil.rmtree(out / SCRATCH, ignore_errors=True)
                (out / ".lock").unlink()
            raise
        finally:
            if is_finished(out):
                shutil.rmtree(out / SCRATCH, ignore_errors=True)


@contextmanager
def replacing(folder: Path, seal: Callable[[], None] | None = None, keep_old_as: Path | None = None) -> Iterator[Path]:
    """A folder for all ranks to write into, which takes `folder`'s place only once it is whole and on the disk.

    Rank 0 calls `seal` when all have written.
    """
    new = _hidden(folder, "partial")
    try:
        on_rank_zero(partial(_make_empty, new))
        yield new
        _wait_for_writers(folder)
        if seal:
            on_rank_zero(seal)
        on_rank_zero(partial(_publish, new, folder, keep_old_as))
    except (Exception, CheckpointException) as error:
        # A rank that fails leaves at once, which frees the others from whichever collective they are in.
        if rank() == 0:
            shutil.rmtree(new, ignore_errors=True)
        if not _is_failure_to_write(error):
            raise
        cause = str(error).strip().rpartition("\n")[2]
        raise OSError(errno.ENOSPC, f"can't write {folder}, so the disk may be full ({cause})") from None


def _is_failure_to_write(error: BaseException) -> bool:
    if isinstance(error, OSError | SafetensorError | CheckpointException):
        return True
    return "(os error " in str(error)  # The tokenizers library raises a bare Exception.


def _wait_for_writers(folder: Path) -> None:
    try:
        wait_for_ranks()
    except RuntimeError:
        raise OSError(f"another rank stopped while it wrote {folder.name}") from None


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _publish(new: Path, folder: Path, keep_old_as: Path | None) -> None:
    for path in _files(new):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    old = _hidden(folder, "replaced")
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(keep_old_as or old)
    new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def remove(folder: Path) -> None:
    """Remove a folder, if it is there, so that no kill leaves half of it under its name."""
    doomed = _hidden(folder, "partial")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def set_aside(folder: Path) -> None:
    folder.rename(f"{folder}.damaged-{time.time_ns()}")


def checksums(folder: Path, pattern: str = "*") -> dict[str, int]:
    return {str(path.relative_to(folder)): checksum(path) for path in _files(folder) if path.match(pattern)}


def matches(folder: Path, expected: dict[str, int]) -> bool:
    """Whether the files that had these checksums still do. Files that were added since are no damage."""
    return all(checksum(folder / name) == value for name, value in expected.items())


def _files(folder: Path) -> list[Path]:
    return sorted(filter(Path.is_file, folder.rglob("*")))


def _hidden(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")
