"""A teacher reads the prompt in its own template, and then the student's answer."""

import itertools
from dataclasses import replace

import pytest
import torch
from chats import CASES, TEMPLATES, case, chat, encode, save_model, tokenizer, tokens, with_reply
from helpers import dense_kl, dense_logits, metrics, reference, run

import common
import kd
from _common.data.batch import marked_text
from _common.data.teacher_template import TeacherPrompts


def retold(student, teacher, row):
    ours, theirs = tokens(student), tokens(teacher)
    return marked_text(TeacherPrompts(ours, theirs)(encode(ours, row)), ours.tokenizer).replace("\\n", "\n")


def test_the_prompt_is_the_teachers_generation_prompt():
    student, teacher = tokens("plain"), tokens("system")
    example = replace(encode(student, case("two_turns")), place=3).with_answer([7, 8])
    turns = case("two_turns")["messages"][:-1]
    expected = teacher.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    told = TeacherPrompts(student, teacher)(example)
    assert (told.prompt, told.answer, told.learned, told.place) == (expected, [7, 8], [], 3)


@torch.no_grad()
def own_logits(folder, words):
    turns = case("one_turn")["messages"][:1]
    prompt = words.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    logits = dense_logits(reference(folder), [common.Example(prompt, words.encode("Blue.<|end|>"))])
    stops = torch.isin(torch.arange(len(words)), torch.tensor(words.encode("</s><|end|>")))  # They count as one.
    return torch.cat([logits[:, ~stops], logits[:, stops].logsumexp(-1, keepdim=True)], -1)


def test_the_divergence_is_between_each_model_under_its_own_template(tmp_path):
    ours, theirs = tokenizer(TEMPLATES["plain"]), tokenizer(TEMPLATES["system"])
    student = save_model(tmp_path / "student", ours)
    teacher = save_model(tmp_path / "teacher", theirs, seed=1)
    flags = {"train": CASES / "one_turn.jsonl", "steps": 1, "eval_every": 0, "max_prompt_length": 40}
    (loss,) = metrics(run(kd, tmp_path / "run", student=student, teacher=teacher, **flags), "loss")
    s = own_logits(student, ours)
    assert loss == pytest.approx(dense_kl(own_logits(teacher, theirs), s).mean().item(), rel=1e-4)
    assert loss != pytest.approx(dense_kl(own_logits(teacher, ours), s).mean().item(), rel=1e-3)


def test_a_run_whose_teachers_template_was_edited_is_refused(tmp_path):
    models = {name: save_model(tmp_path / name, tokenizer(TEMPLATES["plain"])) for name in ("student", "teacher")}
    flags = models | {"train": CASES / "one_turn.jsonl", "steps": 1, "eval_every": 0, "max_prompt_length": 40}
    out = run(kd, tmp_path / "run", **flags)
    (out / "results.json").unlink()
    (tmp_path / "teacher/chat_template.jinja").write_text(TEMPLATES["system"])
    with pytest.raises(common.Mistake, match="learns from.*chat template"):
        run(kd, out, **flags)


def test_the_scored_tokens_line_up_between_any_two_templates():
    names = [None, "system", "thinks", "opens", "forgets", "channels", "open-ended", "no markers", "moves system"]
    models = [tokens(name) for name in names]
    row = chat("a", "b", "c", "wrong", "e", "f", "g", "h")
    row["messages"][3]["loss"] = False
    for student, teacher in itertools.permutations(models, 2):
        example = encode(student, row)
        told = TeacherPrompts(student, teacher)(example)
        assert told.text == encode(teacher, row).text
        assert common.Batch([told]).labels.tolist() == common.Batch([example]).labels.tolist()


def test_earlier_replies_are_in_the_students_tokens():
    expected = "user: a [over]\nassistant:⟦b<|end|>⟧\nuser: c [over]\nassistant:⟦d<|end|>⟧"
    assert retold("plain", "no markers", chat("a", "b", "c", "d")) == expected


@pytest.mark.parametrize(("student", "teacher"), [("thinks", "opens"), ("opens", "thinks"), ("opens", "forgets")])
def test_reasoning_is_opened_once(student, teacher):
    text = retold(student, teacher, case("think_in_content")).replace("⟦", "")
    assert "<|assistant|><think>\nTwo and" in text


def test_a_prompt_that_a_fork_has_changed_is_left_alone():
    student = tokens("plain")
    retell = TeacherPrompts(student, tokens("system"))
    example = encode(student, case("one_turn"))
    for changed in (replace(example, prompt=[5, *example.prompt]), replace(example, row={"messages": 3})):
        assert retell(changed) is changed
    assert retell(example).prompt != example.prompt


def test_a_shortened_prompt_is_retold_within_its_maximum_length():
    student = tokens("plain", max_prompt_length=30)
    told = TeacherPrompts(student, tokens("system"))(encode(student, chat("long " * 20, "b"), training=False))
    assert len(told.prompt) == 30
    assert student.tokenizer.decode(told.prompt).startswith("<|system|>Be good.")


def test_whether_two_models_differ():
    assert not TeacherPrompts(tokens("plain"), tokens("plain")).differs
    assert not TeacherPrompts(tokens(), tokens()).differs
    assert TeacherPrompts(tokens(), tokens(tokenizer(start=True))).differs


def test_a_row_that_turns_reasoning_off_does_so_for_both():
    switch = "<|assistant|><think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
    student, teacher = tokens(tokenizer(with_reply("{{ m.content }}<|end|>", cue=switch))), tokens("thinks")
    example = encode(student, case("thinking_by_row")).with_answer([])
    assert teacher.tokenizer.decode(TeacherPrompts(student, teacher)(example).prompt).endswith("</think>\n\n")
