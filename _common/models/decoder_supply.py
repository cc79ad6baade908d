"""Where a model's decoders come from: how many rows fit at once, and what is kept between steps."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ..data.examples import Example
from ..ranks import device
from .cache import Cache
from .decoding import Decoder, SlotDecoder
from .fast_paths import Decoding, choose_decoding, runs
from .graphs import GraphDecoder, Graphs, next_power_of_two
from .memory import cache_bytes_per_token
from .plain_copy import PlainCopy


def _room_for_cache() -> float:
    """In bytes. The rest is left to the prompts' pass and the logits."""
    if device().type == "cuda":
        free, _ = torch.cuda.mem_get_info()
        idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return 0.7 * (free + idle)
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return 0.25 * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class DecoderSupply:
    def __init__(self, name: str, copy: PlainCopy, longest_prompt: int, forced_ids: list[int]) -> None:
        self._name = name
        self._copy = copy
        self._longest_prompt = longest_prompt  # that the flags allow
        self._forced_ids = forced_ids
        self._graphs: Graphs | None = None
        self._peak_of_rest = 0  # the most that the GPU has held besides what is kept here
        self.way: Decoding | None = None  # once it has been opened
        self.has_trained = False  # so the peak of memory so far includes training's

    @contextmanager
    def open(self) -> Iterator[None]:
        """Bring the copy up to date, which every rank must join in. Afterwards, keep it only if there is room."""
        if device().type == "cuda":
            self._peak_of_rest = max(self._peak_of_rest, torch.cuda.max_memory_allocated() - self._held())
        try:
            if self._copy.fill():
                self._graphs = None
            if not self.way and not runs(self._copy.net):  # NLLB's positions, for one, stay in float32.
                self._copy.refill_in(torch.float32)
            self.way = self.way or choose_decoding(self._copy.net, self._name)
            with torch.no_grad():
                yield
        finally:
            if not self._fits_beside_training():
                self._graphs = None
                self._copy.empty()

    def probe(self) -> None:
        """Find the way to decode, which the first opening does."""
        with self.open():
            pass

    def _held(self) -> int:
        return self._copy.nbytes + (self._graphs.cache.nbytes if self._graphs else 0)

    def _fits_beside_training(self) -> bool:
        if self._graphs is None:
            return False
        held = self._held()
        _, total = torch.cuda.mem_get_info()
        if held <= 0.02 * total:
            return True
        return self.has_trained and held + self._peak_of_rest <= 0.85 * total

    def waves(self, examples: Sequence[Example], steps: int) -> list[Sequence[Example]]:
        """The examples, in as few even parts as there is memory for."""
        if not examples:
            return []
        net = self._copy.net
        room = _room_for_cache() + (self._graphs.cache.nbytes if self._graphs else 0)
        row_bytes = self._positions(examples, steps) * cache_bytes_per_token(net.hf.config, net.dtype)
        most = max(1, int(room // max(1, row_bytes)))
        count = math.ceil(len(examples) / most)
        size = math.ceil(len(examples) / count)
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _positions(self, examples: Sequence[Example], steps: int) -> int:
        longest = max([len(example.prompt + example.cue) for example in examples], default=1)
        if self.way and self.way.kind is GraphDecoder:  # Leave room for the next steps' prompts.
            longest = max(longest, min(next_power_of_two(longest), self._longest_prompt))
        _, lead = self._copy.net.soft_prompt()
        return len(lead) + longest + steps

    @contextmanager
    def decoder(self, examples: Sequence[Example], steps: int, width: int | None) -> Iterator[Decoder]:
        assert self.way, "the supply isn't open"
        net = self._copy.net
        examples = [example.with_answer([]) if example.cue else example for example in examples]
        rows = max(1, len(examples))
        positions = self._positions(examples, steps)
        if self.way.kind is SlotDecoder:
            yield SlotDecoder(net, examples, steps, width, Cache(rows, positions, self.way.flash))
        elif self.way.kind is GraphDecoder:
            graphs, self._graphs = self._graphs, None  # A second decoder at the same time must not share them.
            if graphs is None or graphs.cache.rows < rows or graphs.cache.positions < positions:
                graphs = Graphs(net, Cache(rows, positions, self.way.flash))
            yield GraphDecoder(net, examples, steps, width, graphs)
            self._graphs = graphs
        else:
            decoder = self.way.kind(net, examples, steps, width)
            decoder.forced_ids = self._forced_ids
            yield decoder
