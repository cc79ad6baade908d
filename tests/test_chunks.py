"""Functions of the logits a chunk at a time, held against the dense ones."""

import pytest
import torch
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
from _common.model import chunked_logits as chunks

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


def gated(q, p, gate):
    return {"loss": gate.sigmoid() * dense_kl(p, q)}


def dense_gated(tiny, gate):
    plain = reference(tiny())
    values = gated(dense_logits(plain, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES), gate)["loss"]
    return plain, values


def test_a_learned_gate_gets_its_gradient(tiny, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", {"cpu": 48})
    model, other, batch = load(tiny()), load(tiny("llama"), trained=False), common.Batch(EXAMPLES)
    table, exact = (torch.linspace(-1, 1, 16, dtype=t, requires_grad=True) for t in (torch.float32, torch.float64))
    common.chunked(gated, model(batch), other(batch), table[batch.labels])["loss"].backward()
    dense_gated(tiny, exact[batch.labels])[1].sum().backward()
    assert_close(table.grad, exact.grad.float(), atol=1e-4, rtol=1e-4)


def test_a_trained_tensor_that_is_no_argument_is_refused(tiny):
    scale, batch = torch.ones((), requires_grad=True), common.Batch(EXAMPLES)
    with pytest.raises(common.Mistake, match="would get no gradient"):
        common.chunked(lambda q: {"loss": scale * q.logsumexp(-1)}, load(tiny())(batch))


def test_a_loss_that_is_not_linear_in_its_answers_has_the_dense_gradient(tiny, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LOGITS", {"cpu": 48})
    model, other, batch = load(tiny()), load(tiny("llama"), trained=False), common.Batch(EXAMPLES)
    gate = torch.zeros(len(batch.labels))
    values = common.per_position(gated, model(batch), other(batch), gate)["loss"]
    plain, expected = dense_gated(tiny, gate)
    assert_close(values, expected.float(), atol=1e-4, rtol=1e-4)
    batch.per_answer(values).square().sum().backward()
    sum(part.sum() ** 2 for part in expected.split([len(example.answer) for example in EXAMPLES])).backward()
    for name, weight in plain.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad, weight.grad.float(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("function", [common.chunked, common.per_position])
def test_a_loss_that_is_already_a_mean_is_refused(tiny, function):
    batch = common.Batch(examples_of(random_rows(3)))
    with pytest.raises(common.Mistake, match="a value for each position"):
        function(lambda s, y: {"loss": torch.nn.functional.cross_entropy(s, y)}, load(tiny())(batch), batch.labels)


def test_a_second_backward_pass_is_refused_by_name(tiny):
    loss = common.chunked(lambda s: {"loss": s.logsumexp(-1)}, load(tiny())(common.Batch(examples_of(random_rows(3)))))
    loss["loss"].backward(retain_graph=True)
    with pytest.raises(common.Mistake, match="takes one backward pass"):
        loss["loss"].backward()
