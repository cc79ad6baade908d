"""Reading and writing a model."""

import json
import re
from typing import get_args

import pytest
import torch
import transformers
from helpers import (
    DECODERS,
    dense_logits,
    examples_of,
    load,
    metrics,
    our_logits,
    random_rows,
    reference,
    run,
    tokenizer_flag,
    write_rows,
)
from processes import finish
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import common
import sft
from _common.flags import Mode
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


@pytest.mark.parametrize("family", ["bart"])
@pytest.mark.parametrize("mode", [*get_args(Mode), "frozen"])
def test_a_sketch_has_the_real_networks_weights_and_no_values(tiny, family, mode):
    flags = {"trained": False} if mode == "frozen" else {"tune": mode}
    model = load(tiny(family), dtype="bf16", **flags)
    sketch = weights.sketch_network(model, model.config, model.dtype)
    assert described(sketch.named_parameters()) == described(model.all_weights.items())
    assert all(weight.is_meta for weight in sketch.parameters())


def test_a_sketch_of_a_large_model_needs_only_its_config(tiny, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    model = common.Model(str(tmp_path), common.Args(tokenizer=tiny(), tune="lora"))
    sketch = weights.sketch_network(model, model.config, model.dtype)
    assert sum(weight.numel() for weight in sketch.hf.parameters()) == 70_553_706_496
    assert sum(weight.numel() for weight in sketch.tuning.parameters()) == 80 * 8 * (3 * 8192 + 1024)


@pytest.mark.parametrize(
    ("model_type", "frozen"),
    [("ernie4_5_moe", "e_score_correction_bias"), ("hrm_text", "z_L_init"), ("mistral3", "vision|multi_modal")],
)
def test_what_the_model_froze_and_its_tower_stay_frozen_and_exact(small, model_type, frozen):
    model = load(small(model_type), dtype="bf16")
    expected = {key for key in model.all_weights if re.search(frozen, key)}
    assert expected and model.all_weights.keys() - model.weights.keys() == expected
    assert {weight.dtype for weight in model.all_weights.values()} == {torch.float32}


def test_weights_that_text_never_reaches_are_frozen_aloud(small, capsys):
    model = load(small("trocr"))
    assert "no gradient" in capsys.readouterr().err
    assert all(("encoder_attn" in key) != (key in model.weights) for key in model.all_weights)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        ("gemma3", {}),
        ("trocr", {"dropout": 0}),
        ("qwen2_moe", {"tune": "lora", "tune_targets": ["q", "gate", "up", "down"]}),
    ],
)
def test_two_ranks_train_as_one_does(small, rows, tmp_path, model_type, flags, parallel):
    given = {"model": small(model_type), "train": rows, "steps": 3, "eval_every": 0, "lr": 1e-2, **flags}
    given |= tokenizer_flag(small(model_type))
    finish("sft", tmp_path / "two", ranks=2, parallel=parallel, **given)
    one = run(sft, tmp_path / "one", **given)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(one, "loss"), rel=1e-4)


def test_experts_that_are_modules_stay_trained_though_idle_and_need_one_process(small, monkeypatch):
    folder = small("switch_transformers", num_experts=32, num_sparse_decoder_layers=1)
    flags = {"tune": "lora", "tune_targets": ("up",)}
    model = load(folder, **flags)
    assert len(model.weights) == 2 * len(model._net.tuning) > 64

    monkeypatch.setattr("_common.model.sharding.world_size", lambda: 2)
    for given in (flags, {}):
        with pytest.raises(common.Mistake, match="separate modules.* one process"):
            load(folder, **given)
    assert load(folder, tune="lora").weights


@pytest.mark.parametrize(
    "model_type", ["mixtral", "qwen3_moe", "qwen2_moe", "gpt_oss", "granitemoe", "jetmoe", "qwen3_vl_moe"]
)
def test_the_balancing_loss_is_the_models_own(small, tmp_path, model_type):
    plain = reference(small(model_type), torch.float32)
    plain.config.get_text_config().output_router_logits = True
    plain.save_pretrained(tmp_path)
    model = load(tmp_path, activation_checkpointing=True, **tokenizer_flag(small(model_type)))
    batch = common.Batch(EXAMPLES)
    found = model(batch, dropout=True).balancing_loss / len(batch.labels)

    rows = [torch.tensor(example.prompt + example.answer[:-1]) for example in EXAMPLES]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=2)
    given = {"input_ids": ids, "attention_mask": (ids != 2).long(), "labels": ids}
    expected = plain(**given, output_router_logits=True).loss - plain(**given, output_router_logits=False).loss
    assert found.item() == pytest.approx(expected.item(), abs=2e-6) and expected > 1e-4
    (ours,) = torch.autograd.grad(found, model._net.hf.get_input_embeddings().weight)
    (theirs,) = torch.autograd.grad(expected, plain.get_input_embeddings().weight)
    assert (ours.cpu() - theirs).norm() < 1e-2 * theirs.norm()


