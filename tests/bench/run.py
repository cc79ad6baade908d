"""Run our scripts beside their peers, each in a process of its own, and print a Markdown table.

    python tests/bench/run.py --train dolly.jsonl.gz

The kd job needs `trl`. Nothing else should run on the machine meanwhile.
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
    our_micro_batch: int
    plain_micro_batches: tuple[int, ...]
    trl_micro_batches: tuple[int, ...]


WORKLOADS = {
    "cpu": Workload("gpt2", "distilgpt2", 40, 8, 128, 4, (1, 4), (1, 2, 4)),
    "gpu": Workload("gpt2-xl", "gpt2", 75, 32, 256, 16, (2, 16), (8, 32)),
    "gpu-large-vocabulary": Workload("qwen2.5-3b", "qwen2.5-0.5b", 75, 32, 256, 16, (2, 4), (8, 32)),
}


def jobs(name: str, encoder_decoder: str) -> dict[str, list[str]]:
    """For each job our command, and then its peer's at every setting worth trying."""
    load = WORKLOADS[name]
    ours = f"--micro-batch-size {load.our_micro_batch}"
    caches = [""] if name == "cpu" else ["", "--cache static"]

    def decoding(mode: str) -> list[str]:
        return [f"decoding.py {side} {mode} --student {encoder_decoder}" for side in ("ours", "generate")]

    return {
        "promptkd": [f"ours.py promptkd {ours}"]
        + [f"plain_promptkd.py --micro-batch-size {size}" for size in load.plain_micro_batches],
        "kd": [f"ours.py kd {ours}"]
        + [
            f"trl_on_policy.py --micro-batch-size {size} {cache}" for size in load.trl_micro_batches for cache in caches
        ],
        "seq2seq-greedy": decoding("greedy"),
        "seq2seq-beam": decoding("beam"),
    }


def call(script: str, *words: str) -> str:
    done = subprocess.run([sys.executable, Path(__file__).parent / script, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def print_rows(job: str, sides: list[list[dict]]) -> None:
    rates = [[run["tokens_per_second"] for run in runs] for runs in sides]
    times = [[seconds for run in runs for seconds in run["step_seconds"]] for runs in sides]
    for runs, own, steps in zip(sides, rates, times, strict=True):
        ratio = statistics.mean(rates[0]) / statistics.mean(own)
        if job == "seq2seq-beam":  # The two searches find answers of different lengths, so compare their time.
            ratio = sum(steps) / sum(times[0])
        cells = [
            job,
            runs[0]["name"],
            f"{statistics.mean(own):.1f}" + (f" ± {statistics.stdev(own):.1f}" if len(own) > 1 else ""),
            f"{statistics.median(steps):.2f} ({min(steps):.2f} to {max(steps):.2f})",
            f"{runs[0]['tokens_per_step']:.0f}",
            f"{max(run['peak_gib'] for run in runs):.2f}",
            "" if runs is sides[0] else f"{ratio:.2f}×",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True, help="instruction rows, .jsonl or .jsonl.gz")
    parser.add_argument("--workload", choices=WORKLOADS, default="cpu", help="a GPU is used if one is visible")
    parser.add_argument("--jobs", nargs="+", choices=jobs("cpu", ""), default=list(jobs("cpu", "")))
    parser.add_argument("--steps", type=int, default=6, help="of each run, warm-up included")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each side, taken in turns")
    parser.add_argument("--encoder-decoder", default="google/flan-t5-small", help="the model of the seq2seq jobs")
    args = parser.parse_args()
    load = WORKLOADS[args.workload]
    print("| Job | Side | Tokens/s | Step, s: median (range) | Tokens a step | Peak GiB | Our speed over it |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        shared = ["--train", args.train, "--steps", str(args.steps), "--batch-size", str(load.batch_size)]
        shared += ["--max-prompt-length", str(load.budget), "--max-new-tokens", str(load.budget)]
        for role, shape in (("teacher", load.teacher), ("student", load.student)):
            call("standins.py", shape, f"{folder}/{role}", "--mean-length", str(load.mean_length))
            shared += [f"--{role}", f"{folder}/{role}"]
        for job in args.jobs:
            commands = [command.split() for command in jobs(args.workload, args.encoder_decoder)[job]]
            sides: list[list[dict]] = [[] for _ in commands]
            for _ in range(args.repeats):
                for runs, (script, *words) in zip(sides, commands, strict=True):
                    runs.append(json.loads(call(script, *shared, *words).splitlines()[-1]))
            print_rows(job, sides)


if __name__ == "__main__":
    main()
