import copy
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    GOLDEN,
    VOCABULARY,
    assert_golden,
    assert_same_weights,
    dense_adamw,
    dense_kl,
    dense_logits,
    examples_of,
    golden_inputs,
    labels_of,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    weights,
    write_rows,
)

import common
import kd
import sft

LOSSES = get_args(kd.Loss)


def flags(**values):
    return kd.Args(teacher="", student="", **values)


def divergence(t, s, **values):
    return kd.divergence(t, s, torch.zeros(len(t), dtype=torch.long), flags(**values))


@pytest.mark.parametrize("name", [name for name, case in GOLDEN["losses"].items() if case["loss"] in LOSSES])
def test_golden_divergences(name):
    logits, labels, answer, _ = golden_inputs()
    case = GOLDEN["losses"][name]
    prefix = {"dkd": "dkd_", "nkd": "nkd_"}.get(case["loss"], "")
    given = {{"T": "kd_temperature", "k": "loss_top_k"}.get(key, prefix + key): x for key, x in case["params"].items()}
    s, t, _ = (x[answer] for x in logits.values())
    assert_golden(name, kd.divergence(t, s, labels[answer], flags(loss=case["loss"], **given)).mean(), logits)


@pytest.mark.parametrize("leader", ["teacher", "student"])
def test_golden_halves_of_bild(leader):
    logits, _, answer, _ = golden_inputs()
    s, t, _ = (x[answer] / 3 for x in logits.values())
    assert_golden(f"bild_{leader}_led", kd.logit_difference_kl(t, s, t if leader == "teacher" else s, 8).mean(), logits)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("total_bild", {"loss": "bild", "prompt_kl_weight": 1}),
        ("total_forward_kl", {"kd_temperature": 3, "prompt_kl_weight": 1}),
        ("word_kd_total", {"kd_ratio": 0.5}),
        ("soft_ce", {}),
        ("ce_token_mean", {"seqkd": True}),
        ("instruction_kl", {"prompt_kl_weight": 1}),
    ],
)
def test_golden_objectives(name, given):
    logits, labels, answer, prompt = golden_inputs()
    s, t, _ = logits.values()
    on_answer = answer / answer.sum() * (name != "instruction_kl")
    total = kd.objective(s, labels.clamp(min=0), on_answer, prompt / prompt.sum(), t, args=flags(**given))
    assert_golden(name, total["loss"].sum(), logits)


@pytest.mark.parametrize(("beta", "expected"), [(0.5, 0.10175), (0.9, 0.04307), (0, 0.36806), (1, 0.51083)])
def test_jsd_mixes_probabilities_with_the_weight_on_the_teacher(beta, expected):
    t, s = torch.tensor([[0.9, 0.1]]).log(), torch.tensor([[0.5, 0.5]]).log()
    assert divergence(t, s, loss="jsd", beta=beta).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_properties(loss):
    torch.manual_seed(0)
    t, s = 4 * torch.randn(2, 50, 30)
    values = divergence(t, s, loss=loss)
    assert values.shape == (50,) and (values > 0).all()
    torch.testing.assert_close(divergence(t + 3, s - 2, loss=loss), values, rtol=1e-3, atol=1e-4)
    assert divergence(t[:0], s[:0], loss=loss).shape == (0,)
    if loss != "nkd":  # which is a cross-entropy, and so is not 0 at its best
        assert divergence(t, t, loss=loss).abs().max() < 1e-4


@pytest.mark.parametrize("loss", LOSSES)
def test_values_and_gradients_stay_finite_where_probabilities_underflow(loss):
    sharp, other, flat = [0.0, -200, -2000, -200], [-2000.0, 0, -200, -200], [0.0] * 4
    t, s = torch.tensor([sharp, sharp, other, flat, sharp]), torch.tensor([sharp, other, sharp, sharp, flat])
    values = divergence(t, s.requires_grad_(), loss=loss)
    values.sum().backward()
    assert values.isfinite().all() and s.grad.isfinite().all()


def test_top_k_is_not_lowered_by_moving_mass_out_of_it():
    t, s = torch.tensor([[0.6, 0.3, 0.1]]).log(), torch.tensor([[0.1, 0.1, 0.8]]).log()
    assert kd.top_k_kl(t, s, 2).item() == pytest.approx(0.056633, abs=1e-5)  # KL([2/3, 1/3] || [1/2, 1/2])


def test_kl_of_close_bf16_logits_is_not_negative():
    torch.manual_seed(0)
    t = 3 * torch.randn(16, 151936)
    assert (kd.kl(t.bfloat16(), (t + 0.02 * torch.randn_like(t)).bfloat16()) > 0).all()


def test_overlap():
    assert kd.overlap(torch.tensor([[4.0, 3, 2, 1]]), torch.tensor([[1.0, 3, 0, 4]]), 2).tolist() == [50]


