"""A model's files, in a folder or on the Hub: finding them, reading one commit of them, and a hash of them."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from .disk import read_json, read_stored
from .errors import Mistake, blame
from .flags import TuneArgs
from .types import Row

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # peft's
TUNING_FLAGS, TUNING_WEIGHTS = "tuning.json", "tuning.safetensors"  # ours, for a tuning that can't be merged
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

_commits: dict[str, str] = {}  # of each Hub name that has been read. A branch may move, so the first file pins it.


@contextmanager
def pinned(commits: Row) -> Iterator[Row]:
    """Read these commits, as a resumed run must. Yields them, and adds those of any other models that are read."""
    _commits.clear()
    _commits.update(commits)
    try:
        yield _commits
    finally:
        _commits.clear()


def at_commit(name: str) -> tuple[str, Any]:
    """Split a Hub name, NAME[@REVISION], into the repository and the revision to read. A folder has no revision."""
    repository, _, revision = name.partition("@")
    return (name, None) if Path(name).exists() else (repository, _commits.get(name) or revision or None)


def find_file(name: str, file: str) -> Path | None:
    """A Hub model's file is fetched into the cache."""
    source, revision = at_commit(name)
    found = cached_file(source, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    if found and not Path(source).exists():
        _commits.setdefault(name, Path(found).parent.name)
    return Path(found) if found else None


def read_files(name: str, files: Iterable[str]) -> dict[str, bytes]:
    """Those of the files that the model has. By the time that it is saved, they may have changed or be out of reach."""
    return {file: path.read_bytes() for file in files if (path := find_file(name, file))}


def _need_file(name: str, file: str) -> Path:
    found = find_file(name, file)
    if found is None:
        raise Mistake(f"can't find {file} in {name}")
    return found


# --- Folders that hold only what was added to a model ---


def _adapter_config(name: str) -> Row | None:
    """A Hub repository that has whole weights beside an adapter is read as the whole model."""
    path = find_file(name, ADAPTER_CONFIG)
    if path is None or (name in _commits and any(find_file(name, file) for file in _WEIGHTS)):
        return None
    return read_json(path)


def lineage(name: str) -> list[str]:
    """`name`, and if that holds only what was added to a model, that model, and so on down to pretrained weights."""
    adapter = _adapter_config(name)
    if adapter is None:
        return [name, str(Path(name, "base"))] if stored_tuning(name) else [name]
    base = adapter["base_model_name_or_path"]
    if adapter.get("revision") and not Path(base).exists():
        base += "@" + adapter["revision"]
    return [name, *lineage(base)]


def adapters_in(name: str) -> list[tuple[Row, Path]]:
    """The config and the weights' file of each peft adapter that lies over the base, from the top."""
    configs = {source: _adapter_config(source) for source in lineage(name)}
    return [(config, _need_file(source, ADAPTER_WEIGHTS)) for source, config in configs.items() if config]


def stored_tuning(name: str) -> TuneArgs | None:
    """The flags of a folder whose --tune mode has weights that can't be merged."""
    path = Path(name, TUNING_FLAGS)
    if not path.exists():
        return None
    with blame(f"can't read {path}", ValueError, KeyError, TypeError):
        return TuneArgs(**read_stored(path)["flags"])


# --- Fingerprints, by which a resumed run checks that its models haven't changed ---

_PIECES = 256
_PIECE_BYTES = 4096


def fingerprint(name: str) -> str:
    """A hash of a model's weights and config, which doesn't depend on where the files are."""
    digest = hashlib.sha256()
    with blame(f"can't read the weights of {name}", OSError, ValueError, KeyError):
        for adapter, weights in adapters_in(name):
            digest.update(repr([adapter.get(key) for key in ("r", "lora_alpha", "use_rslora")]).encode())
            digest.update(_sample(weights))
        if stored_tuning(name):
            digest.update(_sample(Path(name, TUNING_WEIGHTS)))
        base = lineage(name)[-1]
        config = read_json(_need_file(base, "config.json"))
        for path in _weight_files(base, config):
            digest.update(_sample(path))
    for key in ("transformers_version", "_name_or_path"):
        config.pop(key, None)
    digest.update(json.dumps(config, sort_keys=True).encode())
    return digest.hexdigest()


def _weight_files(name: str, config: Row) -> list[Path]:
    for file in filter(None, [*_WEIGHTS, config.get("transformers_weights")]):
        found = find_file(name, file)
        if found and file.endswith(".json"):
            shards = set(read_json(found)["weight_map"].values())
            return [_need_file(name, shard) for shard in sorted(shards)]
        if found:
            return [found]
    raise Mistake("can't find model.safetensors or pytorch_model.bin")


def _sample(path: Path) -> bytes:
    """A file's size, and evenly spaced pieces of it."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with open(path, "rb") as file:
        for number in range(_PIECES):
            file.seek(size * number // _PIECES)
            pieces.append(file.read(_PIECE_BYTES))
    return b"".join(pieces)