def test_one_that_is_asked_for_and_not_given_is_named(tiny, monkeypatch, capsys):
    model = load(tiny("mixtral", output_router_logits=True))
    monkeypatch.setattr("transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func", lambda *_: 0)
    assert model(common.Batch(EXAMPLES), dropout=True).balancing_loss == 0
    assert "mixtral gives none" in capsys.readouterr().err


def test_there_is_none_unless_the_config_asks(small):
    assert load(small("mixtral"))(common.Batch(EXAMPLES), dropout=True).balancing_loss == 0


@pytest.mark.parametrize(("mode", "alike", "warns"), [("lora", 3, True), ("lora", 0, False), ("full", 3, False)])
def test_an_end_token_that_cannot_be_learnt_is_named(tiny, tmp_path, capsys, mode, alike, warns):
    plain = reference(tiny("llama"), torch.float32)
    head = plain.lm_head.weight.data
    head[1 : 1 + alike] = head[0] + 1e-4 * torch.randn_like(head[:alike])
    plain.save_pretrained(tmp_path)
    load(tmp_path, tokenizer=tiny("llama"), tune=mode)
    warning = "can't learn to end a reply with </s>: the output head doesn't tell it from 3 other tokens"
    assert (warning in capsys.readouterr().err) == warns


def test_mbarts_decoder_starts_from_the_language_token(small, tmp_path):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b", "▁c"]
    vocabulary = [(piece, 0.0) for piece in pieces]
    tokenizer = transformers.MBartTokenizer(vocab=vocabulary, src_lang="en_XX", tgt_lang="fr_XX")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    folder = small("mbart", pad_token_id=1, eos_token_id=2)
    model = load(folder, tokenizer=str(tmp_path / "tokenizer"))
    pair = tokenizer("a b", text_target="c a", return_tensors="pt")
    example = common.Example(pair.input_ids[0].tolist(), pair.labels[0].tolist())
    assert_close(our_logits(model, [example]), reference(folder, torch.float32)(**pair).logits[0], atol=1e-4, rtol=0)

    model.save(tmp_path / "out")
    written = reference(tmp_path / "out").generate(pair.input_ids, max_new_tokens=2)
    assert tokenizer.decode(written[0, 0]) == "fr_XX"


def test_a_decoder_with_no_start_token_is_refused(tiny):
    with pytest.raises(common.Mistake, match="add decoder_start_token_id"):
        load(tiny("t5", decoder_start_token_id=None))


def test_a_model_of_another_kind_is_refused_in_a_sentence(tiny, tmp_path):
    transformers.DistilBertConfig().save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="a distilbert model doesn't write text from text$"):
        load(tmp_path, tokenizer=tiny())


def test_experts_packed_in_four_bits_are_unpacked_to_train(small, tmp_path):
    """MXFP4: two numbers a byte, and a power of two for each 32 of them."""
    source = small("gpt_oss", intermediate_size=32)
    plain = reference(source, torch.float32)
    tensors = load_file(f"{source}/model.safetensors")
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in tensors if key.endswith("_proj")]:
        codes = torch.randint(16, tensors.pop(key).mT.shape, dtype=torch.uint8)
        plain.get_parameter(key).data = torch.cat([numbers, -numbers])[codes.long()].mT.contiguous() / 32
        tensors[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).unflatten(-1, (-1, 16))
        tensors[f"{key}_scales"] = torch.full(tensors[f"{key}_blocks"].shape[:-1], 127 - 5, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors")
    config = plain.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    model = load(tmp_path, **tokenizer_flag(source))
    assert {weight.dtype for weight in model.weights.values()} == {torch.float32}
    assert_close(our_logits(model, EXAMPLES), dense_logits(plain, EXAMPLES), atol=1e-4, rtol=0)
    model.save(tmp_path / "out")
    assert_close(reference(tmp_path / "out", torch.float32).state_dict(), plain.state_dict())


@pytest.mark.slow
def test_every_rank_has_the_balancing_loss_under_fsdp(tiny, tmp_path):
    """Each rank has one row, and the same one, so the cut changes nothing."""
    twice = write_rows(tmp_path / "twice.jsonl", random_rows(1) * 2)
    given = {"model": tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0), "train": twice, "steps": 1}
    finish("sft", tmp_path / "two", ranks=2, parallel="fsdp", **given)
    one = run(sft, tmp_path / "one", **given)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(one, "loss"), rel=1e-4)


@pytest.mark.parametrize(("budget", "warns"), [(16, False), (40, True)])
def test_longrope_is_named_if_a_row_can_cross_its_border(tiny, tmp_path, capsys, budget, warns):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "original_max_position_embeddings": 32}
    transformers.Phi3Config(rope_parameters=rope, **sizes).save_pretrained(tmp_path)
    common.Model(str(tmp_path), common.Args(tokenizer=tiny(), max_prompt_length=budget, max_new_tokens=8))
    assert ("over 32 tokens" in capsys.readouterr().err) == warns
