"""Run our scripts beside their peers, each in a process of its own, and print a Markdown table.

    python tests/bench/run.py --train dolly.jsonl.gz

Figures are medians over the repeats, with their range. The kd and sft jobs need `trl`.
Nothing else should run on the machine meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    teacher: str
    student: str
    mean_length: int
    batch_size: int
    budget: int  # of a prompt, and of an answer
    steps: int
    our_micro_batch: int
    plain_micro_batches: tuple[int, ...]
    trl_micro_batches: tuple[int, ...]
    sft_micro_batches: tuple[int, ...]


WORKLOADS = {
    "cpu": Workload("gpt2", "distilgpt2", 40, 8, 128, 3, 8, (1, 4), (1, 2), (1, 2, 8)),
    "gpu": Workload("gpt2-xl", "gpt2", 75, 32, 256, 8, 16, (2, 16), (8, 32), (8, 32)),
    "gpu-large-vocabulary": Workload("qwen2.5-3b", "qwen2.5-0.5b", 75, 32, 256, 8, 16, (2, 4), (8, 32), (8, 32)),
}


def jobs(name: str, decoder: str, encoder_decoder: str) -> dict[str, list[list[str]]]:
    """For each job our command, and then its peer's at every setting worth trying."""
    load = WORKLOADS[name]
    caches = [[]] if name == "cpu" else [[], ["--cache", "static"]]

    def training(script: str, peer: str, sizes: tuple[int, ...], settings: list[list[str]]) -> list[list[str]]:
        theirs = [[peer, f"--micro-batch-size={size}", *setting] for size in sizes for setting in settings]
        return [["ours.py", script, f"--micro-batch-size={load.our_micro_batch}"], *theirs]

    def decoding(*words: str) -> list[list[str]]:
        return [["decoding.py", side, *words] for side in ("ours", "generate")]

    return {
        "promptkd": training("promptkd", "plain_promptkd.py", load.plain_micro_batches, [[]]),
        "kd": training("kd", "trl_on_policy.py", load.trl_micro_batches, caches),
        "sft": training("sft", "trl_sft.py", load.sft_micro_batches, [[]]),
        "sampled": decoding("sampled"),
        "greedy": decoding("greedy", "--student", decoder),  # A stand-in's likeliest token is always the end.
        "seq2seq-greedy": decoding("greedy", "--student", encoder_decoder),
        "seq2seq-beam": decoding("beam", "--student", encoder_decoder),
    }


def call(script: str, *words: str) -> str:
    done = subprocess.run([sys.executable, Path(__file__).parent / script, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def measure(commands: list[list[str]], shared: list[str], repeats: int) -> list[list[dict]]:
    """Each side's runs. All run once; then ours and the fastest peer take turns, with a new seed each time."""

    def once(command: list[str], seed: int) -> dict:
        line = call(command[0], *shared, *command[1:], f"--seed={seed}").splitlines()[-1]
        print(line, file=sys.stderr, flush=True)
        return json.loads(line)

    sides = [[once(command, 0)] for command in commands]
    fastest = max(range(1, len(sides)), key=lambda side: sides[side][0]["tokens_per_second"])
    for seed in range(1, repeats):
        for side in (0, fastest):
            sides[side].append(once(commands[side], seed))
    return sides


def spread(values: list[float], digits: int) -> str:
    extremes = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.{digits}f}{extremes}"


def print_rows(job: str, sides: list[list[dict]]) -> None:
    def speed(run: dict) -> float:  # The two beam searches find answers of different lengths, so compare their time.
        return 1 / sum(run["step_seconds"]) if job == "seq2seq-beam" else run["tokens_per_second"]

    for runs in sides:
        ratios = [speed(ours) / speed(theirs) for ours, theirs in zip(sides[0], runs, strict=False)]
        cells = [
            job,
            runs[0]["name"],
            spread([run["tokens_per_second"] for run in runs], 1),
            spread([statistics.mean(run["step_seconds"]) for run in runs], 2),
            f"{statistics.mean(run['tokens_per_step'] for run in runs):.0f}",
            spread([run["peak_gib"] for run in runs], 2),
            "" if runs is sides[0] else spread(ratios, 2),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True, help="instruction rows, .jsonl or .jsonl.gz")
    parser.add_argument("--workload", choices=WORKLOADS, default="cpu", help="a GPU is used if one is visible")
    parser.add_argument("--jobs", nargs="+", choices=jobs("cpu", "", ""), default=list(jobs("cpu", "", "")))
    parser.add_argument("--steps", type=int, help="of each run, warm-up included (default: 3 on a CPU, 8 on a GPU)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of our side and of the fastest peer")
    parser.add_argument("--decoder", default="distilbert/distilgpt2", help="the model of the greedy job")
    parser.add_argument("--encoder-decoder", default="google/flan-t5-small", help="the model of the seq2seq jobs")
    args = parser.parse_args()
    load = WORKLOADS[args.workload]
    print("| Job | Side | Tokens/s | Step, s | Tokens a step | Peak GiB | Our speed over it |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        shared = ["--train", args.train, "--steps", str(args.steps or load.steps), "--batch-size", str(load.batch_size)]
        shared += ["--max-prompt-length", str(load.budget), "--max-new-tokens", str(load.budget)]
        for role, shape in (("teacher", load.teacher), ("student", load.student)):
            call("standins.py", shape, f"{folder}/{role}", "--mean-length", str(load.mean_length))
            shared += [f"--{role}", f"{folder}/{role}"]
        for job in args.jobs:
            commands = jobs(args.workload, args.decoder, args.encoder_decoder)[job]
            print_rows(job, measure(commands, shared, args.repeats))


if __name__ == "__main__":
    main()
