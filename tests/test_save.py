"""A model's files: what a saved folder holds, which commit of the Hub is read, and the fingerprint."""

import json
import os
import shutil

import pytest
import torch
import transformers
from helpers import (
    dense_logits,
    disturbed,
    examples_of,
    load,
    metrics,
    our_logits,
    random_rows,
    read_lines,
    reference,
    run,
    tokenizer_flag,
    weights,
    word_tokenizer,
    write_rows,
)
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import common
import seq2seq_ft
import sft
from _common.disk import read_json, write_json
from _common.hub import fingerprint

EXAMPLES = examples_of(random_rows(4))


def edit(path, **changes):
    """A change to None removes the field."""
    settings = read_json(path) | changes
    write_json(path, {key: value for key, value in settings.items() if key not in changes or value is not None})
    return read_json(path)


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
    assert_close(after, before, atol=0, rtol=0)
    assert read_json(tmp_path / "out/config.json") == read_json(source / "config.json")


@pytest.mark.parametrize(
    ("family", "old_style"),
    [
        ("llama", {"rope_parameters": None, "rope_theta": 1e5, "dtype": None, "torch_dtype": "float32"}),
        ("flan", {"tie_word_embeddings": False, "scale_decoder_outputs": None}),
    ],
)
def test_files_in_the_style_of_transformers_4_stay_so(tiny, tmp_path, family, old_style):
    source = shutil.copytree(tiny(family), tmp_path / "in")
    edit(source / "config.json", **old_style)
    edit(source / "tokenizer_config.json", additional_special_tokens=["m"], tokenizer_class="PreTrainedTokenizerFast")
    carried = ["spiece.model", "preprocessor_config.json", "special_tokens_map.json"]
    for name in [*carried, "optimizer.pt", "scores.json"]:
        (source / name).write_text("{}")
    out = tmp_path / "out"
    load(source).save(out)
    for name in ["config.json", "tokenizer_config.json", "tokenizer.json", *carried]:
        assert read_json(out / name) == read_json(source / name), name
    assert set(os.listdir(source)) - set(os.listdir(out)) == {"optimizer.pt", "scores.json"}
    assert_close(dense_logits(reference(out), EXAMPLES), dense_logits(reference(source), EXAMPLES))


def test_a_head_that_was_not_loaded_is_no_longer_declared(small, tmp_path, capsys):
    source = shutil.copytree(small("qwen3_5"), tmp_path / "in")
    config = read_json(source / "config.json")
    config["text_config"]["mtp_num_hidden_layers"] = 1
    write_json(source / "config.json", config)
    load(source).save(tmp_path / "out")
    config["text_config"]["mtp_num_hidden_layers"] = 0
    assert read_json(tmp_path / "out/config.json") == config
    assert "multi-token-prediction head" in capsys.readouterr().out
    load(tmp_path / "out")
    assert "multi-token-prediction head" not in capsys.readouterr().out


@pytest.mark.parametrize("learnt", [None, "{{ 'new' }}", "{{ 'old' }}"])
@pytest.mark.parametrize(("mode", "part"), [("full", ""), ("prompt", ""), ("lora", "adapter")])
def test_the_saved_template_is_the_learnt_one(tiny, tmp_path, learnt, mode, part):
    source = shutil.copytree(tiny(), tmp_path / "in")
    edit(source / "tokenizer_config.json", chat_template="{{ 'old' }}")
    write_json(source / "chat_template.json", {"chat_template": "{{ 'old' }}"})  # A processor would prefer this one.
    model = load(source, tune=mode)
    model.learnt_template = learnt
    model.save(tmp_path / "out")
    out = tmp_path / "out" / part
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == learnt
    assert read_json(out / "tokenizer_config.json").get("chat_template") in (None, learnt)
    assert (out / "chat_template.json").exists() == (learnt == "{{ 'old' }}")
    assert common.Model(str(out), common.Args(), trained=False).tokenizer.chat_template == learnt


