"""Adds runs to tests/stored/ with a released checkout's own code. It never replaces one. The rows are model-written.

    python tests/make_stored.py CHECKOUT

Each run is stopped after step 2. The losses to expect come from a twin that is never stopped.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import zlib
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
EXPERTS = f"{WORDS} --model models/experts --best-metric loss"
RUNS = {
    1: {
        "experts-lora": f"sft {EXPERTS} --tune lora --tune-targets up down q",
        "held-out": f"sft {HELD_OUT} --model student --max-prompt-length 16 --best-metric loss",
    },
    2: {
        "sft": f"sft {HELD_OUT} --model models/gpt2 --tune lora",
        "sft-prompt": f"sft {WORDS} --model student --tune prompt",
        "sft-overlap": f"sft {HELD_OUT} --model models/gpt2 --tune ia3 --dev data/overlap.jsonl"
        " --max-prompt-length 512",
        "sft-row-format": f"sft {EXPERTS} --tune lora --tune-targets up down q --row-format 1",
        "kd": f"kd {HELD_OUT} --teacher models/llama --student models/gpt2 --on-policy 0.5",
        "promptkd": f"promptkd {PAIR} --tune lora --prompt-init pad --temperature 1",
        "seq2seq_ft": f"seq2seq_ft {SHARED} --model models/t5 --train data/sources.jsonl --dev data/sources.jsonl"
        " --tune adapter --tune-size 2",
        "rank_ft": f"rank_ft {SHARED} --model models/t5 --train data/ranking.jsonl --dev data/ranking.jsonl"
        " --relevant-token y --tune ia3",
        "context_kd": f"context_kd {WORDS} --student student --teacher-system a --tune lora --ema-rate 0.1"
        " --max-teacher-prompt-length 32",
        "cross_tokenizer": f"cross_tokenizer {SHARED} --teacher models/llama --student models/gpt2 --tune lora"
        " --train data/sources.jsonl --dev data/sources.jsonl",
        "distillm": f"distillm {PAIR} --tune lora --buffer-size 3",
        "minillm": f"minillm {PAIR} --tune lora --round-batches 2 --passes 2",
        "stored_kd": f"stored_kd {PAIR} --tune lora --store store --store-top-k 4",
    },
}


def _run(script, words, stop):
    if stop:
        processes.signal_in_step(2, signal.SIGTERM)
    sys.argv[1:] = words
    module = importlib.import_module(script)
    common.launch(module.main, module.Args)


def launch(script, words, stop=False):
    process = multiprocessing.get_context("fork").Process(target=_run, args=(script, words, stop))
    process.start()
    process.join()
    assert process.exitcode == (128 + signal.SIGTERM if stop else 0)


def make_inputs():
    rows = helpers.random_rows(21, seed=5)
    helpers.write_rows(Path("data/many.jsonl"), rows)
    helpers.write_rows(Path("data/overlap.jsonl"), rows[:2] + helpers.random_rows(3, seed=6))
    transformers = helpers.tf
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"moe_intermediate_size": 4, "shared_expert_intermediate_size": 4, "num_experts": 4}
    config = transformers.Qwen2MoeConfig(vocab_size=16, eos_token_id=0, num_experts_per_tok=2, **sizes)
    config.initializer_range = 0.3
    torch.manual_seed(0)
    transformers.Qwen2MoeForCausalLM(config).save_pretrained("models/experts")
    helpers.word_tokenizer().save_pretrained("models/experts/tokenizer")
    transformers.GPT2Config().save_pretrained("models/experts/tokenizer")


def main():
    torch.set_num_threads(1)
    os.chdir(STORED)  # Paths are stored as they are typed, so all of them are relative to here.
    if not Path("models/experts").exists():
        make_inputs()
    cases = json.loads(Path("runs.json").read_text())
    for name, command in RUNS[common.FORMAT_VERSION].items():
        name = f"{common.FORMAT_VERSION}-{name}"
        if name in cases:
            continue
        script, *words = command.split()
        if "models/experts" in words:
            words += ["--tokenizer", "models/experts/tokenizer"]
        before = set(Path().glob("runs/*"))
        launch(script, words, stop=True)
        (out,) = set(Path().glob("runs/*")) - before
        with tempfile.TemporaryDirectory() as twin:
            launch(script, [*words, "--out", twin])
            records = helpers.read_lines(Path(twin, "metrics.jsonl"))
        names = ("loss", "grad_norm", "tokens", "count")
        losses = {f"{r['split']} {r['step']} {key}": r[key] for r in records for key in names if key in r}
        cases[name] = {"script": script, "words": words, "out": str(out), "losses": losses}
        lines = [f"{json.dumps(key)}: {json.dumps(case)}" for key, case in cases.items()]
        Path("runs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for adapter in Path("runs").rglob("adapter_config.json"):  # It names its base by this machine's absolute path.
        adapter.write_text(adapter.read_text().replace(f"{STORED}/", ""))
        record = json.loads((adapter.parents[1] / "scores.json").read_text()) if "best" in adapter.parts else {}
        if "checksums" in record:
            record["checksums"]["adapter/adapter_config.json"] = zlib.crc32(adapter.read_bytes())
            (adapter.parents[1] / "scores.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
