"""Default flags give the right experiment: one way to evaluate, and a base student that learns to stop."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import transformers
from helpers import (
    byte_tokenizer,
    dense_kl,
    dense_logits,
    examples_of,
    load,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    with_one_stop,
    write_rows,
)
from torch.testing import assert_close

import common
import kd
import promptkd
import sft
from examples.forks import context_kd, cross_tokenizer, distillm, minillm, opd, stored_kd

WHOLE = {"max_prompt_length": None, "max_new_tokens": None}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
COLOURS = [{"instruction": "Sky?", "output": "Blue."}, {"instruction": "Grass?", "output": "Green."}]


# --- Evaluation ---


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (1, 0)),
        ({"temperature": 1.0}, (1, 1)),
        ({"temperature": 0.7}, (0.7, 0.7)),
        ({"eval_seeds": (1, 2)}, (1, 1)),
        ({"top_p": 0.9}, (1, 1)),
        ({"temperature": 0.7, "eval_temperature": 0.0}, (0.7, 0)),
    ],
)
def test_evaluation_samples_only_when_asked(flags, expected):
    args = common.SamplingArgs(**flags)
    assert (args.temperature, args.eval_temperature) == expected


@pytest.mark.parametrize("script", [kd, promptkd, context_kd, cross_tokenizer, distillm, minillm, opd])
def test_every_script_gives_one_model_the_same_metrics(tiny, rows, tmp_path, script):
    model = tiny("llama", spell={})
    expected = results(run(sft, tmp_path / "sft", model=model, test=rows))["rows"]
    out = run(script, tmp_path / "other", teacher=tiny(seed=1, spell={}), student=model, test=rows)
    assert {name: results(out)["rows"][name] for name in expected} == pytest.approx(expected)
    tokenizer, first = byte_tokenizer(), read_lines(out / "predictions/rows.jsonl")[0]
    ids = tokenizer(first["prompt"], return_tensors="pt").input_ids
    greedy = reference(model).generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert first["prediction"] == tokenizer.decode(greedy, skip_special_tokens=True).strip()
    assert not list(out.rglob("*.safetensors")) and not metrics(out)  # Without --train, nothing is trained.


def test_each_row_is_sampled_up_to_its_own_limit_or_the_end_of_the_context(tiny):
    model = load(tiny(max_position_embeddings=12))
    model.stop_ids = [99]
    examples = [common.Example([3] * 9, []), common.Example([4], [], limit=5, place=1), common.Example([5] * 4, [])]
    args = sft.Args(model="", max_new_tokens=20)
    together = sft.sample(model, examples, (0, 0), args)
    assert list(map(len, together)) == [3, 5, 8]
    assert together[1] == sft.sample(model, examples[1:2], (0, 0), args)[0]


def test_a_repeated_example_gets_other_samples(tiny):
    (example,) = examples_of(random_rows(1))
    answers = sft.sample(load(tiny()), [example] * 6, (0, 0), sft.Args(model="", max_new_tokens=8))
    assert len(set(map(tuple, answers))) > 3


@pytest.mark.parametrize(
    ("kind", "flags", "expected"),
    [(sft, {}, 1e-4), (sft, {"tune": "lora"}, 1e-3), (sft, {"tune": "lora", "lr": 1e-4}, 1e-4), (promptkd, {}, 1e-4)],
)
def test_the_learning_rate_goes_by_the_mode_unless_it_is_given(kind, flags, expected):
    models = {"model": ""} if kind is sft else {"teacher": "", "student": ""}
    assert kind.Args(**models, **flags).lr == expected


# --- A base student under a chat teacher ---


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("colours") / "colours.jsonl", COLOURS)


@pytest.fixture(scope="module")
def chat_teacher(tiny, colours, tmp_path_factory):
    """It answers the two questions, and ends its replies with <eot>."""
    model = tiny("llama", seed=1, spell={"chat_template": TEMPLATE})
    flags = {"train": colours, "steps": 60, "lr": 1e-2, "save_every": 0}
    return str(run(sft, tmp_path_factory.mktemp("teacher") / "run", model=model, **flags | WHOLE) / "final")


def chats(folder):
    """The model's replies in plain transformers, and whether they all stopped."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), reference(folder)
    replies = []
    for row in COLOURS:
        chat = [{"role": "user", "content": row["instruction"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids
        reply = model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        replies.append(tokenizer.decode(reply[:-1]) if len(reply) < 20 else None)
    return replies


@pytest.mark.parametrize("flags", [{}, {"kd_ratio": 0}], ids=str)
def test_the_student_takes_its_teachers_template_and_stops(tiny, chat_teacher, colours, tmp_path, flags):
    flags = flags | {"train": colours, "steps": 60, "lr": 1e-2, "save_every": 0} | WHOLE
    out = run(kd, tmp_path / "run", teacher=chat_teacher, student=tiny("llama", spell={}), **flags)
    assert transformers.AutoTokenizer.from_pretrained(out / "final").chat_template == TEMPLATE
    assert chats(out / "final") == ["Blue.", "Green."]
    again = run(sft, tmp_path / "again", model=out / "final", test=colours, **WHOLE)
    assert results(again)["colours"]["loss"] < 0.1  # Its replies still end on the token that it has learnt.


@pytest.mark.slow
def test_a_student_without_a_teacher_takes_them_from_the_store(tiny, chat_teacher, colours, tmp_path):
    flags = {"student": tiny("llama", spell={}), "train": colours, "store": tmp_path / "store"} | WHOLE
    run(stored_kd, tmp_path / "first", teacher=chat_teacher, only_store=True, **flags)
    with pytest.raises(common.Mistake, match="can't learn to stop"):
        run(stored_kd, tmp_path / "refused", loss="reverse_kl", **flags)
    out = run(stored_kd, tmp_path / "run", steps=60, lr=1e-2, save_every=0, **flags)
    assert chats(out / "final") == ["Blue.", "Green."]


@pytest.fixture
def teacher_with_a_token_more(tiny, tmp_path):
    """Its replies end with token 259, which the student's tokenizer lacks."""
    folder = shutil.copytree(tiny("llama", seed=1, spell={}, vocab_size=260), tmp_path / "teacher")
    tokenizer = byte_tokenizer(TEMPLATE.replace("<eot>", "<|end|>"))
    tokenizer.add_tokens("<|end|>", special_tokens=True)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_stop_token_that_the_student_lacks_counts_for_its_own(tiny, teacher_with_a_token_more, colours, tmp_path):
    student = tiny("llama", spell={})
    out = run(kd, tmp_path / "run", teacher=teacher_with_a_token_more, student=student, train=colours, steps=1, **WHOLE)
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(x) for x in (out / "final", teacher_with_a_token_more))
    logits = []
    for folder, tokenizer, stop_ids in ((teacher_with_a_token_more, theirs, [0, 259]), (student, ours, [0])):
        examples = []
        for row in COLOURS:
            chat = [{"role": "user", "content": row["instruction"]}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
            examples.append(common.Example(prompt, [*ours.encode(row["output"]), 0]))
        logits.append(with_one_stop(dense_logits(reference(folder), examples), stop_ids))
    assert metrics(out, "loss") == pytest.approx([dense_kl(*logits).mean().item()], rel=1e-4)
    assert "### Instruction" in ours.chat_template
    assert json.loads((out / "final/generation_config.json").read_text())["eos_token_id"] in (0, [0])


@pytest.mark.parametrize("loss", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize("function", [common.chunked, common.per_position])
def test_several_stop_tokens_give_the_value_and_gradient_of_one(tiny, loss, function):
    folders = tiny(seed=1, tokenizer={"eos": "m"}), tiny("llama")
    teacher, student = load(folders[0], trained=False), load(folders[1])
    common.pair_models(teacher, student)
    examples, args = examples_of(random_rows(3)), kd.Args(teacher="", student="", loss=loss)
    batch = common.Batch(examples)
    value = function(lambda s, t: {"loss": kd.divergence(t, s, None, args)}, student(batch), teacher(batch))["loss"]
    value.sum().backward()

    p, q = map(reference, folders)
    t, s = (with_one_stop(dense_logits(model, examples), [0, 15]) for model in (p, q))
    m = ((t.softmax(-1) + s.softmax(-1)) / 2).log()
    expected = {
        "forward_kl": dense_kl(t, s),
        "reverse_kl": dense_kl(s, t),
        "jsd": (dense_kl(t, m) + dense_kl(s, m)) / 2,
    }
    expected[loss].sum().backward()
    assert value.sum().item() == pytest.approx(expected[loss].sum().item(), rel=1e-4)
    assert_close(student.weights["hf.lm_head.weight"].grad, q.lm_head.weight.grad.float(), atol=1e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def endless_student(tiny, tmp_path_factory):
    """It has learnt text with no stop token, and has never met <eot>."""
    folder = tmp_path_factory.mktemp("endless")
    rows = write_rows(folder / "text.jsonl", [{"text": "u:Sky?a:Blue.Green.u:Grass?a:", "unfinished": True}])
    flags = {"model": tiny("llama", spell={}), "train": rows, "steps": 60, "lr": 3e-2, "save_every": 0} | WHOLE
    return str(run(sft, folder / "run", **flags) / "final")


@pytest.mark.parametrize(
    ("script", "flags"),
    [(kd, {"loss": "reverse_kl", "on_policy": 1}), (promptkd, {}), (minillm, {}), (distillm, {}), (opd, {})],
)
def test_a_student_that_cannot_stop_is_refused(chat_teacher, endless_student, colours, tmp_path, script, flags):
    with pytest.raises(common.Mistake, match="can't learn to stop with this loss"):
        run(script, tmp_path / "run", teacher=chat_teacher, student=endless_student, train=colours, **flags | WHOLE)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_prompts_alone_under_a_format_string_are_checked_in_that_format(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"topic": "Sky", "style": "short"}])
    flags = {"teacher": tiny(spell={}, seed=1), "student": tiny(spell={}), "template": "{style} {topic}:"}
    assert metrics(run(promptkd, tmp_path / "run", train=rows, steps=1, **flags), "step") == [1]


def test_the_warm_up_that_the_refusal_gives_is_enough(chat_teacher, endless_student, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": row["instruction"], "output": row["output"]} for row in COLOURS])
    flags = {"teacher": chat_teacher, "train": rows, "columns": "instruction=q", "steps": 1} | WHOLE
    with pytest.raises(common.Mistake) as refusal:
        run(promptkd, "refused", student=endless_student, **flags)
    script, *words = str(refusal.value).splitlines()[-1].split()
    assert script == "kd.py"
    kd.main(common.parse_flags(kd.Args, [*words, "--lr", "0.01", "--steps", "40", "--save-every", "0"]))
    assert metrics(run(promptkd, "run", student=Path("runs/warm-up/final"), **flags), "hit_limit") == [0]


# --- What is trained and what is evaluated ---


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def test_a_wordy_teacher_has_room_for_a_long_conversation(tiny, tmp_path):
    wordy = TEMPLATE.replace("turn.role[0]", "turn.role * 2")
    teacher, student = (tiny(spell={"chat_template": t}, max_position_embeddings=200) for t in (wordy, TEMPLATE))
    flags = {"teacher": teacher, "student": student, "train": write_rows(tmp_path / "a.jsonl", [chat(*"ab" * 12)])}
    with pytest.raises(common.Mistake, match="the context of .* would cost"):
        run(kd, tmp_path / "refused", **flags | WHOLE)
    assert metrics(run(kd, tmp_path / "run", steps=1, max_prompt_length=200, max_new_tokens=None, **flags), "tokens")


def data_of(tiny, tmp_path, **flags):
    args = common.Args(**flags)
    model = common.Model(tiny(spell={}), args)
    return common.load_data(args, common.Encoder(model, args), tmp_path / "scratch"), model, args


def test_no_turn_of_a_conversation_trains_on_a_test_prompt(tiny, tmp_path):
    (tmp_path / "all").mkdir()
    write_rows(tmp_path / "all/a.jsonl", [chat("q", "a", "more", "b"), chat("other", "c")])
    test = write_rows(tmp_path / "all/b.jsonl", [chat("q", "a")])
    data, *_ = data_of(tiny, tmp_path, train=(f"{tmp_path}/all/*.jsonl",), test=(test,))
    assert [(e.references, e.learned) for e in data.train] == [(["b"], []), (["c"], [])] and not data.tests["b"].marks


def test_nor_does_an_exchange_in_its_history(tiny, tmp_path):
    rows = [{"instruction": "more", "output": "b", "history": [["q", "a"]]}, {"instruction": "more", "output": "c"}]
    test = write_rows(tmp_path / "b.jsonl", [{"instruction": "q", "output": "a"}])
    data, *_ = data_of(tiny, tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),), test=(test,))
    assert [(e.references, e.learned) for e in data.train] == [(["b"], []), (["c"], [])]


def test_no_longer_conversation_trains_on_a_held_out_prompt(tiny, tmp_path):
    short = [chat(f"q{i}", "a") | {"topic": i} for i in range(100)]
    long = [chat(f"q{i}", "a", "more", "b") | {"topic": i} for i in range(100)]
    data, *_ = data_of(tiny, tmp_path, train=(write_rows(tmp_path / "a.jsonl", short + long),))
    held = {example.columns["topic"] for example in data.dev if example.references == ["a"]}
    longer = [example for example in data.train if example.columns["topic"] in held]
    assert longer and all(example.references == ["b"] and not example.learned for example in longer)


def test_best_is_not_picked_on_test_prompts(tiny, tmp_path):
    rows = random_rows(60)
    train = (write_rows(tmp_path / "a.jsonl", rows),)
    first, *others = [example.text for example in data_of(tiny, tmp_path, train=train)[0].dev]
    test = (write_rows(tmp_path / "b.jsonl", [{"prompt": first, "completion": "a"}]),)
    assert [example.text for example in data_of(tiny, tmp_path, train=train, test=test)[0].dev] == others


def test_the_sampling_limit_truncates_no_rows_that_a_fork_reads_later(tiny, rows, tmp_path):
    _, model, args = data_of(tiny, tmp_path, train=(rows,))
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "p", "completion": "x" * 450}])
    split = common.load_split("test", [long], common.Encoder(model, args), args, tmp_path / "scratch")
    assert (args.max_new_tokens, len(split[0].answer), split.limit) == (256, 451, 902)


def test_a_fork_that_patches_a_script_gets_a_folder_of_its_own(tiny, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sys, "argv", ["mine.py", "--model", tiny(), "--train", rows, "--steps", "1", "--eval-every", "0"]
    )
    Path("mine.py").write_text("import common, sft\ncommon.launch(sft.main, sft.Args)\n")
    runpy.run_path("mine.py", run_name="__main__")
    assert [folder.name.partition("-")[0] for folder in Path("runs").iterdir()] == ["mine"]
