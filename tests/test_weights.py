"""Reading and writing a model."""

from typing import get_args

import pytest
import torch
import transformers
from helpers import (
    DECODERS,
    examples_of,
    load,
    our_logits,
    random_rows,
    reference,
)
from torch.testing import assert_close

import common
from _common.args import Mode
from _common.models import weights

EXAMPLES = examples_of(random_rows(5))


def test_trained_weights_are_fp32_whatever_was_stored_and_frozen_ones_are_not(tiny, tmp_path):
    reference(tiny("llama"), torch.bfloat16).save_pretrained(tmp_path)
    flags = {"tokenizer": tiny("llama"), "dtype": "bf16"}
    student, teacher = load(tmp_path, **flags), load(tmp_path, trained=False, **flags)
    assert {weight.dtype for weight in student.weights.values()} == {torch.float32}
    assert {weight.dtype for weight in teacher.all_weights.values()} == {torch.bfloat16}
    assert our_logits(teacher, EXAMPLES).dtype == torch.float32


@pytest.mark.parametrize("family", [*DECODERS, "t5", "bart"])
def test_the_dropout_flag_reaches_every_dropout(tiny, family):
    without, heavy = load(tiny(family), dropout=0.0), load(tiny(family), dropout=0.5)
    assert_close(our_logits(without, EXAMPLES, dropout=True), our_logits(without, EXAMPLES))
    assert not torch.allclose(our_logits(heavy, EXAMPLES, dropout=True), our_logits(heavy, EXAMPLES))


def test_a_checkpoint_without_its_head_is_refused(tiny, tmp_path):
    reference(tiny("llama")).model.save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="lacks .* lm_head"):
        load(tmp_path, tokenizer=tiny("llama"))


def test_generation_settings_that_transformers_dislikes_do_not_stop_a_save(tiny, tmp_path):
    reference(tiny()).save_pretrained(tmp_path / "in")
    (tmp_path / "in/generation_config.json").write_text('{"do_sample": false, "temperature": 0.5}')
    load(tmp_path / "in", tokenizer=tiny()).save(tmp_path / "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"


def described(parameters):
    return {key: (weight.shape, weight.dtype, weight.requires_grad) for key, weight in parameters}


@pytest.mark.parametrize("family", ["gpt2", "bart"])
@pytest.mark.parametrize("mode", [*get_args(Mode), "frozen"])
def test_a_sketch_has_the_real_networks_weights_and_no_values(tiny, family, mode):
    flags = {"trained": False} if mode == "frozen" else {"tune": mode}
    model = load(tiny(family), dtype="bf16", **flags)
    sketch = weights.sketch_network(model, model.config, model.dtype)
    assert described(sketch.named_parameters()) == described(model.all_weights.items())
    assert all(weight.is_meta for weight in sketch.parameters())
