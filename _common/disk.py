"""Atomic writes, locks and checksums."""

import fcntl
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .distributed import warn
from .errors import Mistake
from .types import Row

FORMAT_VERSION = 4  # of run folders, checkpoints and saved models


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_bytes(path, "".join(line + "\n" for line in lines).encode(errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(partial := path.with_name(path.name + ".partial"), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def append_lines(path: Path, lines: Iterable[str]) -> None:
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(line + "\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


def read_lines(path: Path) -> Iterator[Row]:
    """The records of a JSON Lines log, which may not exist yet."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill may have truncated the last line.
                yield json.loads(line)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def read_stored(path: Path) -> Row:
    """A JSON file that plainkd wrote. One in a newer format is refused."""
    stored = read_json(path)
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        raise Mistake(f"{path} has format version {version}, and this plainkd reads up to {FORMAT_VERSION}; upgrade")
    return stored


def checksum(path: Path) -> int:
    """CRC-32, which is quick enough for checkpoints."""
    total = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            total = zlib.crc32(block, total)
    return total


def sha256(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of a folder. On a file system without locks, such as some Lustre, it only warns."""
    with open(folder / ".lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Mistake(f"another process is still writing {folder}; wait for it, or choose another") from None
        except OSError:
            warn(f"the file system of {folder} has no locks, so nothing stops a second process from writing there")
        os.register_at_fork(after_in_child=lock.close)  # Otherwise a worker that outlives a kill would hold it.
        yield
