"""The flags, rows, random numbers and one-line report that every side of the benchmark shares."""

import argparse
import gzip
import json
import resource
import statistics
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
PRECISION = "bf16" if DEVICE.type == "cuda" else "fp32"
WARM_UP_STEPS = 2 if DEVICE.type == "cuda" else 1

# cuDNN attention plans afresh for every new length, which would slow the peers' sampling unfairly.
torch.backends.cuda.enable_cudnn_sdp(False)


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--student", required=True)
    parser.add_argument("--train", required=True, help="Dolly rows, .jsonl or .jsonl.gz")
    parser.add_argument("--batch-size", type=int, default=32, help="prompts per optimizer step")
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--max-prompt-length", type=int, default=256)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8, help=f"the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--seed", type=int, default=0, help="of sampling")
    return parser


def rows(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, answers: bool = False) -> list[dict[str, str]]:
    """The file's first rows that fit, in the Alpaca layout and in order. With `answers`, these must fit too."""
    found = []
    with (gzip.open if args.train.endswith(".gz") else open)(args.train, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            context, answer = row.get("context") or row.get("input"), row.get("response") or row.get("output") or ""
            text = (
                "Below is an instruction that describes a task. "
                "Write a response that appropriately completes the request.\n\n"
                f"### Instruction:\n{row['instruction']}\n\n"
                + (f"### Input:\n{context}\n\n" if context else "")
                + "### Response:\n"
            )
            if len(tokenizer.encode(text)) > args.max_prompt_length:
                continue
            if not answers:
                found.append({"prompt": text})
            elif 0 < len(tokenizer.encode(answer.strip())) < args.max_new_tokens:
                found.append({"prompt": text, "completion": answer.strip()})
            if len(found) == args.steps * args.batch_size:
                return found
    raise SystemExit(f"{args.train} has only {len(found)} rows that fit; lower --steps")


def prompts(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    return [row["prompt"] for row in rows(args, tokenizer)]


def draw_as_we_do(model: PreTrainedModel, args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> None:
    """Have generate() pick its tokens by our scripts' random numbers, so that both sides get the same answers.

    Lengths vary so much that luck would otherwise move a short run's rate by a fifth. Only torch.multinomial is
    replaced, by the inverse CDF that we pay for too.
    """
    numbers = {tuple(ids): number for number, ids in enumerate(tokenizer(prompts(args, tokenizer)).input_ids)}
    generate = model.generate

    def draws(ids: torch.Tensor, mask: torch.Tensor) -> np.ndarray:
        step, place = divmod(numbers[tuple(ids[mask.bool()].tolist())], args.batch_size)
        return np.random.default_rng([place, args.seed, step + 1]).random(args.max_new_tokens)

    def with_our_numbers(**inputs: torch.Tensor) -> torch.Tensor:
        uniform = np.array(list(map(draws, inputs["input_ids"], inputs["attention_mask"])))
        columns = iter(torch.tensor(uniform, device=DEVICE).T)

        def inverse_cdf(probs: torch.Tensor, num_samples: int) -> torch.Tensor:
            cdf = probs.cumsum(-1, dtype=torch.float64)
            return torch.searchsorted(cdf, next(columns)[:, None] * cdf[:, -1:], right=True)

        with mock.patch("torch.multinomial", inverse_cdf):
            return generate(**inputs)

    model.generate = with_our_numbers


def report(name: str, seconds: list[float], tokens: list[float], peak_gib: float | None = None) -> None:
    seconds, tokens = seconds[WARM_UP_STEPS:], tokens[WARM_UP_STEPS:]
    on_gpu = DEVICE.type == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {
        "name": name,
        "step_seconds": seconds,
        "tokens_per_step": statistics.mean(tokens),
        "tokens_per_second": sum(tokens) / sum(seconds),
        "peak_gib": peak_gib or peak / 2**30,
    }
    print(json.dumps(figures), flush=True)
