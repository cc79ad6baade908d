"""Remembered words give the tokenizer's own ids, and a tokenizer for which they might not is left alone."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as cut
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN

from _common.data.known_words import known_words, remembering_words

PIECES = [*"   ab1.'\n\r\t\xa0\x1c\x85\u180e\u3000\u0301今🙂", "'s", "<eot>", "<mask>"]


def random_texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randrange(14))) for _ in range(2000)]


def trained(steps, normalizer=None, added="<eot>"):
    """Its merges are learnt from uncut text, so they span spaces wherever the steps let them."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = cut.ByteLevel(add_prefix_space=False, use_regex=False)
    core.train_from_iterator(random_texts(0), trainers.BpeTrainer(vocab_size=600, show_progress=False))
    core.pre_tokenizer, core.normalizer = cut.Sequence(steps), normalizer
    core.add_tokens([added, AddedToken("<mask>", lstrip=True)])
    return SimpleNamespace(is_fast=True, backend_tokenizer=core)


def split_by(pattern):
    return [cut.Split(Regex(pattern), "isolated"), cut.ByteLevel(add_prefix_space=False, use_regex=False)]


GPT2 = cut.ByteLevel(add_prefix_space=False)
LLAMA = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()])
@pytest.mark.parametrize("steps", [[GPT2], [cut.Digits(True), GPT2], split_by(QWEN), split_by(LLAMA)])
def test_any_text_gets_the_tokenizers_own_ids(steps, normalizer):
    tokenizer = trained(steps, normalizer)
    with remembering_words(tokenizer):
        for text in random_texts(1):
            assert known_words[id(tokenizer)].ids(text) == tokenizer.backend_tokenizer.encode(text).ids
    assert not known_words


@pytest.mark.parametrize(
    "options",
    [
        {"steps": [cut.ByteLevel(add_prefix_space=False, use_regex=False)]},
        {"steps": [cut.ByteLevel(add_prefix_space=True)]},
        {"steps": [cut.Metaspace()]},
        {"steps": split_by(r"\S+ ?")},
        {"steps": [GPT2], "normalizer": normalizers.Strip()},
        {"steps": [GPT2], "added": "a b"},
        {"steps": [GPT2], "added": AddedToken("<eot>", rstrip=True)},
    ],
)
def test_other_tokenizers_are_left_alone(options):
    with remembering_words(trained(**options)):
        assert not known_words