@pytest.mark.parametrize("widths", [(16, 16), (24, 20)])
def test_whole_steps_against_a_dense_float64_reference(tiny, tmp_path, monkeypatch, widths):
    teacher, student = tiny("gemma2", 1, vocab_size=widths[0]), tiny("gpt_neox", vocab_size=widths[1])
    data, sampled, sample = random_rows(4), [], kd.sample
    monkeypatch.setattr(kd, "sample", lambda *a: sampled.append(sample(*a)) or sampled[-1])
    given = {
        "train": write_rows(tmp_path / "rows.jsonl", data),
        "no_shuffle": True,
        "micro_batch_size": 3,
        "dropout": 0,
    }
    given |= {"loss": "reverse_kl", "kd_temperature": 2, "kd_ratio": 0.7, "prompt_kl_weight": 0.4, "on_policy": 0.5}
    out = run(kd, tmp_path / "run", teacher=teacher, student=student, steps=6, lr=1e-3, schedule="constant", **given)
    assert set(metrics(out, "on_policy")) == {0, 1}

    p, q = reference(teacher).requires_grad_(False), reference(student)
    start, optimizer = copy.deepcopy(q.state_dict()), dense_adamw(q.parameters(), 1e-3)
    for record in metrics(out):
        batch = examples_of(data)
        if record["on_policy"]:
            batch = [example.with_answer(answer) for example, answer in zip(batch, sampled.pop(0), strict=True)]
        prompts = [common.Example(e.prompt[:1], e.prompt[1:]) for e in batch]
        t, s, t_prompt, s_prompt = (dense_logits(model, rows)[:, :16] for rows in (batch, prompts) for model in (p, q))
        loss = 0.3 * F.cross_entropy(s, labels_of(batch)) + 0.7 * dense_kl(s / 2, t / 2).mean()
        loss = loss + 0.4 * dense_kl(t_prompt, s_prompt).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)
        optimizer.step()
        assert (record["loss"], record["grad_norm"], record["tokens"]) == pytest.approx(
            (loss.item(), norm.item(), len(s)), rel=2e-4
        )
    assert_same_weights(reference(out / "final").state_dict(), q.state_dict(), start)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_lowers_its_divergence(tiny, rows, tmp_path, loss):
    given = {"teacher": tiny(seed=1), "student": tiny(), "train": rows, "dev": rows, "best_metric": "divergence"}
    out = run(kd, tmp_path / "run", loss=loss, steps=8, eval_every=2, save_every=0, lr=3e-3, **given)
    scores = metrics(out, "divergence", "dev")
    assert results(out)["dev"]["divergence"] == scores[-1] < scores[0]


def test_prompts_alone_serve_only_on_policy(tiny, tmp_path):
    given = {"teacher": tiny(seed=1), "student": tiny(), "train": write_rows(tmp_path / "p.jsonl", [{"prompt": "a"}])}
    assert metrics(run(kd, tmp_path / "a", on_policy=1, steps=1, **given), "loss")[0] > 0
    with pytest.raises(common.Mistake, match="p.jsonl, line 1: training needs an answer"):
        run(kd, tmp_path / "b", on_policy=0.9, **given)


def test_seqkd_goes_through_text_once_even_if_interrupted(tiny, rows, tmp_path, monkeypatch):
    teacher = tiny(seed=1, tokenizer={"vocabulary": [*VOCABULARY[:3], *VOCABULARY[:2:-1]]})
    given = {"teacher": teacher, "student": tiny(), "train": rows, "steps": 3, "eval_every": 0, "save_every": 1}
    with pytest.raises(common.Mistake, match="--seqkd"):
        run(kd, tmp_path / "refused", **given)
    given |= {"seqkd": True, "eval_batch_size": 1}
    whole = run(kd, tmp_path / "whole", **given)
    written = read_lines(whole / "seqkd.jsonl")
    assert [row["prompt"] for row in written] == [row["prompt"] for row in read_lines(rows)]
    tokenizer = common.Model(teacher, common.Args()).tokenizer
    ids = tokenizer(written[0]["prompt"], return_tensors="pt").input_ids
    expected = reference(teacher).generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert written[0]["output"] == tokenizer.decode(expected, skip_special_tokens=True)
    plain = run(sft, tmp_path / "sft", model=tiny(), train=whole / "seqkd.jsonl", steps=3, eval_every=0)
    assert metrics(plain, "loss") == pytest.approx(metrics(whole, "loss"), rel=1e-5)

    sizes, sample, step = [], kd.sample, kd.train_step

    def sample_twice(model, examples, **rest):
        sizes.append(len(examples))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return sample(model, examples, **rest)

    monkeypatch.setattr(kd, "sample", sample_twice)
    monkeypatch.setattr(kd, "train_step", lambda *a: step(*a) if a[5] == 1 else exit())
    for stop in (KeyboardInterrupt, SystemExit):
        with pytest.raises(stop):
            run(kd, tmp_path / "cut", **given)
    monkeypatch.setattr(kd, "train_step", step)
    torch.testing.assert_close(weights(run(kd, tmp_path / "cut", **given)), weights(whole), rtol=0, atol=0)
    assert sizes == [4, 4, 4, 3]


def test_flags_of_other_losses_are_accepted_but_a_useless_k_is_not():
    assert flags(loss="tv", loss_top_k=2, beta=0.1).loss == "tv"
    with pytest.raises(common.Mistake, match="--loss-top-k 2"):
        flags(loss="bild", loss_top_k=2)


def test_the_student_is_not_left_to_teach_itself(capsys):
    with pytest.raises(common.Mistake, match="--on-policy needs a --kd-ratio above 0"):
        flags(seqkd=True, on_policy=0.5)
    flags(kd_ratio=0.5, on_policy=0.5)
    assert "cross-entropy on the student's own samples" in capsys.readouterr().err
