"""The short PromptKD and the fast one are the same algorithm."""

import re
import sys

import pytest
from helpers import ROOT, argv, assert_same_weights, execute, metrics, random_rows, reference, run, write_rows

import promptkd


@pytest.mark.slow
def test_on_two_ranks_it_has_promptkds_losses_and_weights(tiny, tmp_path):
    prompts = list(dict.fromkeys(row["prompt"] for row in random_rows(30)))[:20]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    shared = {"teacher": tiny("llama", 1), "student": tiny(), "prompt_init": "c d e", "steps": 5, "lr": 0.003}
    shared |= {"max_new_tokens": 6}
    words = argv(**shared, prompts=tmp_path / "prompts.txt", greedy=True, out=tmp_path / "short")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    done = execute([*torchrun, ROOT / "examples/promptkd_minimal.py", *words])
    assert done.returncode == 0, done.stderr[-3000:]

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt} for prompt in prompts])
    plain = {"temperature": 0, "dropout": 0, "warmup": 0, "weight_decay": 0, "no_shuffle": True, "eval_every": 0}
    out = run(promptkd, tmp_path / "fast", train=rows, prompt_length=3, schedule="constant", **shared, **plain)
    for name, printed in (("prompt_loss", "prompt loss"), ("loss", "student loss")):
        found = list(map(float, re.findall(rf"{printed} ([\d.]+)", done.stdout)))
        assert found == pytest.approx(metrics(out, name), rel=1e-3)
    models = (tmp_path / "short", out / "final", tiny())
    assert_same_weights(*(reference(folder).state_dict() for folder in models))
