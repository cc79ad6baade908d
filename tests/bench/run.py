"""Time our scripts beside their peers, each in a process of its own, and print a Markdown table.

    python tests/bench/run.py

It uses a GPU if it sees one, and then ends within eight minutes. It makes its own models, tokenizer and rows, so it
needs no network. TRL is timed if it is installed. Nothing else should run on the machine meanwhile.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import mean
from typing import NamedTuple


class Workload(NamedTuple):
    teacher: str  # a stand-in's shape, or a model on the Hub
    student: str
    lengths: tuple[int, int]  # the means of a prompt, without its template, and of an answer
    batch_size: int
    budgets: tuple[int, int]  # the most tokens of a prompt, and of an answer
    steps: int
    jobs: dict[str, tuple[int, ...]]  # with the micro-batch sizes that each one's peer tries, the most promising first
    options: tuple[str, ...] = ()


SMOLLM2 = ("smollm2-360m", "smollm2-135m")
GREEDY = ((0, 0), 8, (128, 64), 5, {"greedy": (8,)})
WORKLOADS = {
    "cpu": Workload("gpt2", "distilgpt2", (25, 40), 8, (128, 128), 4, {"promptkd": (1,), "kd": (2, 1), "sft": (1, 2)}),
    "cpu-short": Workload(*SMOLLM2, (14, 6), 16, (64, 16), 5, {"kd": (16, 8), "sft": (16, 8)}, ("--unshared",)),
    "cpu-long": Workload("gpt2", "distilgpt2", (300, 150), 4, (700, 300), 4, {"kd": (2, 4), "sft": (1, 2)}),
    "decoder": Workload("", "distilbert/distilgpt2", *GREEDY),
    "encoder-decoder": Workload("", "google/flan-t5-small", *GREEDY[:-1], {"greedy": (8,), "beam": (8,)}),
    "gpu": Workload("gpt2-xl", "gpt2", (50, 75), 32, (256, 256), 6, {"promptkd": (16, 32, 8), "kd": (32, 8)}),
    "gpu-qwen3.5": Workload("qwen3.5-4b", "qwen3.5-0.8b", (50, 75), 32, (256, 256), 5, {"kd": (32, 8)}),
    "gpu-public": Workload("llama-1b", "llama-1b", (1, 1023), 32, (1, 1023), 6, {"word-kd": ()}, ("--full-rows",)),
    "gpu-long": Workload("qwen3-8b", "qwen3-1.7b", (50, 2000), 64, (256, 4096), 3, {"promptkd": (1,), "kd": (4, 2)}),
}
ON_GPU, ON_CPU = ["gpu", "gpu-qwen3.5", "gpu-public"], ["cpu", "cpu-short", "cpu-long"]
PEERS = {"promptkd": "plain_promptkd.py", "kd": "trl_on_policy.py", "sft": "trl_sft.py"}
PUBLISHED = {"gpu-public": "TRL with Liger's loss, uncompiled, takes 1.22 s on one H100 (huggingface/trl#6942)"}
COLUMNS = ["Workload", "Job", "Side", "Answer tokens", "Step, s", "Sampling, teacher, student"]
COLUMNS += ["Of peak", "Peak GiB", "Our speed over it"]


def sizes(load: Workload) -> list[str]:
    """The flags that every side gets."""
    prompt, answer = load.budgets
    words = [f"--batch-size={load.batch_size}", f"--max-prompt-length={prompt}", f"--max-new-tokens={answer}"]
    return [*words, f"--steps={load.steps}", "--lengths", *map(str, load.lengths), *load.options]


def call(script: str, *words: str, seconds: float = math.inf) -> dict:
    """The figures on a script's last line, or else why it has none."""
    if script.startswith("trl") and not find_spec("trl"):
        return {"name": "TRL", "problem": "not installed"}
    command = [sys.executable, Path(__file__).parent / script, *words]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=min(max(seconds, 0), 1e6))
    except subprocess.TimeoutExpired:
        return {"name": script, "problem": "out of time"}
    print(done.stderr[-3000:] if done.returncode else done.stdout.splitlines()[-1], file=sys.stderr, flush=True)
    if done.returncode:
        return {"name": script, "problem": done.stderr.strip().rpartition("\n")[2][:100].replace("|", "/") or "killed"}
    return json.loads(done.stdout.splitlines()[-1])


def sides(job: str, load: Workload, args: argparse.Namespace) -> list[list[str]]:
    """Our command, and then the peer's at each setting."""
    if job in ("greedy", "beam"):
        return [["decoding.py", side, job, f"--code={args.code}"] for side in ("ours", "generate")]
    theirs = [[PEERS[job], f"--micro-batch-size={size}"] for size in load.jobs[job]]
    if job == "kd" and args.has_gpu:
        theirs += [[*command, "--cache=static"] for command in theirs]
    ours = ["ours.py", job, f"--code={args.code}", "--dropout=0", *["--compile"] * args.compile]
    return [ours, *theirs[: args.settings]]


def speed(runs: list[dict]) -> float:
    return (
        0 if any("problem" in run for run in runs) else sum(r["tokens"] for r in runs) / sum(r["seconds"] for r in runs)
    )


