import copy
import json
import math
import re

import pytest
import torch
import transformers
from helpers import (
    DECODERS,
    VOCABULARY,
    assert_golden,
    assert_same_weights,
    dense_adamw,
    dense_kl,
    dense_logits,
    examples_of,
    golden_inputs,
    labels_of,
    load,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    tokenizer_flag,
    weights,
    write_rows,
)
from safetensors.torch import load_file
from torch.testing import assert_close

import promptkd
import sft


def flags(**values):
    return promptkd.Args(teacher="", student="", **values)


@pytest.mark.parametrize(
    ("name", "term", "direction"),
    [
        ("promptkd_guide_reverse", "guide_kl", "reverse"),
        ("promptkd_guide_forward", "guide_kl", "forward"),
        ("promptkd_reg_reverse", "base_kl", "reverse"),
        ("promptkd_reg_forward", "base_kl", "forward"),
        ("promptkd_prompt_total", "loss", "reverse"),
    ],
)
def test_golden_prompt_phase(name, term, direction):
    logits, _, answer, _ = golden_inputs()
    s, t, bare = (x[answer] for x in logits.values())
    args = flags(**{"guide_kl" if term == "guide_kl" else "base_kl": direction})
    assert_golden(name, promptkd.prompt_losses(t, s, bare, anchor=0.75, args=args)[term].mean(), logits)


def test_golden_student_phase():
    logits, _, answer, _ = golden_inputs()
    s, t, _ = (x[answer] for x in logits.values())
    assert_golden("promptkd_student", promptkd.student_losses(s, t)["loss"].mean(), logits)


@pytest.fixture
def sampled(monkeypatch):
    """Every call of `sample`, as examples with their answers."""
    calls, sample = [], promptkd.sample

    def spy(model, examples, key, args):
        answers = sample(model, examples, key, args)
        calls.append([example.with_answer(answer) for example, answer in zip(examples, answers, strict=True)])
        return answers

    monkeypatch.setattr(promptkd, "sample", spy)
    return calls


@pytest.mark.parametrize(
    ("teacher", "student", "guide", "base"),
    [
        *((family, family, "reverse", "reverse") for family in DECODERS),
        ("llama", "gpt2", "forward", "reverse"),
        ("bloom", "gpt_neox", "reverse", "forward"),
    ],
)
def test_whole_steps_against_a_dense_float64_reference(tiny, rows, tmp_path, sampled, teacher, student, guide, base):
    folders = {"teacher": tiny(teacher, 1), "student": tiny(student)} | tokenizer_flag(tiny(student))
    method = {"prompt_length": 3, "prompt_init": "c d", "guide_kl": guide, "base_kl": base, "base_coef": 2}
    training = {"lr": 1e-3, "prompt_lr": 3e-2, "steps": 4, "micro_batch_size": 3, "dropout": 0, "clip": 0.5}
    training |= {"schedule": "constant"}
    out = run(promptkd, tmp_path / "run", train=rows, eval_every=0, save_every=0, **folders, **method, **training)

    p, q = reference(folders["teacher"]).requires_grad_(False), reference(folders["student"])
    prompt = p.get_input_embeddings()(torch.tensor([5, 6, 5])).requires_grad_()
    start = copy.deepcopy(q.state_dict())
    optimizers = dense_adamw([prompt], 3e-2), dense_adamw(q.parameters(), 1e-3)

    def descend(loss, optimizer):
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([w for group in optimizer.param_groups for w in group["params"]], 0.5)
        optimizer.step()
        return norm.item()

    for k, (examples, record) in enumerate(zip(sampled, metrics(out), strict=True), 1):
        prompted, pupil, bare = dense_logits(p, examples, prompt), dense_logits(q, examples), dense_logits(p, examples)
        guide_kl = dense_kl(*[prompted, pupil.detach()][:: 1 if guide == "reverse" else -1]).mean()
        base_kl = dense_kl(*[prompted, bare][:: 1 if base == "reverse" else -1]).mean()
        prompt_loss = guide_kl + 2 * (1 - k / 4) * base_kl
        descend(prompt_loss, optimizers[0])
        loss = dense_kl(pupil, dense_logits(p, examples, prompt).detach()).mean()
        expected = {"guide_kl": guide_kl.item(), "prompt_loss": prompt_loss.item(), "loss": loss.item()}
        expected |= {"grad_norm": descend(loss, optimizers[1]), "tokens": len(pupil), "step": k}
        expected |= {"base_kl": base_kl.item()} if k < 4 else {}
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=2e-4)
        assert ("base_kl" in record) == (k < 4)
    assert [len(examples) for examples in sampled] == [4, 4, 3, 4]
    assert_close(load_file(out / "final/teacher_prompt.safetensors")["prompt"], prompt.float(), atol=2e-4, rtol=0)
    assert_same_weights(reference(out / "final").state_dict(), q.state_dict(), start)


