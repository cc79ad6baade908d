"""Write a random-weight checkpoint with a real model's shape, for timing where its weights can't be had.

A random model never ends its answer, so one residual channel is held near constant and the
end-of-text row reads it: answers then stop at random, after --mean-length tokens on average,
much as a tuned model's do on Dolly. Time with a learning rate near zero to keep it so.

    python standins.py gpt2-xl teacher --tokenizer openai-community/gpt2
"""

import argparse
import math

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    PretrainedConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3Config,
)

WORDS = [f"w{number}" for number in range(73)]  # With the two special tokens, 75.


def qwen(kind: type, width: int, depth: int, heads: int, kv_heads: int, mlp: int, **options: int) -> PretrainedConfig:
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": mlp}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return kind(**sizes | {"vocab_size": 151936, "tie_word_embeddings": True} | options)


SHAPES: dict[str, PretrainedConfig] = {
    "distilgpt2": GPT2Config(n_layer=6),
    "gpt2": GPT2Config(),
    "gpt2-xl": GPT2Config(n_embd=1600, n_layer=48, n_head=25),
    "qwen2.5-0.5b": qwen(Qwen2Config, 896, 24, 14, 2, 4864),
    "qwen2.5-3b": qwen(Qwen2Config, 2048, 36, 16, 2, 11008),
    "qwen3-1.7b": qwen(Qwen3Config, 2048, 28, 16, 8, 6144),
    "qwen3-8b": qwen(Qwen3Config, 4096, 36, 32, 8, 12288, tie_word_embeddings=False),
}
# For counting, since a pass launches as many kernels at any width. They read `WORDS`.
NARROW = {f"narrow-gpt2-{n}": GPT2Config(n_embd=16, n_layer=n, n_head=2, vocab_size=75) for n in (2, 4, 12, 48)}
NARROW |= {f"narrow-qwen3-{n}": qwen(Qwen3Config, 16, n, 2, 1, 48, head_dim=8, vocab_size=75) for n in (1, 2)}


def word_tokenizer() -> PreTrainedTokenizerFast:
    ids = {word: number for number, word in enumerate([*WORDS, "<unk>", "</s>"])}
    core = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


@torch.no_grad()
def standin(config: PretrainedConfig, eos: int, mean_length: float) -> torch.nn.Module:
    config.bos_token_id = config.eos_token_id = eos
    model = AutoModelForCausalLM.from_config(config).eval()
    model.get_input_embeddings().weight[:, 0] = 64.0
    hidden = model.base_model(torch.randint(eos, (2, 32))).last_hidden_state
    # Shrink that channel at the final norm, so the logits keep their precision in bfloat16.
    norm = getattr(model.base_model, "ln_f", None) or model.base_model.norm
    norm.weight[0] = 0.25 / hidden[..., 0].mean()
    model.get_output_embeddings().weight[eos, 0] += 4 * math.log(config.vocab_size / mean_length)
    return model


def save(shape: str, out: str, mean_length: float, tokenizer_name: str = "openai-community/gpt2") -> None:
    torch.manual_seed(0)
    tokenizer = word_tokenizer() if shape in NARROW else AutoTokenizer.from_pretrained(tokenizer_name)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = standin((SHAPES | NARROW)[shape], tokenizer.eos_token_id, mean_length)
    model.to(torch.bfloat16).save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES | NARROW)
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--mean-length", type=float, default=75)
    args = parser.parse_args()
    save(args.shape, args.out, args.mean_length, args.tokenizer)
