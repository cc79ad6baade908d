"""Our LoRA in peft, and peft's here."""

import json

import peft
import pytest
import torch
import transformers
from helpers import dense_logits, disturbed, examples_of, load, our_logits, random_rows, reference, tokenizer_flag
from torch.testing import assert_close

import common

EXAMPLES = examples_of(random_rows(4))
ALL = ("q", "k", "v", "o", "gate", "up", "down")


def check_exports(base, folder, targets):
    """The trained model, the merged one, and the adapter in peft and here all agree."""
    model = disturbed(base, tune="lora", tune_size=3, tune_alpha=2.0, tune_targets=targets)
    logits = our_logits(model, EXAMPLES)
    assert (logits - dense_logits(reference(base, torch.float32), EXAMPLES)).abs().max() > 0.01
    model.save(folder)
    theirs = peft.PeftModel.from_pretrained(reference(base, torch.float32), folder / "adapter").eval()
    ours = load(folder / "adapter", trained=False, **tokenizer_flag(base))
    assert_close(dense_logits(reference(folder, torch.float32), EXAMPLES), logits, atol=2e-4, rtol=0)
    assert_close(dense_logits(theirs, EXAMPLES), logits, atol=2e-4, rtol=0)
    assert_close(our_logits(ours, EXAMPLES), logits, atol=2e-4, rtol=0)
    return model, theirs, logits


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "flan", "bart"])
def test_our_lora_is_exported_as_it_was_trained(tiny, tmp_path, family):
    check_exports(tiny(family), tmp_path, ("q", "v", "down"))


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("phi3", ALL), ("deepseek_v3", ALL), ("gpt_oss", ALL), ("laguna", ALL), ("qwen3_moe", ("up",)), ("gemma3", ALL)],
)
def test_so_is_one_on_fused_matrices_and_routed_experts(small, tmp_path, model_type, targets):
    check_exports(small(model_type), tmp_path, targets)


def test_routed_experts_get_pefts_gradient_also_when_layers_are_recomputed(small, tmp_path):
    model, theirs, _ = check_exports(small("mixtral"), tmp_path, ("down",))
    dense_logits(theirs.requires_grad_(), EXAMPLES).square().mean().backward()
    expected = theirs.get_base_model().model.layers[0].mlp.experts.lora_A["default"].weight.grad
    for recomputes in (False, True):
        model.args.activation_checkpointing = recomputes
        (found,) = torch.autograd.grad(our_logits(model, EXAMPLES).square().mean(), model.weights["tuning.0.a"])
        assert (found.flatten(0, 1).cpu() - expected).norm() < 1e-4 * expected.norm()


def save_pefts(plain, folder, **settings):
    theirs = peft.get_peft_model(plain, peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **settings))
    theirs.save_pretrained(folder)
    return theirs.eval()


@pytest.mark.parametrize(("family", "rslora"), [("gpt2", False), ("llama", True), ("t5", False)])
def test_pefts_lora_loads_here(tiny, tmp_path, family, rslora):
    plain = reference(tiny(family), torch.float32)
    theirs = save_pefts(plain, tmp_path, use_rslora=rslora, fan_in_fan_out=family == "gpt2")
    assert_close(our_logits(load(tmp_path), EXAMPLES), dense_logits(theirs, EXAMPLES), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]}),
        ("qwen3_5", {"target_modules": ["q_proj"]}),  # made for the language model without its tower
    ],
)
def test_so_does_one_on_experts_or_on_a_part_of_the_model(small, tmp_path, model_type, settings):
    theirs = save_pefts(transformers.AutoModelForCausalLM.from_pretrained(small(model_type)), tmp_path, **settings)
    ours = load(tmp_path, trained=False, **tokenizer_flag(small(model_type)))
    assert_close(our_logits(ours, EXAMPLES), dense_logits(theirs, EXAMPLES), atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "message"), [({"target_modules": ["lm_head"]}, "lm_head"), ({"use_dora": True}, "magnitude")]
)
def test_an_adapter_that_is_no_plain_lora_is_refused(tiny, tmp_path, settings, message):
    save_pefts(reference(tiny(), torch.float32), tmp_path, **settings)
    with pytest.raises(common.Mistake, match=message):
        load(tmp_path)


def test_an_adapter_for_another_model_is_refused(tiny, tmp_path):
    load(tiny("llama"), tune="lora").save(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": tiny("gpt2")}))
    with pytest.raises(common.Mistake, match="its base has no layer model.layers.0"):
        load(path.parent)