def test_the_three_initialisations(tiny):
    teacher = load(tiny(tokenizer={"start": True}), trained=False)
    table = reference(tiny(), torch.float32).get_input_embeddings().weight

    def initial(text, length, seed=0):
        return promptkd.initial_prompt(teacher, flags(prompt_init=text, prompt_length=length, seed=seed)).cpu()

    assert_close(initial("a b", 7), table[[1, 3, 4, 1, 3, 4, 1]])
    assert_close(initial("a b c d", 3), table[[1, 3, 4]])
    assert_close(initial("pad", 2), table[[0, 0]])
    noise = initial("random", 200)
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05
    assert torch.equal(noise, initial("random", 200)) and not torch.equal(noise, initial("random", 200, seed=1))


@pytest.mark.slow
def test_teacher_dropout_acts_in_the_prompt_phase_only(tiny, rows, tmp_path):
    given = {"teacher": tiny(seed=1), "student": tiny(), "train": rows, "steps": 1, "eval_every": 0, "prompt_lr": 0}
    (off,), (on,) = (metrics(run(promptkd, tmp_path / str(x), teacher_dropout=x, **given)) for x in (False, True))
    assert off["guide_kl"] != pytest.approx(on["guide_kl"], rel=1e-3)
    given["dropout"] = 0
    (off,), (on,) = (metrics(run(promptkd, tmp_path / f"{x}0", teacher_dropout=x, **given)) for x in (False, True))
    assert off["loss"] == on["loss"]


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("constant", 0.5, [0.5, 1, 1, 1]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("linear", 2, [0.5, 1, 1, 0.5]),
        ("cosine", 1, [1, 1, 0.75, 0.25]),
        ("noam", 0, [1, math.sqrt(0.75), math.sqrt(0.5), 0.5]),
        ("cosine", 8, [0.125, 0.25, 0.375, 0.5]),
    ],
)
def test_schedules(schedule, warmup, expected):
    args = flags(schedule=schedule, warmup=warmup)
    assert [promptkd.learning_rate(1, k, 4, args) for k in (1, 2, 3, 4)] == pytest.approx(expected, abs=1e-6)


def test_scores_predictions_and_best(tiny, rows, tmp_path):
    held = random_rows(5, seed=1)
    test = write_rows(tmp_path / "held.jsonl", [*held, {"prompt": "a b"}])
    given = {"teacher": tiny(seed=1), "student": tiny(), "train": rows, "dev": rows, "test": test, "lr": 0.03}
    out = run(promptkd, tmp_path / "run", steps=4, eval_every=1, best_metric="loss", eval_seeds=[10, 20], **given)

    losses = metrics(out, "loss", "dev")
    assert (
        results(out)["dev"]["loss"] == min(losses + metrics(out, "loss", "dev/untrained"))
        and "rougeL" not in results(out)["dev"]
    )
    examples, scores = examples_of(held), results(out)["held"]
    q, p = dense_logits(reference(out / "best"), examples), dense_logits(reference(tiny(seed=1)), examples)
    assert scores["loss"] == pytest.approx(torch.nn.functional.cross_entropy(q, labels_of(examples)).item(), rel=1e-4)
    assert scores["divergence"] == pytest.approx(dense_kl(q, p).mean().item(), rel=1e-4)
    lines = read_lines(out / "predictions/held.jsonl")
    assert [(line["prompt"], line["seed"]) for line in lines[:10]] == [(r["prompt"], s) for r in held for s in (10, 20)]
    assert scores["count"] == 6 and "rougeL" not in lines[-1]
    assert scores["rougeL"] == pytest.approx(sum(line["rougeL"] for line in lines[:10]) / 10)
    assert weights(out, "best")["teacher_prompt.safetensors/prompt"].shape == (7, 32)


def test_exposure_bias_against_its_definition(tiny, rows, tmp_path, sampled):
    given = {"teacher": tiny(seed=1), "student": tiny(), "test": rows, "micro_batch_size": 3, "no_baselines": True}
    scores = results(run(promptkd, tmp_path / "run", steps=0, exposure_bias=True, **given))["rows"]
    p, q = reference(tiny(seed=1)), reference(tiny())

    def accumulated(draws, length):
        total = 0
        for answers in zip(*draws, strict=True):  # one prompt's
            errors = [dense_kl(dense_logits(p, [e]), dense_logits(q, [e])).tolist() for e in answers]
            steps = [[error[j] for error in errors if j < len(error)] for j in range(length)]
            total += sum(sum(step) / len(step) for step in steps if step)
        return total

    for length in (1, 3, 8):
        r, e = accumulated(sampled[1:4], length), accumulated(sampled[4:7], length)
        assert scores[f"exaccerr/{length}"] == pytest.approx(100 * (r - e) / e, abs=0.01)


