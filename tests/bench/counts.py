"""What a warm step asks of a GPU, counted on the simulated CUDA device. Prints a Markdown table.

    python tests/bench/counts.py

It needs no GPU, no downloads and no quiet machine. TRL's rows need `trl`.
"""

import argparse
import tempfile
from pathlib import Path

import standins
from run import Workload, call, sizes

PEERS = {"promptkd": "plain_promptkd.py", "kd": "trl_on_policy.py"}  # The device can't run SFTTrainer.
WHOLE_BATCH = dict.fromkeys(PEERS, (64,))  # at which a peer launches least
WORKLOADS = {
    "small": Workload("narrow-gpt2-4", "narrow-gpt2-2", (60, 75), 64, (256, 256), 2, WHOLE_BATCH),
    "deep": Workload("narrow-gpt2-48", "narrow-gpt2-12", (60, 75), 64, (256, 256), 2, WHOLE_BATCH),
    "qwen3.5": Workload("narrow-qwen3.5", "narrow-qwen3.5", (60, 75), 64, (256, 256), 2, WHOLE_BATCH),
    "long": Workload("narrow-qwen3-2", "narrow-qwen3-1", (60, 1000), 16, (256, 4096), 2, {}),
}
JOBS = [*PEERS, "sft", "scoring"]


def count(script: str, *words: str) -> dict:
    found = call("../simulated_cuda", str(Path(__file__).parent / script), *words)
    if "problem" in found:
        raise SystemExit(f"{script}: {found['problem']}")
    figures = dict.fromkeys(["launches", "replays", "waits", "captures"], 0) | found
    figures["launches"] += figures["replays"]  # The host launches a graph as it does a kernel.
    return figures


def print_row(workload: str, job: str, figures: dict) -> None:
    cells = [f"{figures[key]:,.0f}" for key in ("tokens", "launches", "waits", "captures")]
    read = f"{figures['slots_read'] / figures['slots_filled']:.2f}" if "slots_read" in figures else ""
    print(f"| {' | '.join([workload, job, figures['name'], *cells, read])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--sides", nargs="+", choices=["ours", "peers"], default=["ours", "peers"])
    parser.add_argument("--code", default=str(Path(__file__).parents[2]), help="another version's folder, to count it")
    args = parser.parse_args()
    print("| Workload | Job | Side | Answer tokens | Launches | Host waits | Captures | Cache read / filled |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.workloads:
        load = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            made = standins.save(folder, load.teacher, load.student, load.lengths[1])
            shared = [*sizes(load), *(f"--{role}={path}" for role, path in made.items())]
            for job in args.jobs:
                if "ours" in args.sides and (name != "long" or job == "promptkd"):
                    print_row(name, job, count("ours.py", job, *shared, f"--code={args.code}"))
                if "peers" in args.sides and job in load.jobs:
                    size = load.jobs[job][0]
                    print_row(name, job, count(PEERS[job], *shared, f"--micro-batch-size={size}"))


if __name__ == "__main__":
    main()
