"""Which kind of decoder a model gets, how many prompts decode at once, and what is kept between steps."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from statistics import median_low

import torch
from torch import Tensor

from ..data.batch import Batch, Example
from ..distributed import device, say_once, to_device
from ..model.chunked_logits import WHOLE, Vocabulary
from ..model.forward import Network, Paths
from ..model.fusion import compile_layers
from ..model.memory import keeps_cache, room_for_prompts, rows_per_wave
from ..model.packed_attention import FLASH_LIMITS
from ..model.probes import (
    PROBE_STEPS,
    PROBES,
    autocast_if_needed,
    check_layers,
    compare,
    has_flash,
    objection_to,
    own_logits,
    works,
)
from ..model.sharding import PlainCopy
from .cuda_graphs import GraphDecoder, Graphs
from .decoders import Decoder, OwnCacheDecoder, SlotDecoder
from .kv_cache import Cache, check_long_rows


def _free_bytes() -> float:
    if device().type == "cuda":
        free, _ = torch.cuda.mem_get_info()
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        fragments = torch.cuda.memory_stats().get("inactive_split_bytes.all.current", 0)
        return free + idle - fragments
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 0.3 * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Scheduler:
    def __init__(
        self, name: str, copy: PlainCopy, longest_prompt: int, forced_ids: list[int], rescaled_after: int, compile: bool
    ) -> None:
        self._name = name
        self._copy = copy
        self._longest_prompt = longest_prompt  # that the flags allow
        self._forced_ids = forced_ids
        self._rescaled_after = rescaled_after
        self._compile = compile
        self._graphs: Graphs | None = None
        self._peak_of_rest = 0  # the most that the GPU has held besides what is kept here
        self.way: Decoding | None = None  # once it has been opened
        self.steps_trained = 0

    @contextmanager
    def open(self) -> Iterator[None]:
        """Bring the copy up to date, which every rank must join in. Afterwards, keep it only if there is room."""
        if device().type == "cuda":
            self._peak_of_rest = max(self._peak_of_rest, torch.cuda.max_memory_allocated() - self._held())
        try:
            if self._copy.fill():
                self._graphs = None
            with torch.no_grad():
                if not self.way and objection_to(lambda: self._copy.net(Batch(PROBES[:1]))):
                    self._copy.refill_in(torch.float32)  # NLLB's positions, for one, stay in float32.
                self.way = self.way or choose_decoding(self._copy.net, self._name, self._compile)
                yield
        finally:
            if not self._fits_beside_training():
                self._graphs = None
                self._copy.empty()

    def _held(self) -> int:
        return self._copy.nbytes + (self._graphs.cache.nbytes if self._graphs else 0)

    def _fits_beside_training(self) -> bool:
        if self._graphs is None:
            return False
        # The second step is the first to hold activations and the optimizer's moments at once.
        training = self._peak_of_rest if self.steps_trained >= 2 else math.inf
        return keeps_cache(self._held(), training, torch.cuda.mem_get_info()[1])

    def waves(self, examples: Sequence[Example], limits: Sequence[int], alone_from: int) -> Iterator[slice]:
        """The examples in order, in as few even parts as there is memory for. One that may grow long goes alone."""
        net = self._copy.net
        free = _free_bytes() + (self._graphs.cache.nbytes if self._graphs else 0)
        if self.way and not issubclass(self.way.kind, SlotDecoder):  # These read all their prompts in one pass.
            free /= 2
        lengths = [len(example.prompt) + limit for example, limit in zip(examples, limits, strict=True)]
        alone_from = min(alone_from, max(1024, 3 * median_low(lengths or [0])))  # or the rest would be padded to it
        for alone, run in groupby(range(len(lengths)), lambda place: lengths[place] >= alone_from):
            places = list(run)
            first, end = places[0], places[-1] + 1
            positions = self._positions(examples[first:end], limits[first:end])
            size = 1 if alone else rows_per_wave(net.hf.config, net.dtype, positions, len(places), free)
            if size < len(places) and not alone:
                say_once(
                    f"{self._name} answers in several waves, which is slower, since its KV cache would not fit in one."
                )
            yield from (slice(start, min(start + size, end)) for start in range(first, end, size))

    def _positions(self, examples: Sequence[Example], limits: Sequence[int]) -> int:
        longest = max([len(example.prompt) for example in examples], default=1)
        if self.way and self.way.kind is GraphDecoder:
            longest = room_for_prompts(longest, self._longest_prompt)
        _, lead = self._copy.net.soft_prompt()
        return len(lead) + longest + max(limits, default=1)

    @contextmanager
    def decoder(self, examples: Sequence[Example], limits: Sequence[int], vocabulary: Vocabulary) -> Iterator[Decoder]:
        """`limits` are the most tokens that each example's answer may have."""
        assert self.way, "the scheduler isn't open"
        net = self._copy.net
        rows = max(1, len(examples))
        positions = self._positions(examples, limits)
        graphs = None
        if self.way.kind is SlotDecoder:
            cache = self.way.cache(rows, self._positions(examples, [min(32, max(limits, default=1))]))  # It can grow.
            decoder: Decoder = SlotDecoder(net, examples, limits, vocabulary, cache)
        elif self.way.kind is GraphDecoder:
            graphs, self._graphs = self._graphs, None  # A second decoder at the same time must not share them.
            if graphs is None or graphs.cache.rows < rows or graphs.cache.positions < positions:
                graphs = Graphs(net, self.way.cache(rows, positions))
            decoder = GraphDecoder(net, examples, limits, vocabulary, graphs)
        else:
            decoder = self.way.kind(net, examples, limits, vocabulary)
        decoder.forced_ids = self._forced_ids
        decoder.rescaled_after = self._rescaled_after
        yield decoder
        self._graphs = graphs


