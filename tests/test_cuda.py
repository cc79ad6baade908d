"""The paths that only a GPU takes, held to the general path."""

import pytest
import torch
from helpers import dense_logits, examples_of, load, metrics, our_logits, random_rows, reference, run

import common
import promptkd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXAMPLES = examples_of(random_rows(24))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "opt", "gpt_neox", "gemma2"])
def test_the_graph_samples_what_the_general_path_does(tiny, family):
    model, args = load(tiny(family)), promptkd.Args(teacher="", student="", max_new_tokens=60, temperature=2)
    replayed = promptkd.sample(model, EXAMPLES, (0, 1), args)
    assert model._shell.decoder is common._GraphDecoder
    assert max(map(len, replayed)) > 17  # so the batch was looked at, and could shrink
    model._shell.decoder = common.Decoder
    assert promptkd.sample(model, EXAMPLES, (0, 1), args) == replayed


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "opt", "gpt_neox"])
def test_flash_attention_on_packed_rows_agrees_with_one_row_at_a_time(tiny, family, monkeypatch):
    calls, flash = [], common.varlen_attn
    monkeypatch.setattr(common, "varlen_attn", lambda *a, **k: calls.append(1) or flash(*a, **k))
    model = load(tiny(family), trained=False, dtype="bf16")
    calls.clear()
    prefix = model.embed([4, 5]).float().requires_grad_()
    exact_prefix = prefix.detach().cpu().double().requires_grad_()
    ours, exact = (
        our_logits(model, EXAMPLES, prefix=prefix),
        dense_logits(reference(tiny(family)), EXAMPLES, exact_prefix),
    )
    ours.square().mean().backward()
    exact.square().mean().backward()
    assert calls
    assert (ours - exact).norm() < 0.05 * exact.norm()
    assert (prefix.grad.cpu() - exact_prefix.grad).norm() < 0.15 * exact_prefix.grad.norm()


@pytest.mark.parametrize("flags", [{"dtype": "bf16"}, {"dtype": "fp16"}, {"parallel": "fsdp", "cpu_offload": True}])
def test_a_run_learns(tiny, rows, tmp_path, flags):
    out = run(promptkd, tmp_path / "run", teacher=tiny(seed=1), student=tiny(), train=rows, steps=30, lr=0.01, **flags)
    losses = metrics(out, "loss")
    assert sum(losses[-4:]) < 0.7 * sum(losses[:4])
