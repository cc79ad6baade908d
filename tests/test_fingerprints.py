"""A fingerprint follows the weights, and not their place."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import disturbed, reference

import common
from _common.model.save import fingerprint


def save_whole(model, folder):
    model.save_pretrained(folder)


def save_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="20KB")


def save_pickle(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


@pytest.mark.parametrize("save", [save_whole, save_shards, save_pickle])
def test_it_changes_with_one_matrix_and_not_with_the_folder(tiny, tmp_path, save):
    model = reference(tiny("llama"), torch.float32)
    save(model, tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "moved")
    (tmp_path / "moved/README.md").write_text("Notes.")
    model.model.layers[1].self_attn.v_proj.weight.data += 1e-3
    save(model, tmp_path / "changed")
    first, moved, changed = (fingerprint(str(tmp_path / name)) for name in ("a", "moved", "changed"))
    assert first == moved != changed


@pytest.mark.parametrize(("mode", "part"), [("lora", "adapter"), ("prompt", "")])
def test_it_covers_a_tuning_and_its_base(tiny, tmp_path, mode, part):
    found = []
    for name, seed, size in (("a", 0, 2), ("same", 0, 2), ("base", 1, 2), ("tuning", 0, 3)):
        base = shutil.copytree(tiny("llama", seed), tmp_path / f"{name}-base")
        disturbed(base, tune=mode, tune_size=size).save(tmp_path / name)
        found.append(fingerprint(str(tmp_path / name / part)))
    assert found[0] == found[1] and len(set(found)) == 3


def test_a_hub_name_is_read_from_the_cache(tiny, tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    shutil.copytree(tiny(), repository / "snapshots" / ("a" * 40))
    Path(repository, "refs").mkdir()
    Path(repository, "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert fingerprint("some/model") == fingerprint(tiny())


def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(common.Mistake, match="can't read the weights of .* neither model.safetensors"):
        fingerprint(str(tmp_path))


def test_it_changes_with_the_config_but_not_with_the_version_that_wrote_it(tiny, tmp_path):
    path = shutil.copytree(tiny("llama"), tmp_path / "copy") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"transformers_version": "9"}))
    assert fingerprint(str(path.parent)) == fingerprint(tiny("llama"))
    path.write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert fingerprint(str(path.parent)) != fingerprint(tiny("llama"))