# --- The probe of decoding ---


@dataclass(frozen=True)
class Decoding:
    """The way in which a model decodes."""

    kind: type[Decoder]
    flash: bool = False  # over the cache, in each layer that it takes
    padded: bool = False  # are the prompts, for a cache of ours

    def cache(self, rows: int, positions: int) -> Cache:
        return Cache(rows, positions, self.flash, self.padded)


def choose_decoding(net: Network, name: str, compile: bool) -> Decoding:
    """The fastest way that works. `net` is the copy that will decode, and is left on the paths that this way needs."""
    paths = net.paths
    net.autocasts = False
    autocast_if_needed(net)
    expected = own_logits(net).view(len(PROBES), PROBE_STEPS, -1)
    expected = torch.cat([expected[rows, step] for step, rows in enumerate(_PROBED_ROWS)])

    def check(way: Decoding) -> None:
        has_slots = issubclass(way.kind, SlotDecoder)
        if has_slots:
            check_layers(net, packed=False)
        net.take(Paths(head=paths.head, packed=has_slots))
        found = _probe_logits(net, way)
        compare(found, expected, net.dtype)
        if (
            way.kind is GraphDecoder
        ):  # 16 bits would hide a position that is off by one, but these run the same kernels.
            unrecorded = _probe_logits(net, replace(way, kind=SlotDecoder))
            compare(found[:9], unrecorded[:9], torch.float32, "replayed logits")
        elif way.flash:
            check_long_rows(net.dtype)

    way = Decoding(SlotDecoder, padded=not paths.packed)
    if not net.seq2seq and works(name, "a cache of fixed size", partial(check, way)):
        flash = replace(way, flash=True)
        attends = any(hasattr(module, "is_causal") for module in net.modules())
        if (
            has_flash(net.dtype)
            and (paths.flash if paths.packed else attends)
            and works(name, "flash attention in decoding", partial(check, flash))
        ):
            way = flash
        if compile:
            compile_layers(net, name, "compiled decoding", partial(check, way))
        if device().type == "cuda" and works(name, "a CUDA graph", partial(check, replace(way, kind=GraphDecoder))):
            way = replace(way, kind=GraphDecoder)
        return way
    if works(name, "a decoding cache", partial(check, Decoding(OwnCacheDecoder))):
        return Decoding(OwnCacheDecoder)
    net.take(paths)
    return Decoding(Decoder)


_PROBED_ROWS = [[0, 1, 2]] * 3 + [[2, 0]] * 2  # at each step: half way a row is dropped, and the others swap


def _probe_logits(net: Network, way: Decoding) -> Tensor:
    """Decode the probes' answers."""
    cache = way.cache(len(PROBES), len(net.soft_prompt()[1]) + 3 + PROBE_STEPS)
    limits = [PROBE_STEPS] * len(PROBES)
    if way.kind is GraphDecoder:
        decoder: Decoder = GraphDecoder(net, PROBES, limits, WHOLE, Graphs(net, cache, is_probed=True))
    elif way.kind is SlotDecoder:
        decoder = SlotDecoder(net, PROBES, limits, WHOLE, cache)
    else:
        decoder = way.kind(net, PROBES, limits, WHOLE)

    found = [decoder.next_logits(None)]
    for step, (before, rows) in enumerate(pairwise(_PROBED_ROWS)):
        if rows != before:
            decoder.keep(to_device(rows))
        found.append(decoder.next_logits(to_device([PROBES[row].answer[step] for row in rows])))
    if way.flash and not any(slots.takes_flash for slots in cache.layers.values()):
        raise NotImplementedError(FLASH_LIMITS)
    return torch.cat(found)
