"""The model reads what the user meant: a chat template, every column or its name, and no choice between two readings.

The rows are model-written.
"""

import csv
import json

import pytest
from chats import chat, save_model, shown, tokenizer, tokens
from helpers import run, write_rows
from loading import examples, load_data, read

import common
import sft

TURN = "<|user|>Where is Oslo?<|end|><|assistant|>⟦Norway<|end|>⟧"


def load(tmp_path, rows, **flags):
    return load_data(tmp_path, train=(write_rows(tmp_path / "rows.jsonl", rows),), eval_every=0, **flags).train


def write_table(path, *rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return str(path)


# --- The chat template ---


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"instruction": "Where is Oslo?", "output": "Norway"}, {}),
        ({"prompt": "Where is Oslo?", "completion": "Norway"}, {}),
        ({"source": "Where is Oslo?", "target": "Norway"}, {}),
        ({"city": "Oslo", "country": "Norway"}, {"template": "Where is {city}?", "target": "{country}"}),
        ({"prompt": "<|user|>Where is Oslo?<|end|><|assistant|>", "completion": "Norway"}, {}),
    ],
)
def test_a_chat_model_reads_any_prompt_as_one_users_turn(row, flags):
    model = tokens("plain", **flags)
    turns = chat("Where is Oslo?", "Norway")["messages"]
    assert shown(model, row) == TURN
    assert TURN.replace("⟦", "").replace("⟧", "") == model.tokenizer.apply_chat_template(turns, tokenize=False)


def test_raw_text_is_asked_for_by_one_flag():
    assert shown(tokens("plain", raw=True), {"prompt": "Sky:", "completion": " blue"}) == "Sky:⟦ blue</s>⟧"
    assert shown(tokens("plain", raw=True, template="{a}:", target="{b}"), {"a": "x", "b": "y"}) == "x:⟦y</s>⟧"


@pytest.mark.parametrize("name", ["prompt", "instruction", "question"])
def test_system_goes_before_every_row(name):
    row = {name: "Where is Oslo?", "response": "Norway"}
    assert shown(tokens("plain", system="Be brief."), row) == "<|system|>Be brief.<|end|>" + TURN
    assert "Be brief." in shown(tokens(system="Be brief."), row)


def test_a_model_that_was_saved_with_a_format_string_gets_it_once(tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": "Sky", "a": "blue"}])
    flags = {"train": rows, "template": "Q: {q} A:", "target": " {a}", "steps": 1, "max_prompt_length": 99}
    first = run(sft, tmp_path / "first", model=save_model(tmp_path / "base", tokenizer()), **flags)
    run(sft, tmp_path / "second", model=first / "final", **flags)
    assert capsys.readouterr().out.count("\n  Q: Sky A:⟦ blue</s>⟧") == 2


# --- Columns ---

PASSAGE = "The harbour froze in the winter of that year, and no ship could leave before the spring came, number {}."


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (lambda n: {"A": "red", "B": "green", "C": "blue", "D": "grey", "answer": "ABCD"[n % 4]}, "a, b, c, d"),
        (lambda n: {"first": "red", "second": "green", "answer": ["red", "green"][n % 2]}, "first, second"),
        (lambda n: {"alternatives": ["red", "green"], "answer": n % 2}, "alternatives"),
        (lambda n: {"document": PASSAGE.format(n), "answer": "ice"}, "document"),
        (lambda n: {"zzz": PASSAGE.format(n), "answer": "ice"}, "zzz"),
        (
            lambda n: {"schema": f"CREATE TABLE ships (id INT, name TEXT, port_{n} TEXT)", "answer": "SELECT 1"},
            "schema",
        ),
    ],
)
def test_a_part_of_the_task_that_would_go_unread_is_refused_by_name(tmp_path, more, named):
    rows = [{"question": f"Which is number {n}?"} | more(n) for n in range(12)]
    with pytest.raises(common.Mistake, match=f"would not get {named}, .*--template"):
        load(tmp_path, rows)
    template = " ".join(f"{{{name}}}" for name in ["question", *named.split(", ")])
    assert len(load(tmp_path, rows, template=template)) == 12


def test_so_are_options_whose_key_is_unread_too(tmp_path):
    rows = [{"question": f"Which is number {n}?", "choices": ["red", "green"], "key": "AB"[n % 2]} for n in range(12)]
    with pytest.raises(common.Mistake, match="would not get choices"):
        load_data(tmp_path, test=(write_rows(tmp_path / "rows.jsonl", rows),))


def test_ids_dates_links_and_scores_pass_and_one_line_says_where_each_column_went(tmp_path, capsys):
    more = {"created": "2024-05-01 10:00:00", "url": "https://example.org/a/long/path/to/the/page", "stars": 4.5}
    rows = [{"id": f"3f2a-{n:030}", "question": f"Why {n}?", "answer": f"As {n} is so."} | more for n in range(12)]
    assert len(load(tmp_path, rows)) == 12
    unread = ", ".join(f"{name} → unread" for name in ("id", *more))
    assert f"train columns: question → prompt, answer → answer, {unread}\n" in capsys.readouterr().out


def test_another_worked_answer_or_the_same_words_again_are_no_part_of_the_task(tmp_path):
    more = {"other_try": r"Half of it is what we seek, so it is $\boxed{4}$.", "again": "HALVE: 8. Halve 8! Halve 8?"}
    assert len(load(tmp_path, [{"question": "Halve 8.", "answer": "4"} | more])) == 1


def test_texts_with_classes_are_not_trained_as_plain_text(tmp_path):
    rows = [{"text": f"Where is card {n}?", "intent": ["lost", "late"][n % 2]} for n in range(12)]
    with pytest.raises(common.Mistake, match="--columns prompt=text output=intent"):
        load(tmp_path, rows)


