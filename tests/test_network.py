"""The forward pass on a batch, held against the model's own on a row at a time."""

import pytest
from helpers import (
    DECODERS,
    dense_logits,
    examples_of,
    load,
    our_logits,
    random_rows,
    reference,
)
from torch.testing import assert_close

EXAMPLES = examples_of(random_rows(5))
MORE = ["mistral", "cohere", "granite", "phi", "mamba", "t5", "flan", "mt5", "bart"]


@pytest.mark.parametrize("family", DECODERS + MORE)
def test_logits_of_a_batch_are_those_of_each_row_alone(tiny, family):
    model = load(tiny(family))
    assert_close(
        our_logits(model, EXAMPLES), dense_logits(reference(tiny(family)), EXAMPLES).float(), atol=1e-4, rtol=0
    )
    assert model._net.paths.head
    assert model._net.paths.packed == (family not in ("bloom", "mamba", "t5", "flan", "mt5", "bart"))


@pytest.mark.parametrize("family", DECODERS)
def test_a_soft_prompt_takes_the_first_positions_of_every_row(tiny, family):
    model, plain = load(tiny(family), trained=False), reference(tiny(family))
    prefix = model.embed([4, 5, 6]).requires_grad_()
    expected_prefix = prefix.detach().cpu().double().requires_grad_()
    ours, expected = our_logits(model, EXAMPLES, prefix=prefix), dense_logits(plain, EXAMPLES, expected_prefix)
    assert_close(ours, expected.float(), atol=1e-4, rtol=0)
    ours.square().mean().backward()
    expected.square().mean().backward()
    assert_close(prefix.grad.cpu(), expected_prefix.grad.float(), atol=1e-5, rtol=1e-3)
