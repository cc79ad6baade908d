"""Calling a script, and reading the scores that it leaves."""

import json
import runpy
import shlex
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import common

ROOT = Path(__file__).resolve().parents[2]
_EVERY_RUN = "--max-prompt-length 128 --max-new-tokens 80 --dtype fp32 --warmup 0.05 --save-every 0"


def run(script: str, out: Path, *flags: object) -> Path:
    """`python script --out out flags`, but in this process, so that torch is imported once. Returns `out`.

    A string may hold several flags, as in a shell. What the script prints goes into a file beside its folder.
    """
    words = ["--out", str(out), "--eval-batch-size", "200"]
    for flag in (_EVERY_RUN, *flags):
        words += shlex.split(flag) if isinstance(flag, str) else [str(flag)]
    out.parent.mkdir(parents=True, exist_ok=True)
    started = time.process_time()
    with open(f"{out}.log", "a", encoding="utf-8") as log, redirect_stdout(log):
        print("python", script, shlex.join(words), flush=True)
        own, sys.argv = sys.argv, [script, *words]
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
            return out  # It was finished before.
        finally:
            sys.argv = own
    (out / "cpu_seconds.txt").write_text(f"{time.process_time() - started:.1f}\n")
    return out


@dataclass
class Scored:
    """A model's answers to some prompts, at one temperature."""

    means: common.Scores
    answers: list[list[common.Row]]  # for each prompt, its lines of the predictions file

    def by_prompt(self, metric: str) -> list[float]:
        """A score of each prompt. Its `diversity` is 100 less the ROUGE-L between its two sampled answers."""
        if metric == "diversity":
            return [100 - 100 * common.rouge(a["prediction"], b["prediction"]) for a, b in self.answers]
        return [fmean(answer[metric] for answer in answers) for answers in self.answers]


def score(trained: Path, rows: Path, temperature: float) -> Scored:
    """Evaluate a run's last model, in a run of no steps. Whichever script trained it, sft.py does this."""
    out = trained.parent / ".scores" / trained.name / f"{rows.stem}-at-{temperature:g}"
    seeds = "10 20" if temperature else "10"
    decoding = f"--steps 0 --temperature {temperature} --eval-seeds {seeds}"
    run("sft.py", out, "--model", trained / "final", "--test", rows, decoding)

    by_prompt: dict[str, list[common.Row]] = {}
    for line in (out / "predictions" / rows.name).read_bytes().splitlines():
        answer = json.loads(line)
        by_prompt.setdefault(answer["prompt"], []).append(answer)
    results = json.loads((out / "results.json").read_bytes())
    return Scored(results[rows.stem], list(by_prompt.values()))
