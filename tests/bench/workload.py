"""The flags, prompts and one-line report that every side of the benchmark shares."""

import argparse
import gzip
import json
import resource
import statistics

import torch
from transformers import PreTrainedTokenizerBase

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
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
    return parser


def prompts(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The file's first prompts that fit, in the Alpaca layout and in order."""
    found: list[str] = []
    with (gzip.open if args.train.endswith(".gz") else open)(args.train, "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            context = row.get("context") or row.get("input")
            text = (
                "Below is an instruction that describes a task. "
                "Write a response that appropriately completes the request.\n\n"
                f"### Instruction:\n{row['instruction']}\n\n"
                + (f"### Input:\n{context}\n\n" if context else "")
                + "### Response:\n"
            )
            if len(tokenizer.encode(text)) <= args.max_prompt_length:
                found.append(text)
            if len(found) == args.steps * args.batch_size:
                return found
    raise SystemExit(f"{args.train} has only {len(found)} rows that fit; lower --steps")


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