def test_the_tokenizer_of_the_flag_takes_the_place_of_the_sources(tiny, tmp_path):
    source = shutil.copytree(tiny("llama"), tmp_path / "in")
    (source / "spiece.model").write_text("the source's")
    other = word_tokenizer(["</s>", "<s>", "<unk>", "x", "y"])
    other.save_pretrained(tmp_path / "other")
    load(source, tokenizer=str(tmp_path / "other")).save(tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == other.get_vocab()
    assert not (tmp_path / "out/spiece.model").exists()


@pytest.mark.parametrize(("mode", "umask"), [("lora", 0o022), ("prefix", 0o027)])
def test_every_file_follows_the_umask(tiny, tmp_path, mode, umask):
    model = load(tiny(), tune=mode)
    before = os.umask(umask)
    try:
        model.save(tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.*")} == {0o666 & ~umask}


def test_a_model_with_code_of_its_own_is_saved_with_it(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = shutil.copytree(tiny("llama"), tmp_path / "in")
    (source / "mine.py").write_text("from transformers import LlamaForCausalLM\nclass Mine(LlamaForCausalLM): pass\n")
    edit(source / "config.json", auto_map={"AutoModelForCausalLM": "mine.Mine"})
    load(source, trust_remote_code=True).save(tmp_path / "out")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert type(saved).__name__ == "Mine"


@pytest.mark.parametrize(
    ("script", "family", "flags"),
    [(sft, "llama", {"repetition_penalty": 1.5, "max_new_tokens": 24}), (seq2seq_ft, "bart", {})],
)
def test_generate_writes_what_was_evaluated(tiny, rows, tmp_path, script, family, flags):
    source = shutil.copytree(tiny(family), tmp_path / "in")
    styles = {"min_length": 56, "max_length": 142, "no_repeat_ngram_size": 1, "forced_eos_token_id": 3, "num_beams": 2}
    edit(source / "generation_config.json", **styles, do_sample=family == "llama", temperature=5.0)
    out = run(script, tmp_path / "out", model=source, train=rows, test=rows, steps=1, eval_every=0, **flags)
    plain, tokenizer = reference(out / "final"), transformers.AutoTokenizer.from_pretrained(out / "final")
    predictions = read_lines(out / "predictions/rows.jsonl")
    assert any(row["prediction"] for row in predictions)
    for row in predictions:
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        written = plain.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=flags.get("max_new_tokens", 8)
        )
        answer = written[0, 1 if family == "bart" else ids.shape[1] :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == row["prediction"]


def test_a_run_with_no_rows_saves_no_sampling_limit(tiny, tmp_path):
    out = run(sft, tmp_path, model=tiny(), steps=0, max_new_tokens=None)
    assert "max_new_tokens" not in read_json(out / "final/generation_config.json")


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


def test_a_tuning_that_lacks_a_tensor_is_refused(tiny, tmp_path):
    load(tiny(), tune="prefix").save(tmp_path)
    tensors = load_file(tmp_path / "tuning.safetensors")
    tensors.popitem()
    save_file(tensors, tmp_path / "tuning.safetensors")
    with pytest.raises(common.Mistake, match="not those that tuning.json describes"):
        load(tmp_path)


# --- The Hub ---

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def push(tmp_path, monkeypatch):
    """push(name, commit, folder) puts a commit into a cache of the Hub, and moves a branch to it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def commit_to(name, commit, folder, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        if not os.path.exists(f"{folder}/config.json"):  # The cache also records what the Hub was found to lack.
            write_json(repository / ".no_exist" / commit / "config.json", "")

    return commit_to


@pytest.mark.parametrize("flags", [{}, {"tokenizer": "some/words"}])
def test_a_run_resumes_on_the_commits_that_it_began_with(tiny, rows, tmp_path, push, monkeypatch, flags):
    for name in ("some/model", "some/words"):
        push(name, FIRST, tiny("llama"))
    given = {
        "model": "some/model",
        "train": rows,
        "steps": 2,
        "save_every": 1,
        "eval_every": 0,
        "tune": "lora",
        **flags,
    }
    whole = run(sft, tmp_path / "whole", **given)
    assert read_json(whole / "config.json")["commits"] == dict.fromkeys(["some/model", *flags.values()], FIRST)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common.Run, "save_final", lambda *_: exit())
        run(sft, tmp_path / "stopped", **given)

    for name in ("some/model", "some/words"):
        push(name, SECOND, tiny("gpt2", spell={}))
    resumed = run(sft, tmp_path / "stopped", **given)
    assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    for name in ("config.json", "tokenizer.json", "generation_config.json", "adapter/adapter_config.json"):
        assert read_json(resumed / "final" / name) == read_json(whole / "final" / name)
    with pytest.raises(common.Mistake, match="has changed|have changed"):  # Today's command means another model.
        run(sft, whole, **given)


def loaded(name, **flags):
    model = common.Model(str(name), common.Args(dtype="fp32", **flags), trained=bool(flags))
    model.load()
    return model


def test_a_lora_is_merged_into_the_revision_that_it_names_also_from_the_hub(tiny, tmp_path, push):
    push("some/model", FIRST, tiny("llama"), branch="v1")
    push("some/model", SECOND, tiny("llama", 1))
    model = loaded("some/model@v1", tune="lora")
    assert_close(our_logits(model, EXAMPLES), our_logits(load(tiny("llama")), EXAMPLES))
    for weight in model.weights.values():
        weight.data.normal_(std=0.2)
    model.save(tmp_path / "out")
    adapter = tmp_path / "out/adapter"
    config = read_json(adapter / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("some/model", FIRST)

    push("some/lora", FIRST, adapter)
    edit(adapter / "adapter_config.json", revision="v1")
    for name in (adapter, "some/lora"):
        assert_close(our_logits(loaded(name), EXAMPLES), our_logits(model, EXAMPLES), atol=1e-4, rtol=0)
    assert fingerprint("some/lora") == fingerprint(str(adapter))


def test_a_hub_name_has_the_fingerprint_of_its_files(tiny, push):
    push("some/model", FIRST, tiny())
    assert fingerprint("some/model") == fingerprint(tiny())


# --- Fingerprints ---


def save_whole(model, folder):
    model.save_pretrained(folder)


def save_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="20KB")


def save_pickle(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("save", [save_whole, save_shards, save_pickle])
def test_a_fingerprint_changes_with_one_matrix_and_not_with_the_folder(tiny, tmp_path, save):
    model = reference(tiny("llama"), torch.float32)
    save(model, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    (tmp_path / "moved/README.md").write_text("Notes.")
    model.model.layers[1].self_attn.v_proj.weight.data += 1e-3
    save(model, tmp_path / "changed")
    first, moved, changed = (fingerprint(str(tmp_path / name)) for name in ("a", "moved", "changed"))
    assert first == moved != changed


@pytest.mark.parametrize(("mode", "part"), [("lora", "adapter"), ("prompt", "")])
def test_a_fingerprint_covers_a_tuning_and_its_base(tiny, tmp_path, mode, part):
    found = []
    for name, seed, size in (("a", 0, 2), ("same", 0, 2), ("base", 1, 2), ("tuning", 0, 3)):
        base = shutil.copytree(tiny("llama", seed), tmp_path / f"{name}-base")
        disturbed(base, tune=mode, tune_size=size).save(tmp_path / name)
        found.append(fingerprint(str(tmp_path / name / part)))
    assert found[0] == found[1] and len(set(found)) == 3


def test_a_folder_without_weights_is_named(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="can't read the weights of .* can't find model.safetensors"):
        fingerprint(str(tmp_path))


def test_a_fingerprint_changes_with_the_config_but_not_with_the_version_that_wrote_it(tiny, tmp_path):
    path = shutil.copytree(tiny("llama"), tmp_path / "copy") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"transformers_version": "9"}))
    assert fingerprint(str(path.parent)) == fingerprint(tiny("llama"))
    path.write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert fingerprint(str(path.parent)) != fingerprint(tiny("llama"))


# --- Sound models load, and what is saved is what was trained ---


def with_added_tokens(folder, source, *tokens):
    words = transformers.AutoTokenizer.from_pretrained(shutil.copytree(source, folder))
    words.add_tokens(list(tokens))
    words.save_pretrained(folder)
    return folder


def test_a_token_that_the_model_lacks_costs_only_a_row_that_has_it(tiny, rows, tmp_path):
    model = with_added_tokens(tmp_path / "model", tiny("gemma3"), "<image>")
    flags = {"train": rows, "steps": 1, "eval_every": 0}
    plain = run(sft, tmp_path / "plain", model=tiny("gemma3"), **flags)
    assert metrics(run(sft, tmp_path / "run", model=model, **flags), "loss") == metrics(plain, "loss")
    with pytest.raises(common.Mistake, match="line 1: .* has no embedding for the token <image>"):
        run(sft, tmp_path / "image", model=model, train=write_rows(tmp_path / "a.jsonl", [{"text": "a <image>"}]))


def test_new_tokens_that_a_frozen_head_cannot_tell_apart_are_refused(tiny, tmp_path):
    model = with_added_tokens(tmp_path / "model", tiny("llama"), "<keep>", "<bin>")
    resized = reference(model, torch.float32)
    resized.resize_token_embeddings(18)
    resized.save_pretrained(model)
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "output": "<keep>"}, {"prompt": "b", "output": "<bin>"}])
    with pytest.raises(common.Mistake, match="can't tell the answers' token <keep> .* use --tune full"):
        run(sft, tmp_path / "lora", model=model, train=train, tune="lora")
    assert metrics(run(sft, tmp_path / "full", model=model, train=train, steps=1))


def test_a_lora_on_an_adapter_saves_the_whole_model_and_no_adapter(tiny, tmp_path):
    disturbed(tiny("llama"), tune="lora").save(tmp_path / "first")
    second = disturbed(tmp_path / "first/adapter", tune="lora")
    second.save(tmp_path / "second")
    assert not (tmp_path / "second/adapter").exists()
    expected = dense_logits(reference(tmp_path / "second"), EXAMPLES)
    assert_close(our_logits(second, EXAMPLES).double(), expected, rtol=1e-4, atol=1e-4)


def test_a_callers_limit_wins_and_no_file_holds_a_local_path(tiny, rows, tmp_path):
    final = run(sft, tmp_path / "run", model=tiny(), train=rows, steps=1) / "final"
    written = reference(final).generate(torch.tensor([[3, 4]]), max_length=42, suppress_tokens=[0])
    assert written.shape == (1, 42)
    assert not [path for path in final.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]


def test_the_sources_files_are_saved_as_they_were_at_the_start(tiny, tmp_path):
    model = load(shutil.copytree(tiny("llama"), tmp_path / "source"))
    edit(tmp_path / "source/config.json", rms_norm_eps=0.5)
    (tmp_path / "source/tokenizer.json").write_text("overwritten")
    model.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "source")
    model.save(tmp_path / "again")
    for folder in ("saved", "again"):
        assert_close(our_logits(load(tmp_path / folder), EXAMPLES), our_logits(model, EXAMPLES))


def test_an_eos_token_in_the_config_alone_serves_and_an_encoder_is_refused(tiny, rows, tmp_path):
    edit(shutil.copytree(tiny(), tmp_path / "model") / "tokenizer_config.json", eos_token=None)
    flags = {"train": rows, "steps": 1, "eval_every": 0}
    out = run(sft, tmp_path / "run", model=tmp_path / "model", **flags)
    assert metrics(out, "loss") == metrics(run(sft, tmp_path / "plain", model=tiny(), **flags), "loss")
    assert transformers.AutoTokenizer.from_pretrained(out / "final").eos_token == "</s>"
    with pytest.raises(common.Mistake, match="encoders are not supported"):
        load(tiny("bert"))


def test_models_from_several_steps_are_kept(tiny, rows, tmp_path):
    flags = {"model": tiny(), "train": rows, "schedule": "constant", "eval_every": 0}
    out = run(sft, tmp_path / "run", steps=4, keep_models=2, **flags)
    assert sorted(path.name for path in (out / "models").iterdir()) == ["step-2", "step-4"]
    assert_close(weights(out, "models/step-2"), weights(run(sft, tmp_path / "short", steps=2, **flags)), rtol=0, atol=0)
    with pytest.raises(common.Mistake, match="is a checkpoint.*--keep-models"):
        run(sft, tmp_path / "again", model=out / "checkpoints/step-4", test=rows)
