"""examples/cut.py, against the teacher with its dropped layers passed over."""

import json
import math
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import transformers as tf
from helpers import ROOT, argv, disturbed, execute, metrics, reference, run, word_tokenizer
from safetensors.torch import load_file

import kd
from examples import cut

IDS = torch.randint(3, 16, (2, 11), generator=torch.Generator().manual_seed(0))  # longer than the windows below
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
# Each family's layers differ so that keeping 0, 3 and 5 is not the same as keeping the config's first three.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": [LOCAL] * 5 + [GLOBAL]},
    "qwen3": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0, 1, 1]},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1, 3]},
}


def save(folder, family, dtype=torch.float32, **options):
    settings = SIZES | {"num_hidden_layers": 6, "vocab_size": 16, "bos_token_id": 1, "eos_token_id": 0}
    config = tf.AutoConfig.for_model(family, **settings | {"pad_token_id": 2} | FAMILIES.get(family, {}) | options)
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    model.generation_config.repetition_penalty = 3.0
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def cut_into(out, teacher, **flags):
    cut.main(argv(teacher=teacher, out=out, **flags))
    return reference(out, torch.float32)


def refusal(capsys, out, teacher, **flags):
    before = set(Path(out).parent.iterdir())
    with pytest.raises(SystemExit, match="2"):
        cut_into(out, teacher, **flags)
    assert set(Path(out).parent.iterdir()) == before
    return capsys.readouterr().err


def silence(layers, kept):
    """A layer whose weights are all 0 adds nothing to what passes through it."""
    for number in set(range(len(layers))) - set(kept):
        for weight in layers[number].parameters():
            weight.data.zero_()


def assert_generates_alike_with_and_without_a_cache(model):
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "attention_mask": torch.ones_like(IDS)}
    assert torch.equal(model.generate(IDS, use_cache=True, **options), model.generate(IDS, use_cache=False, **options))


def test_kept_layers():
    assert cut.kept_layers(12, 6) == [0, 2, 4, 7, 9, 11]  # DistilBART's
    assert cut.kept_layers(12, 1) == [0] and cut.kept_layers(6, 3) == [0, 3, 5]
    for depth in range(2, 40):
        for count in range(2, depth + 1):
            exact = [math.floor(Fraction(i * (depth - 1), count - 1) + Fraction(1, 2)) for i in range(count)]
            assert cut.kept_layers(depth, count) == exact == sorted(set(exact))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_is_its_teacher_without_the_dropped_layers(tmp_path, family):
    teacher = reference(save(tmp_path / "teacher", family), torch.float32)
    student = cut_into(tmp_path / "new/student", tmp_path / "teacher", layers=3)
    silence(teacher.transformer.h if family == "gpt2" else teacher.model.layers, [0, 3, 5])
    torch.testing.assert_close(student(IDS).logits, teacher(IDS).logits)
    assert student.config.num_hidden_layers == 3 and student.generation_config.repetition_penalty == 3
    tied = [model.lm_head.weight is model.get_input_embeddings().weight for model in (student, teacher)]
    assert tied[0] == tied[1]
    assert_generates_alike_with_and_without_a_cache(student)


@pytest.mark.parametrize("family", ["t5", "flan"])
@pytest.mark.parametrize(("encoder_layers", "kept"), [(None, [0, 1, 2, 3]), (3, [0, 2, 3])])
def test_each_stack_of_a_t5_is_cut_by_itself(tiny, tmp_path, family, encoder_layers, kept):
    folder = tiny(family, num_layers=4, num_decoder_layers=6)
    student = cut_into(tmp_path / "student", folder, layers=3, encoder_layers=encoder_layers)
    teacher = reference(folder, torch.float32)
    silence(teacher.decoder.block, [0, 3, 5])
    silence(teacher.encoder.block, kept)
    torch.testing.assert_close(student(IDS, labels=IDS).logits, teacher(IDS, labels=IDS).logits)
    assert (len(student.encoder.block), len(student.decoder.block)) == (len(kept), 3)
    assert_generates_alike_with_and_without_a_cache(student)


@pytest.mark.slow
def test_a_cut_bart_learns_from_its_teacher(tiny, rows, tmp_path):
    folder = tiny("bart", decoder_layers=4)
    student, teacher = cut_into(tmp_path / "student", folder, layers=2), reference(folder, torch.float32)
    del teacher.model.decoder.layers[1:3]  # Its layers end in a norm, so they can't be silenced.
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS, "use_cache": False}
    torch.testing.assert_close(student(**inputs).logits, teacher(**inputs).logits)
    assert_generates_alike_with_and_without_a_cache(student)
    given = {"train": rows, "batch_size": 11, "steps": 8, "lr": 3e-3, "dropout": 0, "eval_every": 0, "save_every": 0}
    losses = metrics(run(kd, tmp_path / "run", teacher=folder, student=tmp_path / "student", **given), "loss")
    assert 0 < losses[-1] < losses[0] / 2


