"""What a warm step asks of a GPU, counted on the simulated CUDA device. Prints a Markdown table.

    python tests/bench/counts.py

It needs no GPU, no downloads and no quiet machine. TRL's rows need `trl`.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import standins
from run import Workload, call, sizes

PEERS = {"promptkd": "plain_promptkd.py", "kd": "trl_on_policy.py"}  # The device can't run SFTTrainer.
WHOLE_BATCH = dict.fromkeys(PEERS, (64,))  # at which a peer launches least
WORKLOADS = {
    "small": Workload("narrow-gpt2-4", "narrow-gpt2-2", 75, 64, (256, 256), 2, WHOLE_BATCH),
    "deep": Workload("narrow-gpt2-48", "narrow-gpt2-12", 75, 64, (256, 256), 2, WHOLE_BATCH),
    "long": Workload("narrow-qwen3-2", "narrow-qwen3-1", 1000, 16, (256, 4096), 2, {}),
}
JOBS = [*PEERS, "sft", "scoring"]


def write_inputs(load: Workload, folder: Path) -> list[str]:
    """Models and rows, and the flags that name them. With its template a prompt has about 85 tokens."""
    rng = random.Random(0)

    def text(least: int, most: int) -> str:
        return " ".join(rng.choices(standins.WORDS, k=rng.randint(least, most)))

    with open(folder / "rows.jsonl", "w") as file:
        for _ in range(load.steps * load.batch_size):
            print(json.dumps({"instruction": text(10, 120), "response": text(1, 2 * load.mean_length)}), file=file)
    for role, shape in (("teacher", load.teacher), ("student", load.student)):
        standins.save(shape, str(folder / role), load.mean_length)
    return [f"--train={folder}/rows.jsonl", f"--teacher={folder}/teacher", f"--student={folder}/student", *sizes(load)]


def count(script: str, *words: str) -> dict:
    output = call("../simulated_cuda", str(Path(__file__).parent / script), *words)
    figures = dict.fromkeys(["launches", "replays", "waits", "captures"], 0) | json.loads(output.splitlines()[-1])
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
            shared = write_inputs(load, Path(folder))
            for job in args.jobs:
                if "ours" in args.sides and (name != "long" or job == "promptkd"):
                    print_row(name, job, count("ours.py", job, *shared, f"--code={args.code}"))
                if "peers" in args.sides and job in load.micro_batches:
                    size = load.micro_batches[job][0]
                    print_row(name, job, count(PEERS[job], *shared, f"--micro-batch-size={size}"))


if __name__ == "__main__":
    main()
