import json

import pytest
import torch
from helpers import dense_adamw, dense_logits, examples_of, metrics, random_rows, read_lines, reference, run, write_rows
from teachers import GOLDEN, assert_golden, assert_ranks_change_nothing, assert_resumes_exactly, golden_logits

import common
import kd
from examples.forks import distillm

SCHEDULE = GOLDEN["distillm_schedule"]
ROWS = random_rows(6)
REPLAYING = {"share": 0.9, "buffer_size": 5, "batch_size": 2, "steps": 9}


@pytest.fixture
def given(tiny, tmp_path):
    flags = {"teacher": tiny("llama", 1), "student": tiny(), "train": write_rows(tmp_path / "rows.jsonl", ROWS)}
    return flags | {"steps": 3, "lr": 3e-3, "dropout": 0, "schedule": "constant"}


@pytest.mark.parametrize(("name", "rise"), [("distillm2", 0), ("distillm2_ramp", 0.5)])
def test_golden_losses(name, rise):
    s, t, _ = golden_logits()
    beta = distillm.beta_at(21, 100, distillm.Args(teacher="", student="", method="distillm2", beta_rise=rise))
    forward = distillm.skew_forward(t[0, :3], s[0, :3], 0.1).mean()
    reverse = distillm.skew_reverse_to_fixed(t[1], s[1], 0.1).mean()
    assert_golden(name, (2 - beta) * forward + beta * reverse, s)


def test_the_golden_schedule():
    state, args = {"share": 0, "dev_loss": SCHEDULE["loss_before_training"]}, distillm.Args(teacher="", student="")
    for loss, expected in zip(SCHEDULE["validation_losses"], SCHEDULE["phi_and_reference"], strict=True):
        distillm.adapt_share(state, loss, args)
        assert list(state.values()) == pytest.approx(expected)
    for step in SCHEDULE["steps"]:
        assert (
            distillm.source_of_answers(step["u"], step["phi"], step["k"] / 100, step["buffer_full"]) == step["source"]
        )


def test_the_ends_of_the_skew_and_what_the_detach_changes():
    s, t, _ = golden_logits()
    torch.testing.assert_close(distillm.skew_forward(t, s, 0), kd.kl(t, s))
    torch.testing.assert_close(distillm.skew_reverse_to_fixed(t, s, 0), kd.kl(s, t))
    for divergence in (distillm.skew_forward, distillm.skew_reverse, distillm.skew_reverse_to_fixed):
        assert divergence(t, t, 0.1).abs().max() < 1e-6
    fixed, whole = distillm.skew_reverse_to_fixed(t, s, 0.1).sum(), kd.skew_kl(s, t, 0.1).sum()
    assert fixed.item() == pytest.approx(whole.item())
    assert not torch.allclose(*torch.autograd.grad(fixed, s), *torch.autograd.grad(whole, s), atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "share"), [("gpt2", 0), ("gpt2", 1), ("t5", 1)])
def test_at_its_ends_it_is_kd(tiny, given, tmp_path, capsys, family, share):
    given |= {"teacher": tiny(family, 1), "student": tiny(family), "eval_every": 0}
    ours = run(distillm, tmp_path / "ours", share=share, **given)
    assert "no dev loss to watch" in capsys.readouterr().out
    theirs = run(kd, tmp_path / "kd", loss="skew_reverse_kl", on_policy=share, **given)
    for name in ("loss", "grad_norm"):
        assert metrics(ours, name) == pytest.approx(metrics(theirs, name), rel=1e-4)


def test_the_buffer_holds_the_latest_answers_and_replays_them_after_their_own_prompts(given, tmp_path, monkeypatch):
    steps, backward = [], distillm.backward
    monkeypatch.setattr(distillm, "backward", lambda *a: steps.append(a[3]) or backward(*a))
    out = run(distillm, tmp_path / "run", **given | REPLAYING)
    assert sum(metrics(out, "replayed")) >= 2 and sum(metrics(out, "fresh")) >= 3
    latest = []
    for record, examples in zip(metrics(out), steps, strict=True):
        pairs = [(example.prompt, example.answer) for example in examples]
        if record["fresh"]:
            latest = (latest + pairs)[-5:]
        if record["replayed"]:
            assert len(latest) == 5 and len(pairs) == 2
            assert all(0 < pairs.count(pair) <= latest.count(pair) for pair in pairs)


