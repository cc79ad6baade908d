"""Tensors in torch.distributed.checkpoint's format, read without running anything that the files name."""

import pickle
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from ..errors import Mistake, blame
from ..ranks import patient_group

_PLAIN_DATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        dcp.save(tensors, checkpoint_id=folder, process_group=patient_group())


def load_tensors(make_room: Callable[[Mapping[str, Any]], dict[str, Tensor]], folder: Path) -> None:
    """`make_room` is told which tensors there are, and returns those to fill."""
    reader = _Reader(folder)
    tensors = make_room(reader.index.state_dict_metadata)
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load(tensors, storage_reader=reader, process_group=patient_group())
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, pickle.UnpicklingError):
            raise Mistake("it holds something other than tensors, which was not run") from None
        raise cause from None


class _Reader(dcp.FileSystemReader):
    """torch's own reader trusts the pickle in .metadata, and any entry that isn't a tensor. It guards the tensors."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with blame(".metadata", Exception), open(folder / ".metadata", "rb") as file:
            stored = _Unpickler(file).load()
            tensors: dict[str, Any] = {}
            for name, about in stored.state_dict_metadata.items():
                if type(about) is dcp.TensorStorageMetadata:
                    tensors[name] = about
            self.index = dcp.Metadata(tensors, storage_data=stored.storage_data)

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self.index


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # Its module depends on Python's version.
            return PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in _PLAIN_DATA.get(module, ()):
            return super().find_class(module, name)
        raise Mistake(f"it asks for {f'{module}.{name}'!r}, which no checkpoint needs and which was not run")