def test_keeping_every_layer_changes_nothing_not_even_the_type(tmp_path):
    teacher = save(tmp_path / "teacher", "gemma3_text", torch.bfloat16)
    (tmp_path / "student").mkdir()
    cut_into(tmp_path / "student", teacher, layers=6)
    for name in ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json"):
        assert (tmp_path / "student" / name).read_bytes() == (teacher / name).read_bytes(), name
    assert len({path.stat().st_mode for path in (tmp_path / "student").iterdir()}) == 1


def test_the_config_changes_only_where_the_cut_does(tmp_path):
    path = save(tmp_path / "teacher", "llama") / "config.json"
    config = json.loads(path.read_text()) | {"rope_theta": 1e5}
    del config["rope_parameters"]  # as transformers 4 wrote it
    path.write_text(json.dumps(config))
    cut_into(tmp_path / "student", path.parent, layers=3)
    assert json.loads((tmp_path / "student/config.json").read_text()) == config | {"num_hidden_layers": 3}


def test_a_vision_tower_and_its_processor_are_kept(small, tmp_path):
    teacher = shutil.copytree(small("qwen3_5"), tmp_path / "teacher")
    word_tokenizer().save_pretrained(teacher)
    (teacher / "preprocessor_config.json").write_text("{}")
    student = cut_into(tmp_path / "student", teacher, layers=2)
    assert type(student) is tf.Qwen3_5ForConditionalGeneration and len(student.model.language_model.layers) == 2
    before, after = (
        {key: tensor for key, tensor in load_file(folder / "model.safetensors").items() if "visual" in key}
        for folder in (teacher, tmp_path / "student")
    )
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert before and (tmp_path / "student/preprocessor_config.json").exists()


def test_a_lora_is_merged_and_a_prompt_is_refused(tiny, tmp_path, capsys):
    for mode in ("lora", "prompt"):
        disturbed(tiny("llama"), tune=mode).save(tmp_path / mode)
    student = cut_into(tmp_path / "student", tmp_path / "lora/adapter", layers=2)
    torch.testing.assert_close(student.state_dict(), reference(tmp_path / "lora", torch.float32).state_dict())
    assert "holds a tuning" in refusal(capsys, tmp_path / "other", tmp_path / "prompt", layers=1)


def test_a_kind_of_layer_that_disappears_is_pointed_out(tmp_path, capsys):
    teacher = save(tmp_path / "teacher", "gemma3_text", layer_types=[LOCAL, GLOBAL] + [LOCAL] * 4)
    cut_into(tmp_path / "student", teacher, layers=3)
    assert "no kept layer has 'full_attention' in layer_types" in capsys.readouterr().err


def test_the_check_catches_a_field_that_the_tables_lack(tmp_path, capsys, monkeypatch):
    teacher = save(tmp_path / "teacher", "gpt2", scale_attn_by_inverse_layer_idx=True)
    assert "scale_attn_by_inverse_layer_idx ties" in refusal(capsys, tmp_path / "student", teacher, layers=3)
    monkeypatch.setattr(cut, "_TIED_TO_PLACE", ())
    assert "logits differ by" in refusal(capsys, tmp_path / "student", teacher, layers=3)
    monkeypatch.setattr(cut, "_LAYER_NUMBERS", ())
    experts = save(tmp_path / "experts", "qwen3_moe", mlp_only_layers=[3])
    assert "don't fit their new places" in refusal(capsys, tmp_path / "student", experts, layers=3)


def test_mistakes_write_nothing(tiny, tmp_path, capsys):
    out = tmp_path / "student"
    assert "must be from 1 to 2" in refusal(capsys, out, tiny(), layers=3)
    assert "must be from 1 to 2" in refusal(capsys, out, tiny("t5"), layers=1, encoder_layers=0)
    assert "at least --layers" in refusal(capsys, out, tiny("t5"), layers=2, encoder_layers=1)
    assert "has no encoder" in refusal(capsys, out, tiny(), layers=1, encoder_layers=1)
    assert "nowhere" in refusal(capsys, out, tmp_path / "nowhere", layers=1)
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "already holds files" in refusal(capsys, out, tiny(), layers=1)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_the_command(tiny, tmp_path):
    done = execute([sys.executable, ROOT / "examples/cut.py", *argv(teacher=tiny(), layers=1, out="one")], cwd=tmp_path)
    assert done.returncode == 0 and "keeping 0." in done.stdout
    assert len(reference(tmp_path / "one").transformer.h) == 1


def test_a_student_that_loses_its_only_attention_layer_is_refused(tmp_path, capsys):
    sizes = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8, "mamba_d_head": "auto"}
    said = refusal(
        capsys, tmp_path / "student", save(tmp_path / "teacher", "bamba", attn_layer_indices=[2], **sizes), layers=3
    )
    assert "no kept layer is among its attn_layer_indices" in said and "couldn't generate" in said