@pytest.mark.slow
def test_the_share_rises_with_the_dev_loss_and_a_half_full_buffer_resumes(given, tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", random_rows(4, seed=1))
    given |= REPLAYING | {"share": 0.5, "dev": dev, "eval_every": 1, "loss_rise": 0.01, "keep": 0, "dropout": 0.1}
    whole = run(distillm, tmp_path / "first", **given)
    share, mark = 0.5, metrics(whole, "loss", "dev/untrained")[0]
    for used, loss in zip(metrics(whole, "share"), metrics(whole, "loss", "dev"), strict=True):
        assert used == pytest.approx(share)
        if loss >= mark + 0.01:
            share, mark = min(1, share + 0.1), loss
    assert share > 0.5
    step = metrics(whole, "fresh").index(1) + 1
    assert_resumes_exactly(distillm, tmp_path, step + 1, **given)
    (state,) = json.loads((tmp_path / f"cut/checkpoints/step-{step}/state.json").read_text())["ranks"]
    assert len(state["buffer"]) == 2


def test_whole_steps_of_distillm2_against_a_dense_float64_reference(given, tmp_path, monkeypatch):
    sampled, sample = [], distillm.sample
    monkeypatch.setattr(distillm, "sample", lambda *a, **k: sampled.append(sample(*a, **k)) or sampled[-1])
    given |= {"method": "distillm2", "beta_rise": 0.5, "batch_size": 6, "no_shuffle": True, "micro_batch_size": 4}
    out = run(distillm, tmp_path / "run", **given)
    assert len(read_lines(out / "seqkd.jsonl")) == 6
    by_teacher = [[token for token in answer if token not in (1, 2)] for answer in sampled[0]]  # <s> and <unk>

    p, q = reference(given["teacher"]).requires_grad_(False), reference(given["student"])
    optimizer = dense_adamw(q.parameters(), 3e-3)
    for record, answers, beta in zip(metrics(out), sampled[1:], (1, 4 / 3, 1.5), strict=True):
        loss = 0
        for example, theirs, ours in zip(examples_of(ROWS), by_teacher, answers, strict=True):
            t, s = (dense_logits(model, [example.with_answer(theirs)]).softmax(-1) for model in (p, q))
            loss += (2 - beta) * (t * (t / (0.1 * t + 0.9 * s)).log()).sum(-1).mean() / 6
            t, s = (dense_logits(model, [example.with_answer(ours)]).softmax(-1) for model in (p, q))
            loss += beta * (s * (s / (0.9 * t + 0.1 * s.detach())).log()).sum(-1).mean() / 6
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)
        optimizer.step()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


@pytest.mark.slow
def test_distillm2_resumes(given, tmp_path):
    assert_resumes_exactly(distillm, tmp_path, 2, **given | {"method": "distillm2", "dev": given["train"]})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"buffer_size": 3}, "at least --batch-size"),
        ({"beta": 0.5}, "distillm doesn't read --beta"),
        ({"method": "distillm2", "share": 1}, "distillm2 doesn't read --share"),
        ({"method": "distillm2", "beta_rise": 1.5}, "would turn negative"),
    ],
)
def test_mistakes(given, tmp_path, flags, message):
    with pytest.raises(common.Mistake, match=message):
        run(distillm, tmp_path / "run", **given | flags)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "own"), [("fsdp", REPLAYING), ("ddp", {"method": "distillm2"})])
def test_ranks_change_nothing(given, tmp_path, parallel, own):
    assert_ranks_change_nothing(distillm, tmp_path, parallel, 2, **given | own | {"dev": given["train"]})


def test_by_default_a_short_run_samples(given, tmp_path):
    assert any(metrics(run(distillm, tmp_path / "run", **given | {"steps": 6, "eval_every": 0}), "fresh"))
