"""Files that are whole or absent, whenever the process is killed; and ways to know a file again."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .aliases import Row
from .errors import Mistake

FORMAT_VERSION = 2  # of run folders, checkpoints and saved models


def write_json(path: Path, value: Any) -> None:
    write_lines(path, [json.dumps(value, indent=2, ensure_ascii=False)])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    with open(partial, "w", encoding="utf-8") as file:
        for line in lines:
            file.write(line + "\n")
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def read_stored(path: Path) -> Row:
    """A JSON file of ours, which carries its format's version."""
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
