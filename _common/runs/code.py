"""Which file a run was started from, so that a fork is never taken for the script that it was copied from."""

import hashlib
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..aliases import Row
from ..args import Args


@dataclass(frozen=True)
class Code:
    name: str
    text: bytes

    @property
    def entry(self) -> Row:
        """How config.json lists it."""
        return {"file": self.name, "sha256": hashlib.sha256(self.text).hexdigest()}

    def copy_into(self, out: Path) -> None:
        path = copy_of(self.entry, out)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.text)


def copy_of(entry: Row, out: Path) -> Path:
    return out / "code" / entry["sha256"][:8] / entry["file"]


def find_code(script: str, args: Args, caller: str | None) -> Code | None:
    """The file that made the run or that declares its flags. A notebook has neither."""
    found = []
    for file in filter(None, [caller, _declaring_file(type(args))]):
        with suppress(OSError):
            found.append(Code(Path(file).name, Path(file).read_bytes()))
    # A fork may import either `main` or `Args` from its script. Then the other file is the fork.
    forks = [code for code in found if code.name != f"{script}.py"]
    return next(iter(forks + found), None)


def _declaring_file(kind: type) -> str | None:
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if kind is Args or names.get(kind.__name__) is not kind:
        return None
    return names.get("__file__")