def row(runs: list[dict], ours: list[dict] | None = None) -> list[str]:
    """The cells of one side's runs, which differ in their seed."""
    if not speed(runs):
        return [runs[-1]["name"], next(run["problem"] for run in runs if "problem" in run)]

    def average(key: str) -> float:
        return mean(run[key] for run in runs)

    cells = [runs[0]["name"], f"{average('tokens'):.0f}", f"{average('seconds'):.2f}", "", ""]
    if "sampling" in runs[0]:
        cells[-2] = ", ".join(f"{average(part):.0%}" for part in ("sampling", "teacher", "student"))
        cells[-1] = f"{average('of_peak'):.0%}"
    cells.append(f"{average('peak_gib'):.1f}")
    if ours and speed(ours):
        each = [speed([one]) / speed([other]) for one, other in zip(ours, runs, strict=True)]
        spread = f" ({min(each):.1f} to {max(each):.1f})" if len(each) > 1 else ""
        cells.append(f"**{speed(ours) / speed(runs):.1f}×**{spread}")
    return cells


def measure(name: str, args: argparse.Namespace, folder: str, deadline: float) -> list[list[str]]:
    """A workload's rows. Our scripts go first, and the peers share the time that is left."""
    load = WORKLOADS[name]._replace(steps=args.steps or WORKLOADS[name].steps)
    jobs = {job: sides(job, load, args) for job in load.jobs if job in (args.jobs or load.jobs)}
    shared = sizes(load) + ["--train", args.train] * bool(args.train)
    if "/" in load.student:
        shared += ["--teacher=", f"--student={load.student}", f"--tokenizer={load.student}"]
    elif jobs:
        words = [folder, load.teacher, load.student, f"--mean-length={load.lengths[1]}"]
        words += [f"--tokenizer={args.tokenizer}"] * bool(args.train)
        made = call("standins.py", *words, seconds=deadline - time.monotonic())
        if "problem" in made:
            return [[name, "", *row([made])]]
        shared += [f"--{role}={path}" for role, path in made.items()]

    def once(command: list[str], seed: int = 0, among: int = 1) -> dict:
        return call(*command, *shared, f"--seed={seed}", seconds=(deadline - time.monotonic()) / among)

    firsts = {job: once(commands[0]) for job, commands in jobs.items()}
    waiting = sum(len(commands) - 1 for commands in jobs.values())
    rows = []
    for job, (command, *peers) in jobs.items():
        tried = [(peer, [once(peer, among=waiting - place)]) for place, peer in enumerate(peers)]
        waiting -= len(peers)
        ours, (peer, theirs) = [firsts[job]], max(tried, key=lambda side: speed(side[1]), default=(None, []))
        for seed in range(1, args.repeats):
            ours.append(once(command, seed))
            theirs += [once(peer, seed)] if peer else []
        rows += [[name, job, *row(ours)], *([["", "", *row(theirs, ours)]] if peer else [])]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help=f"(default: {ON_GPU}, or {ON_CPU})")
    parser.add_argument("--jobs", nargs="+", choices=[*PEERS, "word-kd", "greedy", "beam"], help="(default: all)")
    parser.add_argument("--minutes", type=float, help="the most that it takes (default: 7.5 on a GPU)")
    parser.add_argument("--steps", type=int, help="of each run, warm-up included (default: the workload's)")
    parser.add_argument("--repeats", type=int, default=1, help="runs of our side and of the fastest peer")
    parser.add_argument("--settings", type=int, help="how many a peer tries (default: 1 on a GPU, else all)")
    parser.add_argument("--compile", action="store_true", help="give our scripts --compile; raise --minutes for it")
    parser.add_argument("--train", help="real rows of `instruction` and `response`, which the Hub's models need")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="with which stand-ins read --train")
    parser.add_argument("--code", default=str(Path(__file__).parents[2]), help="another version's folder, to time it")
    args = parser.parse_args()
    began = time.monotonic()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Our scripts turn on huge pages, so the peers get them too.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    machine = call("workload.py")
    if "problem" in machine:
        sys.exit(machine["problem"])
    args.has_gpu = machine["has_gpu"]
    args.settings = args.settings if args.settings is not None or not args.has_gpu else 1
    names = args.workloads or (ON_GPU if args.has_gpu else ON_CPU)
    if not args.train and any("/" in WORKLOADS[name].student for name in names):
        parser.error("a model from the Hub needs real prompts: give --train")

    end = began + 60 * (args.minutes or (7.5 if args.has_gpu else math.inf))
    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for done, name in enumerate(names):
        with tempfile.TemporaryDirectory() as folder:
            now = time.monotonic()
            rows += measure(name, args, folder, now + (end - now) / (len(names) - done))
    print(f"\n{machine['description']}\n")
    for cells in rows:
        print(f"| {' | '.join(cells + [''] * (len(COLUMNS) - len(cells)))} |")
    for name in PUBLISHED.keys() & set(names):
        print(f"\nOn {name}, {PUBLISHED[name]}.")


if __name__ == "__main__":
    main()
