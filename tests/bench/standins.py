"""Write random-weight checkpoints with real models' shapes, and a tokenizer, for timing with no download.

A random model never ends its answer, so one residual channel is held near constant and the
end-of-text row reads it: answers then stop at random, after --mean-length tokens on average,
much as a tuned model's do on Dolly. Time with a learning rate near zero to keep it so.

    python standins.py FOLDER gpt2-xl gpt2
"""

import argparse
import json
import math

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    LlamaConfig,
    PretrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
    Qwen3Config,
)


def gated(kind: type, width: int, depth: int, heads: int, kv_heads: int, mlp: int, **options: int) -> PretrainedConfig:
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "intermediate_size": mlp}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return kind(**sizes | {"vocab_size": 151936, "tie_word_embeddings": True} | options)


SHAPES: dict[str, PretrainedConfig] = {
    "distilgpt2": GPT2Config(n_layer=6),
    "gpt2": GPT2Config(),
    "gpt2-xl": GPT2Config(n_embd=1600, n_layer=48, n_head=25),
    "smollm2-135m": gated(LlamaConfig, 576, 30, 9, 3, 1536, vocab_size=49152),
    "smollm2-360m": gated(LlamaConfig, 960, 32, 15, 5, 2560, vocab_size=49152),
    "llama-1b": gated(LlamaConfig, 2048, 16, 32, 8, 8192, vocab_size=128256),
    "qwen3.5-0.8b": gated(Qwen3_5TextConfig, 1024, 24, 8, 2, 3584, vocab_size=248320, linear_num_value_heads=16),
    "qwen3.5-4b": gated(Qwen3_5TextConfig, 2560, 32, 16, 4, 9216, vocab_size=248320),
    "qwen3-1.7b": gated(Qwen3Config, 2048, 28, 16, 8, 6144),
    "qwen3-8b": gated(Qwen3Config, 4096, 36, 32, 8, 12288, tie_word_embeddings=False),
}
# For counting, since a pass launches as many kernels at any width.
NARROW = {f"narrow-gpt2-{n}": GPT2Config(n_embd=16, n_layer=n, n_head=2, vocab_size=75) for n in (2, 4, 12, 48)}
NARROW |= {f"narrow-qwen3-{n}": gated(Qwen3Config, 16, n, 2, 1, 48, head_dim=8, vocab_size=75) for n in (1, 2)}


LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
NARROW["narrow-qwen3.5"] = gated(Qwen3_5TextConfig, 16, 4, 2, 1, 48, head_dim=32, vocab_size=75, **LINEAR)


def word_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Its words are w0, w1, ..."""
    ids = {word: number for number, word in enumerate([*(f"w{number}" for number in range(size - 2)), "<unk>", "</s>"])}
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
    offset = 1 - norm.weight[0].item()  # Qwen3.5's norm multiplies by 1 + its weight.
    norm.weight[0] = 0.25 / hidden[..., 0].mean() - offset
    model.get_output_embeddings().weight[eos, 0] += 4 * math.log(config.vocab_size / mean_length)
    return model


def save(folder: str, teacher: str, student: str, mean_length: float, tokenizer_name: str | None = None) -> dict:
    """Returns where the two models and their tokenizer are."""
    shapes = SHAPES | NARROW
    tokenizer = (
        AutoTokenizer.from_pretrained(tokenizer_name) if tokenizer_name else word_tokenizer(shapes[student].vocab_size)
    )
    tokenizer.save_pretrained(f"{folder}/tokenizer")
    for shape in {teacher, student}:
        torch.manual_seed(0)
        shapes[shape].vocab_size = max(shapes[shape].vocab_size, len(tokenizer))
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = standin(shapes[shape], tokenizer.eos_token_id, mean_length)
        model.to(torch.bfloat16).save_pretrained(f"{folder}/{shape}")
    return {"teacher": f"{folder}/{teacher}", "student": f"{folder}/{student}", "tokenizer": f"{folder}/tokenizer"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("teacher", choices=SHAPES | NARROW)
    parser.add_argument("student", choices=SHAPES | NARROW)
    parser.add_argument("--tokenizer", help="(default: one of made-up words)")
    parser.add_argument("--mean-length", type=float, default=75)
    args = parser.parse_args()
    print(json.dumps(save(args.folder, args.teacher, args.student, args.mean_length, args.tokenizer)))