@pytest.mark.slow
def test_exposure_bias_is_measured_at_each_dev_evaluation(tiny, rows, tmp_path):
    given = {
        "teacher": tiny(seed=1),
        "student": tiny(),
        "dev": write_rows(tmp_path / "d.jsonl", random_rows(3, seed=1)),
    }
    given |= {"exposure_bias": True, "exposure_samples": 1}
    out = run(promptkd, tmp_path / "run", train=rows, steps=2, eval_every=1, lr=0.01, **given)
    again = run(
        promptkd, tmp_path / "again", steps=0, **given | {"student": out / "final", "test": given["dev"], "dev": None}
    )
    first, last = metrics(out, "exaccerr_last", "dev")
    assert first != last == pytest.approx(results(again)["d"]["exaccerr/8"], abs=0.01)


@pytest.mark.slow
def test_the_prompted_teacher_is_evaluated_under_the_best_steps_prompt(tiny, rows, tmp_path, capsys):
    held = random_rows(4, seed=1)
    dev = write_rows(tmp_path / "held.jsonl", held)
    given = {"teacher": tiny("llama", 1), "student": tiny(), "train": rows, "dev": dev, "test": dev}
    out = run(promptkd, tmp_path / "run", steps=4, eval_every=1, lr=0.3, best_metric="rougeL", **given)
    best = json.loads((out / "best/scores.json").read_text())["step"]
    assert best < 4 and metrics(out, "step", "held") == metrics(out, "step", "dev/prompted") == [best]

    teacher, examples = reference(given["teacher"]), examples_of(held)
    prompt = load_file(out / "best/teacher_prompt.safetensors")["prompt"].double()
    loss = torch.nn.functional.cross_entropy(dense_logits(teacher, examples, prompt), labels_of(examples))
    assert metrics(out, "loss", "dev/prompted") == pytest.approx([loss.item()], rel=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given["teacher"])
    for example, line in zip(examples, read_lines(out / "predictions/baselines/prompted.jsonl"), strict=True):
        embeddings = torch.cat([prompt, teacher.get_input_embeddings()(torch.tensor(example.prompt))])
        (answer,) = teacher.generate(inputs_embeds=embeddings[None], max_new_tokens=8, do_sample=False).tolist()
        assert line["prediction"] == tokenizer.decode(answer, skip_special_tokens=True).strip()

    said = capsys.readouterr().out
    assert re.search(r"teacher +untrained +trained", said)
    assert said.count("before: ") == 3
    before, after = (read_lines(out / f"predictions/{name}.jsonl")[0] for name in ("baselines/untrained-test", "held"))
    assert f"before: {before['prediction']!r}\n  after:  {after['prediction']!r}" in said


@pytest.mark.slow
def test_prompts_alone_are_enough_to_learn_from(tiny, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": word} for word in VOCABULARY[3:]])
    out = run(promptkd, tmp_path / "run", teacher=tiny(seed=1), student=tiny(), train=prompts, steps=20, lr=0.01)
    losses = metrics(out, "loss")
    assert 0 < sum(losses[-4:]) < 0.6 * sum(losses[:4])


def test_the_soft_prompt_counts_toward_the_teachers_positions(tiny, tmp_path):
    short, rows = tiny(max_position_embeddings=16), write_rows(tmp_path / "rows.jsonl", [{"prompt": "a " * 10}] * 16)
    flags = {"max_prompt_length": None, "max_new_tokens": None, "prompt_length": 4, "batch_size": 16, "steps": 1}
    out = run(promptkd, tmp_path / "run", teacher=short, student=short, train=rows, **flags)
    assert 16 < metrics(out, "tokens")[0] <= 16 * 2 and metrics(out, "hit_limit")[0] > 0.5


def test_the_loss_on_a_conversation_covers_its_replies_though_a_user_speaks_last(tiny, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), "abc", strict=True)]
    flags = {"test": write_rows(tmp_path / "chat.jsonl", [{"messages": turns}]), "steps": 0}
    ours = run(promptkd, tmp_path / "ours", teacher=tiny(seed=1), student=tiny(), **flags)
    plain = run(sft, tmp_path / "plain", model=tiny(), **flags)
    assert results(ours)["chat"]["loss"] == pytest.approx(results(plain)["chat"]["loss"])


@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_it_warns_once_if_the_untrained_prompt_moves_the_teacher_far(spread, tiny, rows, tmp_path, capsys):
    teacher = reference(tiny(seed=1), torch.float32)
    torch.manual_seed(0)
    for weight in teacher.parameters():  # With small weights every distribution is nearly flat, whatever comes before.
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=spread)
    teacher.save_pretrained(tmp_path / "teacher")
    models = {"teacher": tmp_path / "teacher", "student": tiny(), "tokenizer": tiny()}
    out = run(promptkd, tmp_path / "run", **models, train=rows, steps=3, eval_every=0)
    first = metrics(out)[0]["base_kl"]
    far = spread == 0.5
    assert first > 0.5 if far else first < 0.05
    assert capsys.readouterr().err.count(f"moves the teacher far: base_kl is {first:.2f}. Try") == far
