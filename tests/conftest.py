"""Tiny models and rows, built here, so that no test downloads anything."""

import os
import shutil

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import helpers
import pytest
import torch
import transformers
from bench.small_models import small_model

from _common.distributed import say_once

torch.set_num_threads(1)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True)
def nothing_said_yet():
    say_once.cache_clear()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, ...) is the folder of a small random model with its tokenizer."""
    made = {}

    def make(family="gpt2", seed=0, **options):
        key = repr((family, seed, options))
        if key not in made:
            made[key] = str(tmp_path_factory.mktemp(family))
            helpers.save_tiny(made[key], family, seed, **options)
        return made[key]

    return make


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """small(model_type, ...) is the same for any architecture in transformers."""
    made = {}

    def make(model_type, **changes):
        key = repr((model_type, changes))
        if key not in made:
            made[key] = str(tmp_path_factory.mktemp(model_type))
            model = small_model(model_type, **changes)
            model.save_pretrained(made[key])
            helpers.word_tokenizer(end=model.config.is_encoder_decoder).save_pretrained(f"{made[key]}/tokenizer")
        return made[key]

    return make


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder with the runs that earlier releases wrote, and their models and rows."""
    folder = tmp_path_factory.mktemp("stored")
    for archive in helpers.ROOT.glob("tests/stored/*.tar.xz"):
        shutil.unpack_archive(archive, folder)
    return folder


@pytest.fixture
def rows(tmp_path):
    """Eleven prompts and answers of different lengths."""
    return helpers.write_rows(tmp_path / "rows.jsonl", helpers.random_rows(11))
