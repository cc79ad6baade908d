"""Write a random-weight checkpoint with a real model's shape, for timing where its weights can't be had.

A random model never ends its answer, so one residual channel is held near constant and the
end-of-text row reads it: answers then stop at random, after --mean-length tokens on average,
much as a tuned model's do on Dolly. Time with a learning rate near zero to keep it so.

    python standins.py gpt2-xl teacher --tokenizer openai-community/gpt2
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, PretrainedConfig, Qwen2Config


def qwen(width: int, depth: int, heads: int, kv_heads: int, mlp: int) -> Qwen2Config:
    return Qwen2Config(
        vocab_size=151936,
        hidden_size=width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        tie_word_embeddings=True,
    )


SHAPES: dict[str, PretrainedConfig] = {
    "distilgpt2": GPT2Config(n_layer=6),
    "gpt2": GPT2Config(),
    "gpt2-xl": GPT2Config(n_embd=1600, n_layer=48, n_head=25),
    "qwen2.5-0.5b": qwen(896, 24, 14, 2, 4864),
    "qwen2.5-3b": qwen(2048, 36, 16, 2, 11008),
}


@torch.no_grad()
def standin(config: PretrainedConfig, eos: int, mean_length: float) -> torch.nn.Module:
    config.bos_token_id = config.eos_token_id = eos
    model = AutoModelForCausalLM.from_config(config).eval()
    table = model.get_input_embeddings().weight  # tied to the output head
    table[:, 0] = 64.0
    hidden = model.base_model(torch.randint(eos, (2, 32))).last_hidden_state
    # Shrink that channel at the final norm, so the logits keep their precision in bfloat16.
    norm = getattr(model.base_model, "ln_f", None) or model.base_model.norm
    norm.weight[0] = 0.25 / hidden[..., 0].mean()
    table[eos, 0] += 4 * math.log(config.vocab_size / mean_length)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--mean-length", type=float, default=75)
    args = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = standin(SHAPES[args.shape], tokenizer.eos_token_id, args.mean_length)
    model.to(torch.bfloat16).save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
