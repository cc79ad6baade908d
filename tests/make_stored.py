"""Stores runs of a released checkout's format, made by that checkout's own code. The rows are model-written.

    python tests/make_stored.py CHECKOUT

They go into tests/stored/format-N.tar.xz, which is never replaced. inputs.tar.xz has the models and the rows.
Each run is stopped after step 2. The losses to expect come from a twin that is never stopped.
"""

import json
import multiprocessing
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
import zlib
from contextlib import chdir
from pathlib import Path

CHECKOUT = Path(sys.argv[1]).resolve()
STORED = Path(__file__).resolve().parent / "stored"
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests"), str(CHECKOUT / "examples/forks")]

import helpers  # noqa: E402
import processes  # noqa: E402
import torch  # noqa: E402

import common  # noqa: E402

SHARED = "--dtype fp32 --dropout 0 --max-new-tokens 6 --batch-size 3 --lr 0.01 --steps 4 --eval-every 2 --save-every 2"
WORDS = f"{SHARED} --train rows.jsonl --dev rows.jsonl --max-prompt-length 16"
PAIR = f"{WORDS} --teacher teacher --student student"
HELD_OUT = "--dtype fp32 --dropout 0 --max-new-tokens 6 --batch-size 10 --epochs 2 --train data/many.jsonl"
CHAT = "--dtype fp32 --dropout 0 --max-new-tokens 6 --batch-size 10 --epochs 2 --tune lora"
RUNS = {
    "sft": f"sft {HELD_OUT} --model models/llama --tune lora",
    "sft-chats": f"sft {CHAT} --model models/llama --train new/chats.jsonl --test new/test.jsonl",
    "sft-template": f"sft {CHAT} --model models/llama --train new/table.csv --template Q:{{q}} --target \\n{{n}}"
    " --labels no yes",
    "sft-marks": f"sft {CHAT} --model models/gpt2 --train new/marked.jsonl --tune-init ignored",
    "sft-cells": f"sft {CHAT} --model models/llama --train new/cells.csv",
    "kd": f"kd {HELD_OUT} --teacher models/llama --student models/gpt2 --tune lora --temperature 2",
    "kd-seqkd": f"kd {HELD_OUT} --teacher models/llama --student models/gpt2 --tune lora --seqkd",
    "promptkd": f"promptkd {HELD_OUT} --teacher teacher --student student --tune lora",
    "seq2seq_ft": f"seq2seq_ft {CHAT} --model models/t5 --train data/sources.jsonl --dev data/sources.jsonl"
    " --batch-size 2 --columns unused_input=input",
    "rank_ft": f"rank_ft {CHAT} --model models/t5 --train new/judged.jsonl --relevant-token y",
    "context_kd": f"context_kd {HELD_OUT} --student models/llama --teacher-system a --tune lora",
    "cross_tokenizer": f"cross_tokenizer {HELD_OUT} --teacher models/llama --student models/gpt2 --tune lora",
    "distillm": f"distillm {PAIR} --tune lora --buffer-size 3",
    "minillm": f"minillm {PAIR} --tune lora --round-batches 2 --passes 2",
    "opd": f"opd {HELD_OUT} --teacher teacher --student student --tune lora",
    "stored_kd": f"stored_kd {PAIR} --tune lora --store new/store --store-top-k 4",
}


def _run(script, words, stop):
    if stop:
        processes.signal_in_step(2, signal.SIGTERM)
    sys.argv[1:] = words
    runpy.run_module(script, run_name="__main__", alter_sys=True)


def launch(script, words, stop=False):
    process = multiprocessing.get_context("fork").Process(target=_run, args=(script, words, stop))
    process.start()
    process.join()
    assert process.exitcode == (128 + signal.SIGTERM if stop else 0)


def make_inputs():
    """Rows that later releases may read otherwise."""

    def chat(*texts):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}

    Path("new").mkdir()
    rows = helpers.random_rows(30, seed=5)
    chats = [chat(*["Hi", "Hello"] * (n % 5 == 0), row["prompt"], row["completion"]) for n, row in enumerate(rows)]
    helpers.write_rows(Path("new/chats.jsonl"), chats)
    helpers.write_rows(Path("new/test.jsonl"), [chat("Hi", "Hey"), chat("What?", "That")])
    Path("new/table.csv").write_text("q,n\n" + "".join(f"{rows[n % 14]['prompt']},{n % 2}\n" for n in range(28)))
    cells = "".join(f'"{[row["prompt"], "a"]}",{row["completion"]}\n' for row in rows)
    Path("new/cells.csv").write_text("prompt,completion\n" + cells)
    marked = [row | {"completion": [row["completion"], "a"], "label": n % 4 > 0} for n, row in enumerate(rows)]
    helpers.write_rows(Path("new/marked.jsonl"), marked)
    judged = [{"query": f"q{n // 3}", "document": f"d{n}", "label": n % 3, "score": -n} for n in range(33)]
    helpers.write_rows(Path("new/judged.jsonl"), judged)


def store_runs():
    cases = {}
    for name, command in RUNS.items():
        script, *words = command.split()
        before = set(Path().glob("runs/*"))
        launch(script, words, stop=True)
        (out,) = set(Path().glob("runs/*")) - before
        shutil.rmtree(out / ".rows")
        with tempfile.TemporaryDirectory() as twin:
            launch(script, [*words, "--out", twin])
            records = helpers.read_lines(Path(twin, "metrics.jsonl"))
        names = ("loss", "grad_norm", "tokens", "count")
        losses = {f"{r['split']} {r['step']} {key}": r[key] for r in records for key in names if key in r}
        cases[f"{common.FORMAT_VERSION}-{name}"] = {"script": script, "words": words, "out": str(out), "losses": losses}
    Path(f"runs-{common.FORMAT_VERSION}.json").write_text(json.dumps(cases))
    for adapter in Path("runs").rglob("adapter_config.json"):  # It names its base by an absolute path.
        adapter.write_text(adapter.read_text().replace(f"{Path.cwd()}/", ""))
        record = json.loads((adapter.parents[1] / "scores.json").read_text())
        record["checksums"]["adapter/adapter_config.json"] = zlib.crc32(adapter.read_bytes())
        (adapter.parents[1] / "scores.json").write_text(json.dumps(record, indent=2) + "\n")


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # Paths are stored as typed, so they are relative.
        shutil.unpack_archive(STORED / "inputs.tar.xz")
        make_inputs()
        store_runs()
        with tarfile.open(STORED / f"format-{common.FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            for name in ("runs", "new", f"runs-{common.FORMAT_VERSION}.json"):
                archive.add(name)


if __name__ == "__main__":
    main()
