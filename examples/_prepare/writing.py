"""Writing rows, so that either every output changes or none does."""

import filecmp
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from .reading import InputError, Row

Lines = Iterator[bytes | None]  # None stands for a dropped row.


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and doesn't obey them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def encode(row: Row) -> bytes:
    line = json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"
    return line.encode()


def _check_output(path: Path, inputs: list[Path]) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a file; choose another --out")
    for source in inputs:
        if path.samefile(source):
            raise InputError(f"{path} is an input; choose another --out")


def _write_draft(draft: Path, lines: Lines) -> str:
    """Write the lines, and return their count in words."""
    draft.parent.mkdir(parents=True, exist_ok=True)
    written = dropped = 0
    with draft.open("wb") as file:
        for line in lines:
            if line is None:
                dropped += 1
            else:
                file.write(line)
                written += 1
    return f"{written} rows written, {dropped} dropped"


def write(outputs: Mapping[Path, Lines], inputs: list[Path], overwrite: bool) -> None:
    """Write every file under a temporary name, and rename them only once all are complete and allowed."""
    drafts = {}
    for path in outputs:
        _check_output(path, inputs)
        drafts[path] = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    counts = {}
    try:
        for path, draft in drafts.items():
            counts[path] = _write_draft(draft, outputs[path])
            must_stay = path.exists() and not overwrite
            if must_stay and not filecmp.cmp(path, draft, shallow=False):
                raise InputError(f"{path} exists with different content; add --overwrite or choose another --out")
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
    for path, count in counts.items():
        print(visible(f"{path}: {count}"))
