"""What linear attention, convolutions and state-space layers carry from one token to the next."""

import copy
import inspect
from typing import Any

from torch import Tensor
from transformers import DynamicCache

from ..types import Row

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # of the argument, by model and version of transformers


class _WithoutKeys(DynamicCache):
    """transformers' cache for those layers alone. Keys and values pass through it, on their way to ours."""

    attention_layers = 0  # that have passed it keys

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.attention_layers += 1
        return keys, values


def new_cache(hf: Any) -> Row:
    """An empty cache for a model to fill with its states, under the name by which the model takes it."""
    names = [name for name in CACHE_NAMES if name in inspect.signature(hf.forward).parameters]
    if not names:
        raise NotImplementedError("it takes no cache")
    return {names[0]: _WithoutKeys(config=hf.config)}


def _tensors(value: Any) -> list[Tensor]:
    """Those in a cache that have a row for each of the batch's."""
    if isinstance(value, DynamicCache):
        value = [vars(layer) for layer in value.layers]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) and value.ndim else []


def _around(cache: Row, tensors: list[Tensor]) -> Row:
    """A copy of a cache that has these tensors in place of its own."""
    return copy.deepcopy(cache, dict(zip(map(id, _tensors(cache)), tensors, strict=True)))


class States:
    """Each row's states. The layers change them in place, so they never move, as a CUDA graph needs."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.tensors: list[Tensor] = []
        self._caches: dict[int, Row] = {}

    def store(self, cache: Row, rows: slice | Tensor, taken: slice | Tensor = slice(None)) -> None:
        """Copy the `taken` rows of a filled cache into `rows`."""
        if not self._caches:
            self.tensors = [state.new_zeros(self.rows, *state.shape[1:]) for state in _tensors(cache)]
            self._caches[self.rows] = _around(cache, self.tensors)
        for ours, state in zip(self.tensors, _tensors(cache), strict=True):
            ours[rows] = state[taken]

    def of_first(self, rows: int) -> Row:
        """The arguments that have a model go on from the first rows' states."""
        if not self.tensors:
            return {}
        if rows not in self._caches:
            self._caches[rows] = _around(self._caches[self.rows], [state[:rows] for state in self.tensors])
        return self._caches[rows]
