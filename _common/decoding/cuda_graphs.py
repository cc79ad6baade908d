"""Decoding on a GPU, where launching a step's kernels takes longer than running them: record once, then replay."""

import gc
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Example
from ..distributed import device
from ..errors import is_out_of_memory
from ..model.chunked_logits import Vocabulary
from ..model.forward import Network
from ..model.probes import fall_back
from .decoders import SlotDecoder
from .kv_cache import Cache


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Raise an error at anything that makes the host wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _restored(tensors: Sequence[Tensor]) -> Iterator[None]:
    saved = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.copy_(values)


@cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Like torch.cuda.graph, which always empties the allocator's cache, so that training must ask the driver again."""
    free, total = torch.cuda.mem_get_info()
    if free < 0.1 * total:  # A capture can use neither that cache nor what earlier graphs have left.
        torch.cuda.empty_cache()
    stream = _recording_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), ExitStack() as undo:
        if gc.isenabled():  # Collecting an old graph would spoil the capture.
            gc.disable()
            undo.callback(gc.enable)
        # Graphs of one stream would share cuBLAS's scratch memory, which is freed with the first of them to go.
        torch._C._cuda_clearCublasWorkspaces()
        undo.callback(torch._C._cuda_clearCublasWorkspaces)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        undo.callback(graph.capture_end)
        yield
    torch.cuda.current_stream().wait_stream(stream)


class _Recording:
    """A function of some rows, as CUDA graphs for 8, 16, 32, ... rows. Spare rows hold what earlier calls left.

    `state` is what a call changes, and the next one reads.
    """

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], most_rows: int, state: Sequence[Tensor] = ()
    ) -> None:
        self._function = function  # A graph doesn't keep alive the tensors that it reads.
        self._inputs = [given.new_zeros(most_rows, *given.shape[1:]) for given in inputs]
        self._fill(inputs)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        powers_of_two = [2**power for power in range(3, most_rows.bit_length())]
        for rows in sorted({most_rows, *powers_of_two}, reverse=True):  # The smaller ones reuse the largest's memory.
            run = partial(function, *[fixed[:rows] for fixed in self._inputs])
            # A recording that fails can break torch's generator and allocator, so find out first whether it would.
            with _restored(state), _no_waiting():
                run()
            graph = torch.cuda.CUDAGraph()
            with _capturing(graph, self._pool):
                self._graphs[rows] = graph, run()

    def _fill(self, inputs: Sequence[Tensor]) -> None:
        for fixed, given in zip(self._inputs, inputs, strict=True):
            fixed[: len(given)].copy_(given)

    def __call__(self, *inputs: Tensor) -> Tensor:
        self._fill(inputs)
        rows = len(inputs[0])
        graph, output = self._graphs[min(count for count in self._graphs if count >= rows)]
        graph.replay()
        return output[:rows].clone()  # The next replay overwrites it.


class Graphs:
    """A cache, and the recordings that read it. They serve any number of decoders, one after another."""

    def __init__(self, net: Network, cache: Cache, is_probed: bool = False) -> None:
        self.cache = cache
        self._is_probed = is_probed  # A probe wants the error, and not the fallback.
        self._net = net
        self._steps: dict[int, _Recording] = {}
        self._objection = ""  # why a step couldn't be recorded
        self._picks: dict[str, _Recording | None] = {}  # Training and evaluation pick under different flags.

    def step(self, tokens: Tensor, span: int) -> Tensor | None:
        """`Cache.step`, unless that can't be recorded."""
        cache = self.cache
        if span not in self._steps and not self._objection:
            step = partial(cache.step, self._net, span=span)
            try:
                self._steps[span] = _Recording(step, [tokens], cache.rows, [cache.filled, *cache.states.tensors])
            except RuntimeError as error:  # Experts, for one, take a kernel that waits only when there are many rows.
                if is_out_of_memory(error) or self._is_probed:
                    raise
                self._objection = str(error).partition("\n")[0]
                fall_back(f"{self.cache.rows} rows are decoded without a CUDA graph", self._objection)
        return self._steps[span](tokens) if span in self._steps else None

    def pick(self, pick: Callable[..., Tensor], inputs: list[Tensor], rest: tuple, picked: Tensor) -> _Recording | None:
        """A recording of a script's `pick`, if there can be one that gives what it has just `picked`."""

        def without_history(logits: Tensor, uniform: Tensor) -> Tensor:
            return pick(logits, None, uniform, *rest)  # The history grows, so a graph can't hold it.

        if any(map(torch.is_tensor, rest)):
            return None
        key = repr((pick, rest, [given.shape[1:] for given in inputs]))
        try:
            with torch.random.fork_rng([device()]):
                if key not in self._picks:
                    self._picks = dict(list(self._picks.items())[-1:])  # A schedule of temperatures must not pile up.
                    self._picks[key] = _Recording(without_history, inputs, self.cache.rows)
                recording = self._picks[key]
                if recording and not torch.equal(recording(*inputs), picked):
                    raise ValueError("its recording picks other tokens")
        except Exception as error:  # A script's own code can fail in any way at all.
            if is_out_of_memory(error):
                raise
            self._picks[key] = None
            reason = "it reads the history" if "NoneType" in str(error) else str(error).partition("\n")[0]
            fall_back("Tokens are picked without a CUDA graph", reason)
        return self._picks[key]


class GraphDecoder(SlotDecoder):
    def __init__(
        self, net: Network, examples: Sequence[Example], limits: Sequence[int], vocabulary: Vocabulary, graphs: Graphs
    ):
        super().__init__(net, examples, limits, vocabulary, graphs.cache)
        self._graphs = graphs
        self._pick: _Recording | None = None
        self._recorded: tuple = ()  # the function, and the arguments that the recording holds fixed

    def _step(self, tokens: Tensor) -> Tensor:
        logits = self._graphs.step(tokens, self._cache.span(self._length))
        return super()._step(tokens) if logits is None else logits

    def call(self, pick: Callable[..., Tensor], logits: Tensor, history: Tensor, uniform: Tensor, *rest: Any) -> Tensor:
        fixed = (pick, *rest)
        unchanged = len(fixed) == len(self._recorded) and all(map(operator.is_, fixed, self._recorded))
        if self._pick and unchanged:
            return self._pick(logits, uniform)
        tokens = pick(logits, history, uniform, *rest)
        if not self._recorded:
            self._recorded = fixed
            self._pick = self._graphs.pick(pick, [logits, uniform], rest, tokens)
        return tokens

    def _keep(self, rows: Tensor, order: list[int]) -> None:
        super()._keep(rows, order)
        if self._cache is not self._graphs.cache:  # It has grown, as beams make it.
            self._graphs = Graphs(self._net, self._cache)
            self._pick, self._recorded = None, ()
