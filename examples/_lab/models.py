"""A tokenizer and untrained Llamas, made from nothing but the rows."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast


def _make_tokenizer(texts: Iterable[str]) -> PreTrainedTokenizerFast:
    """Byte-level BPE. Every text starts with a space, so a prompt has the same tokens when words come before it."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1024, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<end>")


def _make_model(folder: Path, tokenizer: PreTrainedTokenizerFast, layers: int, width: int, seed: int) -> None:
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


def make_models(folder: Path, pairs: list[tuple[str, str]], seeds: int) -> None:
    """teacher/, and student-0/ and so on for each seed. Those that are there already stay, since runs name them."""
    tokenizer = _make_tokenizer(f"{prompt}\n{answer}" for prompt, answer in pairs)
    shapes = {"teacher": (4, 128, 0)}
    for seed in range(seeds):
        shapes[f"student-{seed}"] = (2, 32, seed)
    for name, (layers, width, seed) in shapes.items():
        if not (folder / name / "tokenizer.json").exists():
            _make_model(folder / name, tokenizer, layers, width, seed)
