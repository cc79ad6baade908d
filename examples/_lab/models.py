"""A tokenizer and untrained Llamas, made from nothing but the rows."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

VOCABULARY = 1024


def _make_tokenizer(pairs: list[tuple[str, str]], size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE. Every text starts with a space, so a prompt has the same tokens when words come before it."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    texts = [f"{prompt}\n{answer}" for prompt, answer in pairs]
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")


def _make_model(folder: Path, tokenizer: PreTrainedTokenizerFast, layers: int, width: int, seed: int) -> None:
    if (folder / "tokenizer.json").exists():  # It stays, since runs name it.
        return
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=3 * width,
        num_attention_heads=4,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def make_teacher(folder: Path, pairs: list[tuple[str, str]]) -> None:
    _make_model(folder / "teacher", _make_tokenizer(pairs, VOCABULARY), layers=4, width=128, seed=0)


def make_students(folder: Path, pairs: list[tuple[str, str]], seeds: int, vocabulary: int) -> None:
    """student-seed0/, and so on for each seed."""
    tokenizer = _make_tokenizer(pairs, vocabulary)
    for seed in range(seeds):
        _make_model(folder / f"student-seed{seed}", tokenizer, layers=2, width=32, seed=seed)
