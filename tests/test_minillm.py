import copy
from itertools import product

import numpy as np
import pytest
import torch
from helpers import (
    END,
    SMALL,
    VOCABULARY,
    dense_adamw,
    dense_kl,
    dense_logits,
    examples_of,
    labels_of,
    load,
    metrics,
    random_rows,
    reference,
    run,
    write_rows,
)
from teachers import GOLDEN, assert_golden, assert_ranks_change_nothing, assert_resumes_exactly, golden_logits

import common
from examples.forks import minillm

ROWS = random_rows(4)
ARGS = minillm.Args(teacher="", student="", **SMALL)
TEXTS = [{"text": "a b c d"}, {"text": "e f"}]


@pytest.fixture
def given(tiny, tmp_path):
    flags = {"teacher": tiny("llama", 1), "student": tiny(), "train": write_rows(tmp_path / "rows.jsonl", ROWS)}
    return flags | {"round_batches": 2, "passes": 2, "batch_size": 2, "steps": 6, "lr": 3e-3, "warmup": 0}


def test_golden_rewards_returns_and_losses():
    s, t, labels = golden_logits()
    old, real = torch.tensor(GOLDEN["inputs"]["old_student_logits"]), labels >= 0
    expected = {name: torch.tensor(GOLDEN["minillm_policy"][name])[real] for name in ("rewards", "returns")}
    scores = minillm.token_scores(old[real], t[real], labels[real], args=ARGS)
    torch.testing.assert_close(scores["reward"], expected["rewards"])
    torch.testing.assert_close(scores["log_m"], torch.tensor(GOLDEN["minillm_policy"]["log_mixture"])[real])
    returns = [g for rewards in scores["reward"].split([3, 5]) for g in minillm.returns(rewards.tolist(), 0.95)]
    torch.testing.assert_close(torch.tensor(returns), expected["returns"])

    advantages = torch.tensor(GOLDEN["minillm_policy"]["advantages"])[real]

    def values():
        return minillm.objective(s[real], t[real], labels[real], advantages, scores["log_m"], args=ARGS)

    assert_golden("minillm_total", values()["loss"].mean(), s)
    assert_golden("minillm_policy", (values()["loss"] - values()["kl"]).mean(), s)
    assert values()["clipped"].sum() == 2
    assert_golden("minillm_pretraining", minillm.plain_objective(s[real], t[real], labels[real])["loss"].mean(), s)


def test_over_all_answers_the_returns_give_the_gradient_of_the_kl_between_whole_answers():
    torch.manual_seed(0)
    answers = [(*body, END) for length in range(3) for body in product((1, 2), repeat=length)]
    answers += product((1, 2), repeat=3)
    prefixes = sorted({answer[:j] for answer in answers for j in range(len(answer))})
    s = torch.randn(len(prefixes), 3, dtype=torch.float64, requires_grad=True)
    t = torch.randn(len(prefixes), 3, dtype=torch.float64)
    exact = estimate = 0
    for answer in answers:
        at, labels = [prefixes.index(answer[:j]) for j in range(len(answer))], torch.tensor(answer)
        log_q, log_p = minillm.log_prob(s[at], labels), minillm.log_prob(t[at], labels)
        exact += log_q.sum().exp() * (log_q - log_p).sum()
        means = torch.tensor(minillm.returns((log_p - log_q).tolist(), 1), dtype=torch.float64)
        estimate -= log_q.sum().exp().detach() * (means * torch.arange(len(answer), 0, -1) * log_q).sum()
    torch.testing.assert_close(*(torch.autograd.grad(x, s, retain_graph=True) for x in (estimate, exact)))


@pytest.mark.parametrize("families", [("llama", "gpt2"), ("bloom", "llama"), ("gpt2", "bloom")])
def test_each_token_is_drawn_from_the_mixture_of_probabilities(tiny, families):
    folders = tiny(families[0], 1), tiny(families[1])
    teacher, student = (load(folder, trained=False) for folder in folders)
    examples = examples_of(random_rows(12))
    args = minillm.Args(teacher="", student="", teacher_mix=0.4, eval_batch_size=7, **SMALL)
    answers = minillm.sample(student, examples, (3, 4), args, teacher)
    assert len({len(answer) for answer in answers}) > 2  # so rows have left both decoders
    p, q = map(reference, folders)
    for example, answer in zip(examples, answers, strict=True):
        t, s = (dense_logits(model, [example.with_answer(answer)]) for model in (p, q))
        cdf = (0.4 * t.softmax(-1) + 0.6 * s.softmax(-1)).cumsum(-1)
        uniform = torch.tensor(np.random.default_rng([example.place, 3, 4]).random(len(answer)))
        assert (cdf <= uniform[:, None]).sum(-1).tolist() == answer


