import copy
from collections import Counter

import pytest
import torch
from helpers import (
    SMALL,
    VOCABULARY,
    dense_adamw,
    dense_kl,
    dense_logits,
    examples_of,
    metrics,
    random_rows,
    read_lines,
    reference,
    run,
    write_rows,
)
from processes import assert_identical, finish
from teachers import GOLDEN, assert_golden, golden_logits, interrupt

import common
import kd
from examples.forks import context_kd

ROWS = [row | {"context": " ".join("klm" * (1 + 5 * i))} for i, row in enumerate(random_rows(4))]
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>{% endfor %}"
CHAT += "{% if add_generation_prompt %}[assistant]{% endif %}"


@pytest.fixture
def given(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    flags = {"student": tiny(), "train": rows, "teacher_template": "{context} {prompt}", "dropout": 0}
    return flags | {"max_teacher_prompt_length": 80, "steps": 3, "lr": 3e-3, "schedule": "constant"}


@pytest.mark.parametrize("name", [name for name in GOLDEN if name.startswith("context")])
def test_golden_losses(name):
    (s, t, labels), params = golden_logits(), GOLDEN[name]["params"]
    batch = common.Batch([common.Example([1] * (2 + 3 * i), ys[ys >= 0].tolist()) for i, ys in enumerate(labels)])
    counted = context_kd.past_opening(batch, params.get("skip", 0))
    args = context_kd.Args(student="", teacher_system="a", loss=GOLDEN[name]["loss"], kd_temperature=params.get("T", 1))
    losses = context_kd.objective(s[labels >= 0], t[labels >= 0], counted, args=args)["loss"]
    assert_golden(name, losses.sum() / counted.sum(), s)


@pytest.mark.parametrize(("family", "rate"), [("gpt2", 0), ("llama", 0.3), ("t5", 0)])
def test_whole_steps_against_a_dense_float64_reference(tiny, given, tmp_path, monkeypatch, family, rate):
    sampled, sample = [], context_kd.sample
    monkeypatch.setattr(context_kd, "sample", lambda *a: sampled.append(sample(*a)) or sampled[-1])
    given |= {"student": tiny(family), "no_shuffle": True, "micro_batch_size": 3, "ema_rate": rate, "skip_tokens": 1}
    out = run(context_kd, tmp_path / "run", **given)

    q = reference(tiny(family))
    p, optimizer = copy.deepcopy(q).requires_grad_(False), dense_adamw(q.parameters(), 3e-3)
    for record, answers in zip(metrics(out), sampled, strict=True):
        losses = []
        for row, example, answer in zip(ROWS, examples_of(ROWS, family == "t5"), answers, strict=True):
            context = [VOCABULARY.index(word) for word in row["context"].split()]
            t = dense_logits(p, [common.Example(context + example.prompt, answer)])
            losses.append(dense_kl(t, dense_logits(q, [common.Example(example.prompt, answer)]))[1:])
        loss = torch.cat(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)
        optimizer.step()
        for old, new in zip(p.parameters(), q.parameters(), strict=True):
            old.copy_((1 - rate) * old + rate * new.detach())
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)


def test_without_a_context_it_is_on_policy_kd(tiny, rows, tmp_path):
    flags = {"student": tiny(), "teacher": tiny(seed=1), "train": rows, "steps": 3, "lr": 1e-3, "loss": "reverse_kl"}
    flags |= {"eval_every": 0}
    ours = run(context_kd, tmp_path / "ours", max_teacher_prompt_length=16, **flags)
    assert metrics(ours, "loss") == pytest.approx(metrics(run(kd, tmp_path / "kd", on_policy=1, **flags), "loss"))


@pytest.mark.slow
def test_under_lora_one_copy_teaches_as_two_do(given, tmp_path, capsys):
    given |= {"tune": "lora", "lr": 0.05, "dev": given["train"], "best_metric": "divergence", "micro_batch_size": 3}
    one = run(context_kd, tmp_path / "one", **given)
    assert "frozen" not in capsys.readouterr().out
    two = run(context_kd, tmp_path / "two", teacher=given["student"], **given)
    assert "frozen" in capsys.readouterr().out
    for name, split in (("loss", "train"), ("divergence", "dev"), ("rougeL", "dev/teacher")):
        assert metrics(one, name, split) == pytest.approx(metrics(two, name, split), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["full", "lora"])
def test_a_moving_teacher_resumes_and_no_context_reaches_the_student(given, tmp_path, tune):
    unseen = write_rows(tmp_path / "unseen.jsonl", random_rows(2, seed=1))  # These have no context.
    given |= {"tune": tune, "ema_rate": 0.5, "save_every": 1, "dev": given["train"], "test": unseen}
    whole = run(context_kd, tmp_path / "whole", **given)
    interrupt(context_kd, tmp_path / "cut", 3, **given)
    assert_identical(run(context_kd, tmp_path / "cut", **given), whole)
    assert [line["prompt"] for line in read_lines(whole / "predictions/dev.jsonl")] == [row["prompt"] for row in ROWS]
    frozen = run(context_kd, tmp_path / "frozen", **given | {"ema_rate": 0})
    assert metrics(frozen, "loss")[1] != metrics(whole, "loss")[1]


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


EARLIER = [("user", "hi"), ("assistant", "yes")]


