"""Functions of the logits a chunk at a time, held against the dense ones."""

import pytest
from helpers import (
    dense_kl,
    dense_logits,
    examples_of,
    load,
    random_rows,
    reference,
)
from torch.testing import assert_close

import common
from _common.models import chunks

EXAMPLES = examples_of(random_rows(5))


@pytest.mark.parametrize("chunk", [16, 80, 10**6])
@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma2"])
def test_chunked_value_and_gradients_equal_the_dense_ones(tiny, family, chunk, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", {"cpu": chunk, "cuda": chunk})
    model, other, plain = load(tiny(family)), load(tiny("llama"), trained=False), reference(tiny(family))
    batch, sizes = common.Batch(EXAMPLES), []

    def function(q, p):
        sizes.append(q.numel())
        return {"loss": dense_kl(q, p)}

    loss = common.chunked(function, model(batch), other(batch))["loss"]
    expected = dense_kl(dense_logits(plain, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES)).sum()
    (0.3 * loss).backward()
    (0.3 * expected).backward()
    assert max(sizes) <= chunk
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in plain.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad.cpu(), weight.grad.float(), atol=2e-4, rtol=1e-3)
