"""The probes notice a fast path that doesn't fit, and say why."""

import shutil
from functools import partial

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
from _common.model import probes
from _common.model.chunked_logits import Head
from _common.model.packed_attention import PackedRows, attention

EXAMPLES = examples_of(random_rows(5))


def test_a_t5_that_overflows_in_fp16_is_refused_by_its_cause(tiny, tmp_path):
    inflated = reference(tiny("t5"), torch.float32)
    for name, weight in inflated.named_parameters():
        weight.data *= 3e4 if ".wi." in name else 1
    inflated.save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="not finite in torch.float16; try --dtype bf16"):
        load(tmp_path, tokenizer=tiny("t5"), dtype="fp16")
    assert our_logits(load(tmp_path, tokenizer=tiny("t5"), dtype="bf16"), EXAMPLES).isfinite().all()


def test_a_head_that_we_cannot_reproduce_takes_the_general_path(tiny, monkeypatch, capsys):
    monkeypatch.setattr(Head, "adjust", lambda _, logits: logits)  # as if we had never heard of caps
    folder = tiny("gemma2", final_logit_softcapping=300.0)  # too mild to show in the model's own logits
    model = load(folder)
    assert "without a chunked output head" in capsys.readouterr().out
    batch = common.Batch(EXAMPLES)
    loss = common.chunked(
        lambda q, y: {"loss": torch.nn.functional.cross_entropy(q, y, reduction="none")}, model(batch), batch.labels
    )
    expected = torch.nn.functional.cross_entropy(
        dense_logits(reference(folder), EXAMPLES), labels_of(EXAMPLES), reduction="sum"
    )
    assert loss["loss"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_packed_rows_that_leak_are_noticed_at_load(tiny, monkeypatch, capsys):
    monkeypatch.setattr(PackedRows, "attend", lambda _, __, q, k, v, options: attention(q, k, v, None, options))
    model = load(tiny("llama"))
    assert "without packed rows" in capsys.readouterr().out
    assert_close(
        our_logits(model, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES).float(), atol=1e-4, rtol=0
    )


def test_a_model_that_looks_ahead_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("_common.model.load.modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES", {})  # as for a new kind
    with pytest.raises(common.Mistake, match="not a causal language model"):
        load(tiny("bert"))


def test_a_window_that_only_the_mask_knows_of_is_kept(tiny):
    folder = tiny("phimoe", sliding_window=6, num_local_experts=2)
    expected = dense_logits(reference(folder, torch.float32), EXAMPLES)
    assert_close(our_logits(load(folder), EXAMPLES), expected, atol=1e-4, rtol=0)


def test_a_fault_in_the_heads_backward_pass_is_noticed_at_load(tiny, monkeypatch, capsys):
    backward = Head.backward
    monkeypatch.setattr(Head, "backward", lambda *args: 1.01 * backward(*args))
    assert not load(tiny())._net.paths.head
    assert "head's gradients differ" in capsys.readouterr().out


def test_the_gradients_are_probed_on_ordinary_tokens(tiny, tmp_path):
    """SmolLM2's lowest ids were never trained. In bf16, its own gradient for them is 66% off."""
    folder = tiny("llama", spell={})
    untrained = reference(folder, torch.float32)
    untrained.get_input_embeddings().weight.data[3:8] *= 0.01
    untrained.save_pretrained(shutil.copytree(folder, tmp_path / "model"))
    net, sound = load(tmp_path / "model")._net, load(folder)._net
    found, expected = (probes.embedding_gradient(one, partial(probes.own_logits, one)) for one in (net, sound))
    assert expected.any() and torch.equal(found, expected)
