"""The flags, rows, random numbers and one-line report that every side of the benchmark shares."""

import argparse
import gzip
import json
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
PRECISION = "bf16" if DEVICE.type == "cuda" else "fp32"
SIMULATOR = sys.modules.get("simulated_cuda")
WARM_UP_STEPS = 2 if DEVICE.type == "cuda" and not SIMULATOR else 1
LOADING = {"use_kernels": False} if SIMULATOR else {}  # Kernels from the Hub need a real GPU.

# cuDNN attention plans afresh for every new length, which would slow the peers' sampling unfairly.
torch.backends.cuda.enable_cudnn_sdp(False)
if SIMULATOR:  # It shows eight devices, over which TRL would spread one process.
    torch.cuda.device_count = lambda: 1


def flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--student", required=True)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--train", help="instruction rows, .jsonl or .jsonl.gz (default: random words)")
    parser.add_argument("--lengths", type=int, nargs=2, help="the means of a random prompt and its answer, in words")
    parser.add_argument("--full-rows", action="store_true", help="no template, and every row has just those lengths")
    parser.add_argument("--code", default=str(Path(__file__).parents[2]), help="the folder that holds our scripts")
    parser.add_argument("--batch-size", type=int, default=32, help="prompts per optimizer step")
    parser.add_argument("--micro-batch-size", type=int, default=2, help="of a peer; ours go by their defaults")
    parser.add_argument("--max-prompt-length", type=int, default=256)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8, help=f"the first {WARM_UP_STEPS} are not timed")
    parser.add_argument("--seed", type=int, default=0, help="of sampling")
    parser.add_argument("--unshared", action="store_true", help="no template, and no two prompts of a step begin alike")
    return parser


def _prompt(row: dict[str, str], templated: bool) -> str:
    context = row.get("context") or row.get("input")
    if not templated:
        return row["instruction"] + (f"\n\n{context}" if context else "") + "\n\nAnswer: "
    return (
        "Below is an instruction that describes a task. "
        "Write a response that appropriately completes the request.\n\n"
        f"### Instruction:\n{row['instruction']}\n\n"
        + (f"### Input:\n{context}\n\n" if context else "")
        + "### Response:\n"
    )


def _given_rows(args: argparse.Namespace, vocabulary: int) -> Iterator[dict[str, str]]:
    if args.train:
        with (gzip.open if args.train.endswith(".gz") else open)(args.train, "rt", encoding="utf-8") as lines:
            yield from map(json.loads, lines)
        return
    rng = np.random.default_rng(0)

    def text(mean: int) -> str:
        count = mean if args.full_rows else max(1, round(rng.gamma(2, mean / 2)))
        return " ".join(f"w{word}" for word in rng.integers(vocabulary - 2, size=count))

    for _ in range(100 * args.steps * args.batch_size):
        yield {"instruction": text(args.lengths[0]), "response": text(args.lengths[1] - 1)}  # and its stop token


def rows(args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase, answers: bool = False) -> list[dict[str, str]]:
    """The first rows that fit, in order. With `answers`, these must fit too."""
    found, beginnings = [], set()
    for row in _given_rows(args, len(tokenizer)):
        prompt = row["instruction"] + " " if args.full_rows else _prompt(row, templated=not args.unshared)
        answer = (row.get("response") or row.get("output") or "").strip()
        ids = tokenizer.encode(prompt)
        beginning = (len(found) // args.batch_size, ids[0])
        if len(ids) > args.max_prompt_length or (args.unshared and beginning in beginnings):
            continue
        if answers and not 0 < len(tokenizer.encode(answer)) < args.max_new_tokens:
            continue
        beginnings.add(beginning)
        found.append({"prompt": prompt, "completion": answer} if answers else {"prompt": prompt})
        if len(found) == args.steps * args.batch_size:
            return found
    raise SystemExit(f"only {len(found)} rows fit; lower --steps")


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


class Meter:
    """Each step's seconds and, on the simulated device, what it asked of that device."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.counts: list[Counter] = []
        self._running = SIMULATOR.counts if SIMULATOR else Counter()
        self.restart()

    def restart(self) -> None:
        self._running.clear()
        self._start = time.perf_counter()

    def end_step(self) -> None:
        self.counts.append(self._running.copy())
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)
        self.restart()

    def figures(self, name: str, tokens: list[float]) -> dict:
        """The means over the warm steps."""
        warm = slice(WARM_UP_STEPS, None)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resident
        figures = {"name": name, "tokens": statistics.mean(tokens[warm]), "peak_gib": peak / 2**30}
        figures |= {key: total / len(self.counts[warm]) for key, total in sum(self.counts[warm], Counter()).items()}
        return figures | {"seconds": statistics.mean(self.seconds[warm])}

    def report(self, name: str, tokens: list[float]) -> None:
        print(json.dumps(self.figures(name, tokens)), flush=True)


if __name__ == "__main__":
    where = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    libraries = [f"{name} {version(name)}" for name in ("torch", "transformers", "trl") if find_spec(name)]
    libraries += ["flash-linear-attention"] * bool(find_spec("fla"))
    print(json.dumps({"has_gpu": DEVICE.type == "cuda", "description": ", ".join([where, PRECISION, *libraries])}))