@pytest.mark.parametrize(
    ("row", "ours", "theirs"),
    [
        ({"instruction": "why"}, [("user", "why")], [("system", "{S}"), ("user", "DOC why")]),
        (
            {"messages": turns(("system", "own"), *EARLIER, ("user", "why"), ("assistant", "so"))},
            [("system", "own"), *EARLIER, ("user", "why")],
            [("system", "{S}\n\nown"), *EARLIER, ("user", "DOC why")],
        ),
    ],
)
def test_both_prompts_are_the_chat_templates_own(tiny, row, ours, theirs):
    flags = {"teacher_system": "{S}", "teacher_template": "{context} {prompt}", "max_prompt_length": 200}
    args = context_kd.Args(student="", **SMALL | flags)
    model, notes = common.Model(tiny(spell={"chat_template": CHAT}), args), Counter()
    (example,) = context_kd.ContextEncoder(model, args, False, teacher=model)(row | {"context": "DOC"}, True, notes)
    for ids, chat in ((example.prompt, ours), (context_kd.as_told(example).prompt, theirs)):
        assert ids == model.tokenizer.apply_chat_template(turns(*chat), add_generation_prompt=True)["input_ids"]
    assert not [note for note in notes if "unread" in note or "empty" in note]


def test_a_context_that_doesnt_arrive_is_refused_or_counted(tiny):
    args = context_kd.Args(student="", teacher_system="Be brief.", teacher_template="{context} {prompt}")
    row, notes = {"instruction": "why", "context": None}, Counter()
    model = common.Model(tiny(spell={"chat_template": CHAT}), args)
    context_kd.ContextEncoder(model, args, False, teacher=model)(row, True, notes)
    assert notes["with an empty field in the teacher's prompt"] == 1
    deaf = CHAT.replace("in messages", "in messages if m.role != 'system'")
    model = common.Model(tiny(spell={"chat_template": deaf}), args)
    with pytest.raises(common.Mistake, match="leaves --teacher-system out"):
        context_kd.ContextEncoder(model, args, False, teacher=model)(row, True, notes)


def test_a_field_that_the_teacher_reads_is_not_called_unread(given, tmp_path):
    rows = write_rows(tmp_path / "passages.jsonl", [{"prompt": "a", "passage": "b c", "choices": "c d"}])
    given |= {"train": rows, "steps": 1}
    with pytest.raises(common.Mistake, match="would not get choices"):
        run(context_kd, tmp_path / "run", **given | {"teacher_template": "{passage} {prompt}"})
    assert metrics(run(context_kd, tmp_path / "run", **given | {"teacher_template": "{passage} {choices} {prompt}"}))


def test_the_teacher_has_room_for_every_sampled_token(tiny, tmp_path):
    flags = {"student": tiny(max_position_embeddings=16), "teacher_template": "{hint} {prompt}", "eval_every": 0}
    flags |= {"max_prompt_length": None, "max_new_tokens": None, "steps": 1}
    rows = [{"prompt": "a", "hint": "b " * 12}] * 4
    out = run(context_kd, tmp_path / "run", train=write_rows(tmp_path / "a.jsonl", rows), **flags)
    assert 4 < metrics(out, "tokens")[0] <= 4 * 3
    rows = write_rows(tmp_path / "b.jsonl", [*rows, {"prompt": "a", "hint": "b " * 20}])
    with pytest.raises(common.Mistake, match="line 5: the teacher's prompt is over its context"):
        run(context_kd, tmp_path / "refused", train=rows, **flags)
    assert metrics(run(context_kd, tmp_path / "dropped", train=rows, max_teacher_prompt_length=14, **flags))


def test_check_shows_both_prompts_and_counts_those_too_long(given, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(context_kd, tmp_path / "run", check=True, **given | {"max_teacher_prompt_length": 30})
    said = capsys.readouterr().out
    assert "2 kept, 2 dropped for a teacher's prompt over" in said and f"'k l m {ROWS[0]['prompt']}'" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher_template": None}, "would know nothing more"),
        ({"teacher_template": "Be brief."}, "needs a field"),
        ({"teacher_template": "{"}, "for a brace"),
        ({"teacher_template": "{prompt:.20}"}, "--teacher-template gives {prompt} a format"),
        ({"teacher_template": "{prompt!r}"}, "--teacher-template gives {prompt} a format"),
        ({"teacher_template": "{hint}"}, "line 1: --teacher-template asks for {hint}"),
        ({"ema_rate": 0.1, "teacher": "other"}, "no --teacher"),
        ({"ema_rate": 1}, "from 0 to 0.5"),
        ({"skip_tokens": 8}, "no token carries loss"),
    ],
)
def test_mistakes(given, tmp_path, flags, message):
    with pytest.raises(common.Mistake, match=message):
        run(context_kd, tmp_path / "run", **given | flags)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "tune"), [("ddp", "lora"), ("fsdp", "lora"), ("fsdp", "full")])
def test_two_ranks_train_as_one_does(given, tmp_path, parallel, tune):
    given |= {"tune": tune, "ema_rate": 0.3, "dev": given["train"], "best_metric": "divergence", "batch_size": 3}
    one = run(context_kd, tmp_path / "one", **given)
    finish("examples.forks.context_kd", tmp_path / "two", 2, parallel=parallel, **given)
    for name, split in (("loss", "train"), ("grad_norm", "train"), ("divergence", "dev")):
        assert metrics(tmp_path / "two", name, split) == pytest.approx(metrics(one, name, split), rel=1e-3)
