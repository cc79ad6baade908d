"""One of our scripts, run as a user would, on the rows that the peers get. The figures come from its metrics.jsonl."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import AutoTokenizer
from workload import PRECISION, flags, report, rows

PASSED_ON = ("steps", "batch_size", "micro_batch_size", "max_prompt_length", "max_new_tokens", "seed")


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("script", choices=["promptkd", "kd", "sft"])
    args = parser.parse_args()
    timed = args.steps
    args.steps += args.script == "promptkd"  # Its last step has no anchor, and would flatter us.
    pair = ["--teacher", args.teacher, "--student", args.student]
    own = {
        "promptkd": pair,
        "kd": [*pair, "--on-policy", "1", "--loss", "reverse_kl"],
        "sft": ["--model", args.student],
    }
    command = [sys.executable, str(Path(__file__).parents[2] / f"{args.script}.py"), *own[args.script]]
    command += [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in PASSED_ON]
    command += ["--dtype", PRECISION, "--lr", "1e-12", "--dropout", "0", "--eval-every", "0", "--save-every", "0"]
    with tempfile.TemporaryDirectory() as folder:
        found = rows(args, AutoTokenizer.from_pretrained(args.student), answers=args.script == "sft")
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found))
        command += ["--train", f"{folder}/rows.jsonl", "--out", f"{folder}/run", "--no-shuffle"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        steps = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()][:timed]
    seconds, tokens = [step["seconds"] for step in steps], [step["tokens"] for step in steps]
    report(f"{args.script}.py, micro-batch {args.micro_batch_size}", seconds, tokens, steps[-1]["peak_gib"])


if __name__ == "__main__":
    main()
