"""Loading a model: whole or not at all, with the right weights trained, and within its context."""

import json
import re
import shutil
from pathlib import Path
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
from _common.flags import UNLIMITED, Mode
from _common.model.load import length_limits, sketch_network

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


def edited(source, folder, tensors=None, **settings):
    """A copy of a model, with other tensors or other fields in its config."""
    shutil.copytree(source, folder)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(folder / "model.safetensors") | (tensors or {}), folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("tensors", "settings", "named"),
    [
        ({"model.layers.0.mlp.up_proj.weight_scale": torch.ones(())}, {}, "up_proj.weight_scale"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, {}, "q_proj.bias"),
        ({"model.layers.0.post_attention_layernorm.bias": torch.ones(32)}, {}, "layernorm.bias"),
        ({"lm_head.bias": torch.ones(16)}, {}, "lm_head.bias"),
        ({}, {"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_a_tensor_in_the_model_that_nothing_reads_is_refused(tiny, tmp_path, tensors, settings, named):
    with pytest.raises(common.Mistake, match=f"doesn't read .* such as .*{named}"):
        load(edited(tiny("llama"), tmp_path / "in", tensors, **settings), trained=False)


@pytest.mark.parametrize(
    ("model_type", "key", "is_named"),
    [
        ("llama", "v_head.summary.weight", True),
        ("qwen3_5", "mtp.fc.weight", False),  # The model's own class ignores these two.
        ("deepseek_v3", "model.layers.61.eh_proj.weight", False),
        ("gpt2", "transformer.h.0.attn.masked_bias", False),  # a constant
    ],
)
def test_another_head_is_dropped_aloud(small, tmp_path, capsys, model_type, key, is_named):
    load(edited(small(model_type), tmp_path / "in", {key: torch.ones(2)}), trained=False)
    assert (key in capsys.readouterr().out) == is_named


def test_weights_that_the_config_names_are_loaded_and_saved(tiny, rows, tmp_path):
    source = edited(tiny("llama"), tmp_path / "in", transformers_weights="other.safetensors")
    (source / "model.safetensors").rename(source / "other.safetensors")
    out = run(sft, tmp_path / "out", model=source, train=rows, steps=0)
    assert_close(reference(out / "final").state_dict(), reference(tiny("llama")).state_dict())


@pytest.mark.parametrize(
    ("family", "settings", "suffix", "grid"),
    [
        ("llama", {"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", ()),
        ("llama", None, "_scale", ()),  # ModelOpt's older way, with a file of its own
        ("llama", {"quant_method": "fp8"}, "_scale", ()),
        ("llama", {"quant_method": "fp8", "weight_block_size": [16, 16]}, "_scale_inv", (16, 16)),
        ("llama", {"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, None)),
        ("mixtral", {"quant_method": "fp8"}, "_scale", ()),
    ],
)
def test_fp8_weights_are_multiplied_by_their_scales(tiny, tmp_path, family, settings, suffix, grid):
    """`grid` is the size of a block that shares a scale."""
    packed, exact = {}, {}
    for key, weight in load_file(Path(tiny(family), "model.safetensors")).items():
        if re.search(r"(_proj|\.w\d)\.weight$", key):
            block = [size or whole for size, whole in zip(grid or (None, None), weight.shape, strict=True)]
            scales = (1 + torch.rand(len(weight) // block[0], weight.shape[1] // block[1])) / 100
            spread = torch.kron(scales, torch.ones(block))
            packed[key] = (weight / spread).to(torch.float8_e4m3fn)
            packed[key + suffix] = scales if grid else scales[0, 0]
            packed[key.replace(".weight", ".input_scale")] = torch.ones(())
            exact[key] = packed[key].float() * spread
    source = edited(tiny(family), tmp_path / "fp8", packed, quantization_config=settings)
    if not settings:
        (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    plain = reference(edited(tiny(family), tmp_path / "exact", exact), torch.float32)

    model = load(source)
    assert_close(our_logits(model, EXAMPLES), dense_logits(plain, EXAMPLES), atol=1e-4, rtol=0)
    model.save(tmp_path / "out")
    assert_close(reference(tmp_path / "out", torch.float32).state_dict(), plain.state_dict())
    model.load(tmp_path / "out")  # as a run does with best/
    assert_close(our_logits(model, EXAMPLES), dense_logits(plain, EXAMPLES), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "compressed-tensors pack-quantized"),
        ({"load_in_4bit": True}, "load_in_4bit"),
    ],
)
def test_another_quantisation_is_refused_by_name_from_the_config_alone(tiny, rows, tmp_path, settings, named):
    source = edited(tiny("llama"), tmp_path / "in", quantization_config=settings)
    (source / "model.safetensors").unlink()
    with pytest.raises(common.Mistake, match=f"quantised with .*{named}"):
        run(sft, tmp_path / "out", model=source, train=rows, check=True)


def described(parameters):
    return {key: (weight.shape, weight.dtype, weight.requires_grad) for key, weight in parameters}


@pytest.mark.parametrize("mode", [*get_args(Mode), "frozen"])
def test_a_sketch_has_the_real_networks_weights_and_no_values(tiny, mode):
    flags = {"trained": False} if mode == "frozen" else {"tune": mode}
    model = load(tiny("bart"), dtype="bf16", **flags)
    sketch = sketch_network(model.source, model, model.dtype, model.trained, False)
    assert described(sketch.named_parameters()) == described(model.all_weights.items())
    assert all(weight.is_meta for weight in sketch.parameters())


def test_a_sketch_of_a_large_model_needs_only_its_config(tiny, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    model = common.Model(str(tmp_path), common.Args(tokenizer=tiny(), tune="lora"))
    sketch = sketch_network(model.source, model, model.dtype, model.trained, False)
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
@pytest.mark.parametrize(
    ("model_type", "flags", "parallel"),
    [
        ("gemma3", {}, "ddp"),
        ("trocr", {"dropout": 0}, "fsdp"),
        ("qwen2_moe", {"tune": "lora", "tune_targets": ["q", "gate", "up", "down"]}, "fsdp"),
    ],
)
def test_two_ranks_train_as_one_does(small, rows, tmp_path, model_type, flags, parallel):
    given = {"model": small(model_type), "train": rows, "steps": 3, "eval_every": 0, "lr": 1e-2, **flags}
    given |= tokenizer_flag(small(model_type))
    finish("sft", tmp_path / "two", ranks=2, parallel=parallel, **given)
    one = run(sft, tmp_path / "one", **given)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(one, "loss"), rel=1e-4)


@pytest.mark.slow
def test_experts_that_are_modules_stay_trained_though_idle_and_need_one_process(small, monkeypatch):
    folder = small("switch_transformers", num_experts=32, num_sparse_decoder_layers=1)
    flags = {"tune": "lora", "tune_targets": ("up",)}
    model = load(folder, **flags)
    assert len(model.weights) == 2 * len(model._net.tuning) > 64

    monkeypatch.setattr("_common.model.probes.world_size", lambda: 2)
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


TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)
EOS, EOT = 0, 2


def with_untrained_token(source, folder, token):
    """As in a base model, where the tokens that pretraining never met have nearly the same row in the head."""
    head = load_file(Path(source, "model.safetensors"))["lm_head.weight"]
    head[-3:] = head[token] + 1e-4 * torch.randn_like(head[-3:])
    return edited(source, folder, {"lm_head.weight": head})


@pytest.mark.parametrize(("mode", "untrained", "learnt"), [("lora", EOT, EOS), ("lora", 9, EOT), ("full", EOT, EOT)])
def test_a_frozen_head_that_cannot_tell_the_stop_token_apart_learns_eos(tiny, tmp_path, mode, untrained, learnt):
    source = with_untrained_token(tiny("llama", spell={"chat_template": TURNS}), tmp_path / "in", untrained)
    model = load(source, tune=mode)
    (batch,) = model.micro_batches([common.Example([5, 6], [7, EOT])])
    assert batch.labels.tolist() == [7, learnt] and learnt in model.stop_ids


def test_a_frozen_head_that_knows_no_stop_token_is_refused(tiny, tmp_path):
    with pytest.raises(common.Mistake, match="knows no stop token; use --tune full"):
        load(with_untrained_token(tiny("llama"), tmp_path / "in", EOS), tune="lora")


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
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="a vit model doesn't write text from text$"):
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


def longrope(small):
    """Rows of more than 12 tokens take the long factors."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
    return small("phi3", rope_parameters=rope, original_max_position_embeddings=12, max_position_embeddings=48)


def test_length_limits_leave_room_for_soft_prompts(tiny, small):
    def limits(folder, prefix_length=0, **flags):
        model = common.Model(folder, common.Args(**tokenizer_flag(folder), **flags))
        return length_limits(model.source, prefix_length)

    assert limits(tiny()) == (600, UNLIMITED)
    assert limits(tiny(), 5, tune="prompt", tune_size=3) == (592, UNLIMITED)
    assert limits(tiny(), tune="prefix") == (600, UNLIMITED)  # It takes no positions.
    assert limits(tiny("bloom")) == (UNLIMITED, UNLIMITED)
    assert limits(longrope(small), 2) == (46, 10)
    with pytest.raises(common.Mistake, match="599 tokens leaves no room in its context of 600"):
        limits(tiny(), 599)


def rows_around_the_border():
    lengths = [3, 20, 4, 2, 9, 10, 11, 12, 13]
    return [common.Example([3 + (i * n) % 13 for i in range(n)], [4, 7, 5], place=n) for n in lengths]


@torch.no_grad()
def own_logits(plain, example):
    """The model's own pass on this row alone. An answer's last token is never read."""
    return plain(torch.tensor([example.prompt + example.answer[:-1]])).logits[0, -len(example.answer) :]


@pytest.mark.parametrize("flags", [{}, {"micro_batch_size": 4}])
def test_under_longrope_a_long_row_changes_no_short_one_in_training(small, flags):
    model, plain = load(longrope(small), **flags), reference(longrope(small), torch.float32)
    examples = rows_around_the_border()
    batches = model.micro_batches(examples)
    assert sum(len(batch.examples) for batch in batches) == len(examples) > len(batches)
    for batch in batches:
        expected = torch.cat([own_logits(plain, example) for example in batch.examples])
        assert_close(model.head(model(batch).hidden).cpu(), expected, atol=1e-4, rtol=0)
    together = our_logits(model, examples)[:3]
    assert (together - own_logits(plain, examples[0])).abs().max() > 0.01  # So the test could fail.


@pytest.mark.parametrize("lengths", [(3, 20, 4, 2, 9, 10, 13), (3, 4, 2, 11, 12)])
def test_nor_in_decoding(small, lengths):
    model, plain = load(longrope(small)), reference(longrope(small), torch.float32)
    examples = [example for example in rows_around_the_border() if len(example.prompt) in lengths]
    sizes = []
    for wave, decoder in model.decoders(examples, 3):
        answers = common.to_device([example.answer for example in wave])
        found = torch.stack([decoder.next_logits(tokens) for tokens in (None, answers[:, 0], answers[:, 1])], 1)
        for example, logits in zip(wave, found.cpu(), strict=True):  # Each against a fresh pass on the row so far.
            passes = [own_logits(plain, example.with_answer(example.answer[:count]))[-1] for count in (1, 2, 3)]
            assert_close(logits, torch.stack(passes), atol=1e-4, rtol=0)
        sizes.append(len(wave))
    assert sum(sizes) == len(examples) and max(sizes) > 1
