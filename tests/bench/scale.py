"""How time and memory grow with the rows, the vocabulary and the batch. Prints a Markdown table.

    python tests/bench/scale.py rows judgments scoring resuming vocabulary batch
    python tests/bench/scale.py startup --rows YOUR.jsonl --against ANOTHER_CHECKOUT

Each line is one run of a script on the CPU, on random weights. Needs gpt2's tokenizer, and Linux.
The rows are those of --rows, which have `instruction` and `output` or `response`, over and over with variations.
"""

import argparse
import gzip
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

from standins import standin
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GPT2Config, T5Config

ROOT = Path(__file__).resolve().parents[2]
SOURCE: list[dict] = []  # the rows of --rows
SMALL = {"n_embd": 32, "n_layer": 1, "n_head": 2}


def save(model, name: str) -> str:
    model.save_pretrained(name)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(name)
    return name


def decoder(name: str, **shape: int) -> str:
    return save(standin(GPT2Config(**shape), eos=50256, mean_length=40), name)


def write_rows(count: int, ranking: bool = False) -> str:
    """Each has a number of its own, and one word with its letters shuffled, so that new words keep coming."""
    rng = random.Random(0)
    with open("rows.jsonl", "w") as file:
        for i, row in zip(range(count), cycle(SOURCE)):
            word = rng.choice(row["instruction"].split())
            asked = f"{i}. " + row["instruction"].replace(word, "".join(rng.sample(word, len(word))), 1)
            judged = {"query": f"query {i // 10}", "document": asked, "label": i % 3}
            print(json.dumps(judged if ranking else row | {"instruction": asked}), file=file)
    return "rows.jsonl"


def private_gib(pid: int) -> float:
    """Resident memory without mapped files, whose pages the ranks share and the system may take back."""
    with suppress(OSError, TypeError):
        return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 2**20
    return 0.0


def steps_logged(out: str) -> list[dict]:
    with suppress(FileNotFoundError):
        whole_lines = Path(out, "metrics.jsonl").read_text().split("\n")[:-1]
        return [record for record in map(json.loads, whole_lines) if record["split"] == "train"]
    return []


def measure(title: str, script: str, flags: str, out: str = "", root: Path = ROOT, kill: bool = False) -> None:
    """With `kill`, the run is killed as soon as it has logged a step."""
    out = out or tempfile.mkdtemp(dir=".")
    shared = f"--out {out} --dtype fp32 --lr 1e-12 --dropout 0 --eval-every 0 --save-every 0"
    shared += " --max-prompt-length 512 --max-new-tokens 256"  # so that the rows fit, and any checkout keeps the same
    command = [sys.executable, root / f"{script}.py", *shared.split(), *flags.split()]
    private, killed, start = 0.0, False, time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            private = max(private, private_gib(process.pid))
            if kill and steps_logged(out):
                os.kill(process.pid, signal.SIGKILL)
                killed = True
            time.sleep(0.02)
        elapsed = time.monotonic() - start
        if ended[1] and not killed:
            log.seek(0)
            sys.exit(f"{title} failed:\n{log.read()[-3000:]}")
    seconds, peak = ended[2].ru_utime + ended[2].ru_stime, ended[2].ru_maxrss / 2**20
    steps = steps_logged(out)
    last = f"{steps[-1]['seconds']:.1f}" if steps else ""
    cells = [f"{script}.py, {title}", f"{elapsed:.0f}", f"{seconds:.0f}", last, f"{peak:.2f}", f"{private:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def rows() -> None:
    model = decoder("small", **SMALL)
    for count in (20_000, 200_000):
        measure(f"{count:,} rows", "sft", f"--model {model} --train {write_rows(count)} --steps 1 --eval-every 1")


def startup(against: Path | None) -> None:
    """Up to the first step. The line of 100 rows is what the imports and the model take."""
    flags = f"--model {decoder('small', **SMALL)} --eval-every 10000 --train"  # Rows are held out, as by default.
    start = partial(measure, script="sft", kill=True)
    start("100 rows", flags=f"{flags} {write_rows(100)} --epochs 1000")
    start("20,000 rows", flags=f"{flags} {write_rows(20_000)}")
    many = f"{flags} {write_rows(200_000)}"
    start("200,000 rows", flags=many, out="run")
    Path("run/metrics.jsonl").unlink()
    start("the same, restarted", flags=many, out="run")
    if against:
        start(f"200,000 rows, in {against.name}", flags=many, root=against)


def judgments() -> None:
    config = T5Config(vocab_size=50257, d_model=32, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = save(AutoModelForSeq2SeqLM.from_config(config), "t5")
    for count in (100_000, 1_000_000):
        measure(f"{count:,} judgments", "rank_ft", f"--model {model} --train {write_rows(count, True)} --steps 1")


def scoring() -> None:
    model = decoder("small", **SMALL)
    for count in (10, 1000):
        measure(
            f"scoring {count:,} rows",
            "sft",
            f"--model {model} --test {write_rows(count)} --steps 0 --max-new-tokens 32",
        )


def resuming() -> None:
    flags = f"--model {decoder('student', n_layer=6)} --train {write_rows(16)} --batch-size 2 --steps 4 --save-every 2"
    measure("a fresh run", "sft", flags, out="run")
    Path("run/results.json").unlink()
    Path("run/checkpoints/step-4").rename("step-4")
    measure("resumed halfway", "sft", flags, out="run")


def vocabulary() -> None:
    """The weights, gradients and moments that the larger vocabulary brings are printed, to be taken off the peak."""
    for size in (50_257, 150_000):
        model = decoder("wide", n_layer=1, vocab_size=size)
        flags = f"--teacher {model} --student {model} --train {write_rows(32)} --steps 2 --max-new-tokens 32"
        for name, more, copies in (
            ("full", "--batch-size 8", 5),
            ("full, two micro-batches", "", 5),
            ("lora", "--tune lora", 2),
        ):
            title = f"vocabulary {size:,}, {name}, tables of {copies * size * 768 * 4 / 2**30:.2f} GiB"
            measure(title, "kd", f"{flags} {more}")


def batch() -> None:
    flags = f"--teacher {decoder('teacher')} --student {decoder('student', n_layer=6)} --train {write_rows(120)}"
    for size in (4, 40):
        measure(f"batch {size}", "promptkd", f"{flags} --steps 2 --max-new-tokens 16 --batch-size {size}")


def main() -> None:
    checks = {check.__name__: check for check in (rows, startup, judgments, scoring, resuming, vocabulary, batch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--against", type=Path, help="for startup: a checkout of another version, to time as well")
    parser.add_argument("--rows", type=Path, default=ROOT / "examples/instructions.jsonl", help="JSON Lines, or .gz")
    args = parser.parse_args()
    with (gzip.open if args.rows.suffix == ".gz" else open)(args.rows, "rt", encoding="utf-8") as file:
        SOURCE.extend(map(json.loads, file))
    checks["startup"] = partial(startup, args.against and args.against.resolve())
    print("| Run | Seconds | Processor seconds in all | Its last step, s | Peak GiB | Without mapped files |")
    print("|---|---|---|---|---|---|")
    for name in args.checks:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            checks[name]()


if __name__ == "__main__":
    main()