# --- Two readings ---


def test_a_false_label_is_the_users_to_explain(tmp_path, capsys):
    rows = [{"prompt": f"Is {n} odd?", "completion": ["no", "yes"][n % 2], "label": n % 2 == 1} for n in range(10)]
    with pytest.raises(common.Mistake, match="--false-label drop.*--false-label keep"):
        load(tmp_path, rows)
    assert len(load(tmp_path, rows, false_label="keep")) == 10
    assert len(load(tmp_path, rows, false_label="drop")) == 5
    assert "train keeps 50% of its rows, 5 of 10" in capsys.readouterr().out


def test_several_answers_in_a_training_row_are_the_users_to_explain(tmp_path):
    names = ["Ann", "Bob", "Cy"]
    table = write_table(tmp_path / "rows.csv", ["prompt", "output"], ["Who?", str(names)])
    for path in (write_rows(tmp_path / "rows.jsonl", [{"prompt": "Who?", "output": names}]), table):
        with pytest.raises(common.Mistake, match="--answer-list references.*--answer-list json"):
            load_data(tmp_path, train=(path,))
        assert load_data(tmp_path, train=(path,), answer_list="references").train[0].references == names
        whole = str(names) if path == table else json.dumps(names)
        assert load_data(tmp_path, train=(path,), answer_list="json").train[0].references == [whole]
        assert load_data(tmp_path, test=(path,)).tests["rows"][0].references == names


def test_so_is_a_cell_that_may_be_a_list_of_one(tmp_path):
    with pytest.raises(common.Mistake, match="line 3: the answer is a list"):
        load_data(tmp_path, train=(write_table(tmp_path / "a.csv", ["prompt", "output"], ["a", "y"], ["b", "['x']"]),))


def test_a_cell_is_parsed_only_where_a_list_is_needed(tmp_path):
    table = write_table(tmp_path / "rows.csv", ["choices", "output"], ['["blue",  "red"]', '{"a":1}'])
    (picked,), (whole,) = (
        examples(load_data(tmp_path, train=(table,), template=text).train) for text in ("{choices[0]}", "{choices}")
    )
    assert (picked.text, whole.text, whole.references) == ("blue", '["blue",  "red"]', ['{"a":1}'])


@pytest.mark.parametrize(
    "rows",
    [
        [["text", "act", "reply_act"], ["Where is it?", "question", "answer"], ["Here.", "inform", "none"]],
        [["prompt", "output"], ["Make a table.", "Here:\n| Problem | Solution | Source |\n| a | b | c |"]],
    ],
)
def test_the_header_is_the_first_line_that_can_be_one(tmp_path, rows):
    expected = [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]
    assert read(write_table(tmp_path / "clean.csv", *rows)) == expected
    assert read(write_table(tmp_path / "titled.csv", ["Export of the text"], [], *rows)) == expected


def test_the_space_before_a_label_stays():
    model = tokens(template="{q}", target=" {intent}", labels=("question", "ideas"))
    assert shown(model, {"q": "Kind:", "intent": "ideas"}) == "Kind:⟦ ideas</s>⟧"


def test_the_limit_on_a_row_counts_characters_and_not_their_escapes(tmp_path):
    assert read(write_rows(tmp_path / "rows.jsonl", [{"text": "雨" * 700_000}])) == [{"text": "雨" * 700_000}]


def test_an_empty_turn_of_the_user_is_refused(tmp_path):
    with pytest.raises(common.Mistake, match="line 1: a user's turn is empty"):
        load(tmp_path, [chat(" ", "Hello")])


@pytest.mark.parametrize("name", ["rationale", "solution"])
def test_reasoning_is_trained_in_every_row_or_in_none(tmp_path, name):
    answers = ["Yes", "It depends.\n#### Details\n" + "It may be. " * 9 + "Perhaps"]
    rows = [{"question": f"Is it {n}?", "answer": answers[n % 2], name: "Because."} for n in range(6)]
    with pytest.raises(common.Mistake, match=f"answer_value=answer.*unused={name}"):
        load(tmp_path, rows)
    for columns, start in (("answer_value=answer", "Because." + common.COT_MARKER), (f"unused={name}", "")):
        split = load(tmp_path, rows, columns=(columns,))
        trained = [tokens().decode(split[n].answer) for n in range(6)]
        assert trained == [start + row["answer"] for row in rows]


def test_the_flags_for_mixed_reasoning_have_the_files_own_names(tmp_path):
    rows = [{"question": f"Is it {n}?", "a": "Yes" * (1 + 40 * n), "why": "Because."} for n in range(2)]
    with pytest.raises(common.Mistake, match="answer_value=a\\b.*unused=why"):
        load(tmp_path, rows, columns=("answer=a", "rationale=why"))


@pytest.mark.parametrize("other", [chat("Hi", "Hey"), {"question": "So?", "answer": "No", "solution": "Thus."}])
def test_reasoning_that_is_unread_for_another_cause_is_not_refused(tmp_path, other):
    rows = [row | {"rationale": "As."} for row in ({"question": "Is it?", "answer": "Yes"}, other)]
    assert len(load(tmp_path, rows)) == 2


@pytest.mark.parametrize(("parse_cells", "prompt"), [(False, "['One.', 'Two.']"), (True, "One. Two.")])
def test_a_list_in_a_prompts_cell_is_text_unless_asked_for(tmp_path, parse_cells, prompt):
    table = write_table(tmp_path / "rows.csv", ["source", "target"], [["One.", "Two."], "Both"])
    assert load_data(tmp_path, train=(table,), eval_every=0, parse_cells=parse_cells).train[0].text == prompt
