"""A LoRA lands on the projection that was named, as the model itself splits its matrices, and says what it skips."""

import pytest
import torch
from helpers import disturbed, load, reference
from torch.testing import assert_close

import common
from _common.tuning.projections import Projections, matrix_of

IDS = torch.tensor([[5, 9, 4, 7]])


def first_keys_and_values(plain):
    layer = plain(IDS, use_cache=True).past_key_values.layers[0]
    return {"k": layer.keys, "v": layer.values}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("gpt_bigcode", {}),
        ("phi3", {}),
        ("mpt", {}),
        ("falcon", {}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ],
)
@torch.no_grad()
def test_the_parts_of_a_fused_attention_matrix_are_the_models_own(small, model_type, changes):
    plain = reference(small(model_type, **changes))
    found = {place: Projections(plain).find(place)[0] for place in "qkv"}
    matrix = matrix_of(found["q"].layer)
    assert torch.cat([part.outputs for part in found.values()]).sort().values.tolist() == list(range(len(matrix)))
    for place, part in found.items():
        before = first_keys_and_values(plain)
        matrix[part.outputs] += torch.randn_like(matrix[part.outputs])
        for name, after in first_keys_and_values(plain).items():
            assert (after != before[name]).all() if name == place else torch.equal(after, before[name])


def test_latent_attention_has_a_key_and_a_value_for_each_head(small):
    plain = reference(small("deepseek_v3"), torch.float32)
    by_head = torch.arange(4 * (8 + 16)).view(4, -1)
    query, key, value = (Projections(plain).find(place)[0] for place in "qkv")
    assert query.name.endswith("q_b_proj") and value.name.endswith("kv_b_proj")
    assert_close(key.outputs, by_head[:, :8].flatten())
    assert_close(value.outputs, by_head[:, 8:].flatten())


@pytest.mark.parametrize("model_type", ["phi3", "glm4", "mixtral", "granitemoe", "lfm2"])
@torch.no_grad()
def test_a_feed_forward_block_is_linear_in_what_we_call_up(small, model_type):
    plain = reference(small(model_type), torch.float32)
    up = Projections(plain).find("up", experts=True)[0]
    block = plain.get_submodule(up.name.rpartition(".")[0])
    x = torch.randn(1, 5, 64)
    before = block(x)
    matrix_of(up.layer, up.key)[..., up.outputs, :] *= 2
    assert_close(block(x), 2 * before)


def test_gpt_oss_takes_its_gates_from_the_even_columns(small, tmp_path):
    disturbed(small("gpt_oss"), tune="lora", tune_targets=("gate",)).save(tmp_path)
    before, after = (reference(folder).model.layers[0].mlp.experts for folder in (small("gpt_oss"), tmp_path))
    change = after.gate_up_proj - before.gate_up_proj
    assert change[..., ::2].all() and not change[..., 1::2].any()


@pytest.mark.parametrize(
    ("model_type", "targets", "warning"),
    [
        ("lfm2", ("q", "v"), "skips q v in 2 of its 4 layers, which have none that we know: 0, 2"),
        ("llama4_text", ("up", "down"), "skips up down in the routed experts"),
        ("qwen2_moe", ("q", "gate", "up", "down"), ""),
        ("gemma3", ("q", "v"), ""),
    ],
)
def test_what_is_skipped_is_said(small, capsys, model_type, targets, warning):
    load(small(model_type), tune="lora", tune_targets=targets)
    assert capsys.readouterr().err.partition("--tune lora ")[2].strip() == warning


@pytest.mark.parametrize(
    ("model_type", "flags", "message"),
    [
        ("zamba2", {"tune": "lora"}, "share their 'q' matrix"),
        ("codegen", {"tune": "lora"}, "no 'q' projections"),
        ("deepseek_v3", {"tune": "prefix"}, "attention in a way of its own"),
        ("mixtral", {"tune": "lora", "tune_targets": ("up",), "tune_dropout": 0.1}, "doesn't apply to routed"),
    ],
)
def test_what_would_go_wrong_is_refused(small, model_type, flags, message):
    with pytest.raises(common.Mistake, match=message):
        load(small(model_type), **flags)