def test_whole_rounds_against_a_dense_float64_reference(given, tmp_path, monkeypatch):
    steps, backward = [], minillm.answers_backward
    monkeypatch.setattr(minillm, "answers_backward", lambda *a: steps.append(a[4]) or backward(*a))
    given |= {"plain_text": write_rows(tmp_path / "text.jsonl", TEXTS), "plain_weight": 0.5, "weight_decay": 0.01}
    out = run(minillm, tmp_path / "run", micro_batch_size=1, betas=[0.9, 0.999], temperature=0, **given)
    for first in (0, 2):  # Each pass has every answer of the round once.
        assert sorted(rollout["row"] for step in steps[first : first + 2] for rollout in step) == [0, 1, 2, 3]

    p, q = reference(given["teacher"]).requires_grad_(False), reference(given["student"])
    optimizer = dense_adamw(q.parameters(), 3e-3)
    pieces = [[VOCABULARY.index(word) for word in row["text"].split()] for row in TEXTS]
    texts = [common.Example(ids[:1], [*ids[1:], END]) for ids in pieces]

    def at_tokens(model, examples):
        return dense_logits(model, examples).softmax(-1).gather(1, labels_of(examples)[:, None])[:, 0]

    for number, (record, rollouts) in enumerate(zip(metrics(out), steps, strict=True)):
        if number % 4 == 0:
            old = copy.deepcopy(q).requires_grad_(False)
        examples = [examples_of(ROWS)[rollout["row"]].with_answer(rollout["answer"]) for rollout in rollouts]
        returns = []
        for example in examples:
            r = 2 * (at_tokens(p, [example]) / at_tokens(old, [example])).log()
            returns += [(0.95 ** torch.arange(len(r) - j) * r[j:]).mean() for j in range(len(r))]
        returns = torch.stack(returns)
        a = (returns - returns.mean()) / (returns.var(correction=0) + 1e-8).sqrt()
        ratio = at_tokens(q, examples) / (0.2 * at_tokens(p, examples) + 0.8 * at_tokens(old, examples))
        loss = torch.maximum(-a * ratio, -a * ratio.clamp(0.8, 1.2)).mean()
        loss += dense_kl(dense_logits(q, examples), dense_logits(p, examples)).mean()
        plain = (dense_kl(dense_logits(p, texts), dense_logits(q, texts)) - at_tokens(q, texts).log()).mean() / 2
        optimizer.zero_grad()
        (loss + 0.5 * plain).backward()
        norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)
        optimizer.step()
        found = [record[name] for name in ("loss", "plain_loss", "grad_norm")]
        assert found == pytest.approx([loss.item(), plain.item(), norm.item()], rel=2e-3)


def test_the_flags_of_scoring_change_no_answer_in_training(given, tmp_path):
    sharp = run(minillm, tmp_path / "sharp", temperature=0, top_k=2, top_p=0.5, repetition_penalty=2, **given)
    assert metrics(sharp, "loss") == metrics(run(minillm, tmp_path / "plain", **given), "loss")


def test_without_the_teacher_in_the_mixture_the_first_ratio_is_one(given, tmp_path):
    first, second, *_ = metrics(run(minillm, tmp_path / "run", teacher_mix=0, **given))
    assert first["clipped"] == 0 and first["loss"] == pytest.approx(first["kl"], abs=1e-5)  # A's mean is 0.
    assert second["loss"] != pytest.approx(second["kl"], abs=1e-3)


def test_a_student_that_equals_its_teacher_gets_no_gradient(given, tmp_path):
    out = run(minillm, tmp_path / "run", **given | {"student": given["teacher"], "steps": 1})
    assert metrics(out, "grad_norm")[0] < 1e-5


@pytest.mark.slow
def test_it_resumes_within_a_round_and_refuses_other_plain_text(given, tmp_path):
    given |= {"plain_text": write_rows(tmp_path / "text.jsonl", TEXTS), "dev": given["train"], "test": given["train"]}
    assert_resumes_exactly(minillm, tmp_path, 3, **given)
    write_rows(tmp_path / "text.jsonl", TEXTS[:1])
    (tmp_path / "cut/results.json").unlink()
    with pytest.raises(common.Mistake, match="has changed"):
        run(minillm, tmp_path / "cut", **given)


def test_an_epoch_trains_on_every_prompt(given, tmp_path, monkeypatch):
    rows, backward = set(), minillm.answers_backward
    monkeypatch.setattr(minillm, "answers_backward", lambda *a: rows.update(r["row"] for r in a[4]) or backward(*a))
    given |= {"train": write_rows(tmp_path / "five.jsonl", random_rows(5)), "steps": None, "epochs": 1, "passes": 1}
    assert len(metrics(run(minillm, tmp_path / "run", **given))) == 4 and rows == set(range(5))


def test_check_counts_each_pass_and_dropout_is_refused(given, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(minillm, tmp_path / "run", check=True, **given | {"steps": None, "epochs": 3})
    assert "12 steps" in capsys.readouterr().out
    with pytest.raises(common.Mistake, match="dropout off"):
        run(minillm, tmp_path / "run", dropout=0.1, **given)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_change_nothing_even_within_a_round(given, tmp_path, parallel):
    given |= {"plain_text": write_rows(tmp_path / "text.jsonl", TEXTS), "dev": given["train"]}
    assert_ranks_change_nothing(minillm, tmp_path, parallel, 2, **given)
