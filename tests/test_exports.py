"""What a saved model's folder holds."""

import json

import pytest
import torch
import transformers
from helpers import VOCABULARY, load, reference, tokenizer_flag
from safetensors.torch import load_file, save_file

import common


def stored_in(dtype, source, folder):
    reference(source, dtype).save_pretrained(folder)
    return folder


def dtypes(path):
    return {tensor.dtype for tensor in load_file(path).values()}


@pytest.mark.parametrize(
    ("stored", "flags", "saved"),
    [
        (torch.bfloat16, {"dtype": "bf16"}, torch.bfloat16),
        (torch.bfloat16, {"dtype": "bf16", "tune": "lora"}, torch.bfloat16),
        (torch.bfloat16, {"dtype": "fp32"}, torch.float32),
        (torch.float32, {"dtype": "bf16"}, torch.float32),
        (torch.bfloat16, {"dtype": "bf16", "row_format": 1}, torch.float32),
        (torch.bfloat16, {"dtype": "bf16", "save_dtype": "fp32"}, torch.float32),
        (torch.float32, {"save_dtype": "fp16"}, torch.float16),
    ],
)
def test_the_saved_type(tiny, tmp_path, stored, flags, saved):
    model = load(stored_in(stored, tiny("llama"), tmp_path / "in"), tokenizer=tiny("llama"), **flags)
    model.save(tmp_path / "out")
    assert dtypes(tmp_path / "out/model.safetensors") == {saved}
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == saved
    assert {weight.dtype for weight in model.weights.values()} == {torch.float32}
    if "tune" in flags:
        assert dtypes(tmp_path / "out/adapter/adapter_model.safetensors") == {torch.float32}


def test_a_weight_that_the_model_keeps_in_fp32_is_saved_so(small, tmp_path):
    load(small("ernie4_5_moe"), save_dtype="bf16").save(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    exact = {key for key, tensor in saved.items() if tensor.dtype == torch.float32}
    assert exact and all("gate.weight" in key or "moe_statics" in key for key in exact)


def test_a_checkpoint_with_a_tower_is_saved_whole(small, tmp_path):
    source = stored_in(torch.bfloat16, small("qwen3_5"), tmp_path / "in")
    load(source, dtype="bf16", **tokenizer_flag(small("qwen3_5"))).save(tmp_path / "out")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, tmp_path / "out"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, tmp_path / "out"))
    assert after == before


def test_generate_stops_on_the_token_that_closes_a_turn(tiny, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    model = load(tiny("llama", spell={"chat_template": template}))
    model.save(tmp_path)
    end_of_turn = model.tokenizer.convert_tokens_to_ids("<eot>")
    plain = reference(tmp_path)
    assert plain.generation_config.eos_token_id == [0, end_of_turn]
    written = plain.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[end_of_turn], 1e3]])
    assert written.tolist() == [[5, end_of_turn]]


def test_a_run_of_format_1_keeps_the_end_tokens_that_it_never_read(tiny, tmp_path):
    load(tiny("llama", eos_token_id=[len(VOCABULARY) - 1]), row_format=1).save(tmp_path)
    assert reference(tmp_path).generation_config.eos_token_id == [0, len(VOCABULARY) - 1]


def test_a_tuning_that_lacks_a_tensor_is_refused(tiny, tmp_path):
    load(tiny(), tune="prefix").save(tmp_path)
    tensors = load_file(tmp_path / "tuning.safetensors")
    tensors.popitem()
    save_file(tensors, tmp_path / "tuning.safetensors")
    with pytest.raises(common.Mistake, match="not those that tuning.json describes"):
        load(tmp_path)
