"""Run our scripts beside their peers, each in a process of its own, and print a Markdown table.

    python tests/bench/run.py --train dolly.jsonl.gz

Figures are means over the repeats, and a peer's are of its fastest setting. The kd and sft jobs need `trl`.
Nothing else should run on the machine meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Workload(NamedTuple):
    teacher: str  # a stand-in's shape, or with no `mean_length` a real model
    student: str
    mean_length: int | None
    batch_size: int
    budgets: tuple[int, int]  # of a prompt, and of an answer
    steps: int
    micro_batches: dict[str, tuple[int, ...]]  # that each job's peer tries
    unshared: bool = False


SMOLLM2 = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
ON_GPU = {"promptkd": (32, 16, 8), "kd": (32, 8), "sft": (32, 8)}
WORKLOADS = {
    "cpu": Workload("gpt2", "distilgpt2", 40, 8, (128, 128), 3, {"promptkd": (1, 4), "kd": (1, 2), "sft": (1, 2, 8)}),
    "cpu-smollm2": Workload(*SMOLLM2, None, 8, (64, 64), 3, {"kd": (8, 4, 2)}, unshared=True),
    "gpu": Workload("gpt2-xl", "gpt2", 75, 32, (256, 256), 8, ON_GPU),
    "gpu-large-vocabulary": Workload(
        "qwen2.5-3b", "qwen2.5-0.5b", 75, 32, (256, 256), 8, ON_GPU | {"promptkd": (16, 8, 4)}
    ),
    "gpu-long-answers": Workload("qwen3-8b", "qwen3-1.7b", 2000, 64, (256, 4096), 3, {"promptkd": (1,), "kd": (4, 2)}),
}


def sizes(load: Workload) -> list[str]:
    """The flags that every side gets."""
    prompt, answer = load.budgets
    words = [f"--batch-size={load.batch_size}", f"--max-prompt-length={prompt}", f"--max-new-tokens={answer}"]
    return [*words, f"--steps={load.steps}"] + ["--unshared"] * load.unshared


def model(load: Workload, name: str, folder: str) -> str:
    """What to load: a real model's name, or the folder of a stand-in that is written now."""
    if load.mean_length is None:
        return name
    call("standins.py", name, f"{folder}/{name}", f"--mean-length={load.mean_length}")
    return f"{folder}/{name}"


def jobs(name: str, decoder: str, encoder_decoder: str, compiled: bool = False) -> dict[str, list[list[str]]]:
    """For each job our command, and then its peer's at every setting worth trying."""
    load = WORKLOADS[name]
    peers = {"promptkd": "plain_promptkd.py", "kd": "trl_on_policy.py", "sft": "trl_sft.py"}
    found = {}
    for job, micro_batches in load.micro_batches.items():
        theirs = [[peers[job], f"--micro-batch-size={size}"] for size in micro_batches]
        if job == "kd" and name.startswith("gpu"):
            theirs += [[*command, "--cache=static"] for command in theirs]
        found[job] = [["ours.py", job, "--dropout=0", *["--compile"] * compiled], *theirs]

    def decoding(*words: str) -> list[list[str]]:
        return [["decoding.py", side, *words] for side in ("ours", "generate")]

    if name not in ("cpu", "gpu"):
        return found
    return found | {
        "sampled": decoding("sampled"),
        "greedy": decoding("greedy", "--student", decoder),  # A stand-in's likeliest token is always the end.
        "seq2seq-greedy": decoding("greedy", "--student", encoder_decoder),
        "seq2seq-beam": decoding("beam", "--student", encoder_decoder),
    }


def call(script: str, *words: str) -> str:
    done = subprocess.run([sys.executable, Path(__file__).parent / script, *words], capture_output=True, text=True)
    if done.returncode and "OutOfMemoryError" in done.stderr and script != "ours.py":
        return json.dumps({"name": f"{script}, out of memory", "tokens": 0, "seconds": 1, "peak_gib": 0})
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def measure(commands: list[list[str]], shared: list[str], repeats: int) -> tuple[list[dict], list[dict]]:
    """Our runs and the fastest peer's. All run once; then those two take turns, with a new seed each time."""

    def once(command: list[str], seed: int) -> dict:
        line = call(command[0], *shared, *command[1:], f"--seed={seed}").splitlines()[-1]
        print(line, file=sys.stderr, flush=True)
        return json.loads(line)

    sides = [[once(command, 0)] for command in commands]
    fastest = max(range(1, len(sides)), key=lambda side: sides[side][0]["tokens"] / sides[side][0]["seconds"])
    for seed in range(1, repeats):
        for side in (0, fastest):
            sides[side].append(once(commands[side], seed))
    return sides[0], sides[fastest]


def print_rows(job: str, ours: list[dict], theirs: list[dict]) -> None:
    def mean(runs: list[dict], key: str) -> float:
        return statistics.mean(run[key] for run in runs)

    def speed(runs: list[dict]) -> float:
        return mean(runs, "tokens") / mean(runs, "seconds")

    lead = f"**{speed(ours) / speed(theirs):.1f}×**"
    if len(ours) > 1:
        each = [speed([one]) / speed([other]) for one, other in zip(ours, theirs, strict=True)]
        lead += f" ({min(each):.1f} to {max(each):.1f})"
    for title, runs, ratio in ((job, ours, ""), ("", theirs, lead)):
        tokens, seconds = mean(runs, "tokens"), mean(runs, "seconds")
        figures = [f"{tokens:.0f}", f"{seconds:.2f}", f"{tokens / seconds:.1f}", f"{mean(runs, 'peak_gib'):.2f}"]
        print(f"| {' | '.join([title, runs[0]['name'], *figures, ratio])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True, help="instruction rows, .jsonl or .jsonl.gz")
    parser.add_argument("--workload", choices=WORKLOADS, default="cpu", help="a GPU is used if one is visible")
    parser.add_argument("--jobs", nargs="+", choices=jobs("cpu", "", ""), help="(default: all of the workload's)")
    parser.add_argument("--steps", type=int, help="of each run, warm-up included (default: the workload's)")
    parser.add_argument("--repeats", type=int, default=3, help="runs of our side and of the fastest peer")
    parser.add_argument("--settings", type=int, default=9, help="how many a peer tries, the most promising first")
    parser.add_argument("--compile", action="store_true", help="give our scripts --compile")
    parser.add_argument("--decoder", default="distilbert/distilgpt2", help="the model of the greedy job")
    parser.add_argument("--encoder-decoder", default="google/flan-t5-small", help="the model of the seq2seq jobs")
    args = parser.parse_args()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Our scripts turn on huge pages, so the peers get them too.
    load = WORKLOADS[args.workload]
    load = load._replace(steps=args.steps or load.steps)
    commands = jobs(args.workload, args.decoder, args.encoder_decoder, args.compile)
    if not commands.keys() >= set(args.jobs or ()):
        parser.error(f"the jobs of {args.workload} are {', '.join(commands)}")
    print("| Job | Side | Tokens a step | Step, s | Tokens/s | Peak GiB | Our speed over it |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        shared = ["--train", args.train, *sizes(load)]
        shared += ["--teacher", model(load, load.teacher, folder), "--student", model(load, load.student, folder)]
        for job in args.jobs or commands:
            print_rows(job, *measure(commands[job][: 1 + args.settings], shared, args.repeats))


if __name__ == "__main__":
    main()
