"""Packed rows, held against the model's own forward pass."""

import random

import pytest
import torch
from helpers import (
    dense_logits,
    examples_of,
    labels_of,
    load,
    our_logits,
    random_rows,
    reference,
)
from torch.testing import assert_close

import common
from _common.model.packed_attention import PackedRows

EXAMPLES = examples_of(random_rows(5))


def rows_that_begin_alike(seed):
    """Of so few different tokens that many share a beginning, some a whole prompt, and the last two everything."""
    rng = random.Random(seed)
    made = [common.Example(*(rng.choices([3, 4], k=rng.randint(1, 5)) for _ in range(2))) for _ in range(9)]
    return [*made, made[-1]]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2"])
def test_a_shared_beginning_is_read_once_and_changes_no_logit_or_gradient(tiny, family):
    model, plain, examples = load(tiny(family), dropout=0.0), reference(tiny(family)), rows_that_begin_alike(family)
    read = []
    model._net.hf.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    ours, expected = our_logits(model, examples, dropout=True), dense_logits(plain, examples)
    rows = [example.prompt + example.answer[:-1] for example in examples]
    assert read == [len({tuple(row[: i + 1]) for row in rows for i in range(len(row))})]
    assert_close(ours, expected.float(), atol=1e-4, rtol=0)
    for logits in (ours, expected):
        torch.nn.functional.cross_entropy(logits, labels_of(examples)).backward()
    for name, weight in plain.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad.cpu(), weight.grad.float(), atol=2e-5, rtol=1e-3)


def test_the_gradients_of_a_shared_token_add_up_in_fp32():
    x = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    PackedRows([[3]] * 512, share=True, use_flash=False)._spread(x).sum().backward()
    assert x.grad.unique().tolist() == [512]  # In bf16, 256 + 1 is 256.


@pytest.mark.parametrize("flags", [{"dropout": 0.5}, {"dropout": 0.0, "tune": "lora", "tune_dropout": 0.5}])
def test_equal_rows_have_dropout_masks_of_their_own(tiny, flags):
    model = load(tiny(), **flags)
    for weight in model.weights.values():
        weight.data.add_(0.1)  # LoRA starts at 0.
    assert not torch.allclose(*our_logits(model, [EXAMPLES[0]] * 2, dropout=True).chunk(2), atol=1e-3)
