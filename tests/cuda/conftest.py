from collections import Counter

import pytest
import torch

from _common.decoding import kv_cache as cache
from _common.model import packed_attention as attention


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """The marks choose each test's device, so none has a reason to skip."""
    report = yield
    if report.skipped and item.path.name.startswith("cuda_"):
        report.outcome = "failed"
    return report


@pytest.fixture
def calls(monkeypatch):
    """How often each of these has been called, and as "NAME failed" how often it raised an error."""
    counter = Counter()

    def count(owner, name):
        function = getattr(owner, name)

        def counted(*args, **kwargs):
            counter[name] += 1
            try:
                return function(*args, **kwargs)
            except Exception:
                counter[f"{name} failed"] += 1
                raise

        monkeypatch.setattr(owner, name, counted)

    for name in ("capture_begin", "capture_end", "replay"):
        count(torch.cuda.CUDAGraph, name)
    count(torch.cuda, "empty_cache")
    count(torch.nn.functional, "scaled_dot_product_attention")
    count(attention, "flash")
    count(cache, "flash")
    return counter
