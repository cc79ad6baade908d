"""What the CUDA tests share."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch

from _common.decoding.cuda_graphs import GraphDecoder
from _common.decoding.scheduler import Decoding
from _common.model.forward import Paths

SIMULATED = "simulated_cuda.on_import" in sys.modules
EVERY_PATH = Paths(head=True, packed=True, flash=True)
FASTEST_WAY = Decoding(GraphDecoder, flash=True)


@contextmanager
def on_cpu():
    with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
        yield


def error(found, expected):
    """Relative to the whole of `expected`."""
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()
