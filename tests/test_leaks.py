"""No score is of prompts that a model was trained on, within a run or across runs. The rows are model-written."""

from functools import partial
from pathlib import Path

import pytest
from chats import chat, tokens, with_loss
from helpers import metrics, random_rows, read_lines, results, run, write_rows
from loading import examples, load_data, numbered_rows, texts

import common
import kd
import sft
from _common.data import leaks
from _common.data.batch import marked_text
from examples import cut, report


def files(folder, train, test):
    return {name: (write_rows(folder / f"{name}.jsonl", rows),) for name, rows in (("train", train), ("test", test))}


# --- Within a run ---


def test_a_prompt_that_is_tested_costs_its_own_reply_and_no_other(tmp_path):
    chats = [chat("Hi", "Hello", f"What is {n}?", f"It is {n}.") for n in range(30)] + [chat("Hi", "Hey")]
    train = load_data(tmp_path, words="plain", eval_every=0, **files(tmp_path, chats, [chat("Hi", "Yo")])).train
    learnt = [with_loss(marked_text(example, tokens("plain").tokenizer)) for example in examples(train)]
    assert learnt == [[f"It is {n}.<|end|>"] for n in range(30)]


def test_a_held_out_greeting_costs_no_conversation(tmp_path):
    chats = [chat("Hi", "Hello", f"What is {n}?", f"It is {n}.") for n in range(9)] + [chat("Hi", "Hey")]
    data = load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", chats),))
    assert sum(example.references != ["Hey"] for example in examples(data.train) + examples(data.dev)) == 9


def test_rows_that_share_only_a_part_of_the_prompt_or_an_unread_field_are_no_leak(tmp_path):
    rows = [{"query": "Summarise.", "document": f"Day {n} was fine.", "output": "Fine"} for n in range(25)]
    data = load_data(tmp_path, template="{document} {query}", eval_every=0, **files(tmp_path, rows[:20], rows[20:]))
    assert len(data.train) == 20
    rows = [{"text": f"Day {n} was fine.", "prompt": "Write."} for n in range(25)]
    assert len(load_data(tmp_path, eval_every=0, **files(tmp_path, rows[:20], rows[20:])).train) == 20


@pytest.mark.parametrize(
    "tested",
    [
        {"prompt": "WHERE is  Oslo", "output": "x"},
        {"instruction": "Where is Oslo ?!", "output": "x"},
        {"prompt": "Where is Oslo?", "output": "x", "id": 7},
        chat("Where is Oslo?", "Norway", "And Bern?", "Switzerland"),
    ],
)
def test_the_same_prompt_up_to_case_spacing_and_closing_punctuation_is_a_leak(tmp_path, tested):
    rows = [{"prompt": text, "output": "o", "id": 1} for text in ("Where is Oslo?", "Where is Oslo 2?")]
    assert texts(load_data(tmp_path, **files(tmp_path, rows, [tested])).train) == ["Where is Oslo 2?"]


def test_a_teacher_and_a_student_with_other_format_strings_hold_out_the_same_rows(tmp_path):
    rows = [{"doc": f"Page {n % 7}", "q": f"Why {n}?", "output": "o", "id": n} for n in range(200)]
    load = partial(load_data, tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),))
    teachers, students = ([e.columns["id"] for e in examples(load(template=text).dev)] for text in ("{doc} {q}", "{q}"))
    assert teachers == students and len(teachers) == 10


def test_a_test_named_dev_keeps_the_held_out_results_and_one_that_picks_best_is_marked(tiny, tmp_path):
    rows = random_rows(25)
    train, dev = write_rows(tmp_path / "train.jsonl", rows[:20]), write_rows(tmp_path / "dev.jsonl", rows[20:])
    found = results(run(sft, tmp_path / "held", model=tiny(), train=train, test=dev, steps=1))
    assert (found["dev"]["count"], found[f"{tmp_path.name}_dev"]["count"]) == (1, 5)
    found = results(run(sft, tmp_path / "both", model=tiny(), train=train, dev=dev, test=dev, steps=1))
    assert found[f"{tmp_path.name}_dev"]["picked_on"] == 1


def test_a_file_that_is_rewritten_while_it_is_read_is_refused(tmp_path, monkeypatch):
    given = files(tmp_path, numbered_rows(20), numbered_rows(5))
    settle = leaks.settle

    def rewriting(*arguments):
        write_rows(Path(given["train"][0]), numbered_rows(21)[::-1])
        return settle(*arguments)

    with monkeypatch.context() as patch, pytest.raises(common.Mistake, match="changed while it was being read"):
        patch.setattr(leaks, "settle", rewriting)
        load_data(tmp_path, eval_every=0, **given)
    assert sorted(map(int, texts(load_data(tmp_path, eval_every=0, **given).train))) == list(range(5, 21))


# --- Across runs ---

ROWS = random_rows(14)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """On the first 8 rows."""
    folder = tmp_path_factory.mktemp("trained")
    return run(sft, folder / "run", model=tiny(), train=write_rows(folder / "all.jsonl", ROWS[:8]), steps=1) / "final"


def prompts_tested(out):
    return [row["prompt"] for row in read_lines(out / "predictions/part.jsonl")]


def test_what_a_source_or_a_teacher_was_trained_on_is_never_scored(trained, tiny, tmp_path):
    test, unseen = write_rows(tmp_path / "part.jsonl", ROWS[5:11]), [row["prompt"] for row in ROWS[8:11]]
    assert prompts_tested(run(sft, tmp_path / "again", model=trained, test=test)) == unseen
    other = write_rows(tmp_path / "other.jsonl", ROWS[11:])
    student = run(kd, tmp_path / "student", teacher=trained, student=tiny(seed=1), train=other, test=test, steps=1)
    assert prompts_tested(student) == unseen
    assert prompts_tested(run(sft, tmp_path / "later", model=student / "final", test=test)) == unseen
    copy = run(sft, tmp_path / "lr=0", model=trained, steps=0) / "final"
    assert prompts_tested(run(sft, tmp_path / "copied", model=copy, test=test)) == unseen
    cut.main(["--teacher", str(trained), "--layers", "1", "--out", str(tmp_path / "cut")])
    assert prompts_tested(run(sft, tmp_path / "pruned", model=tmp_path / "cut", test=test)) == unseen
    assert not [*trained.rglob("*.npz"), *(tmp_path / "cut").rglob("*.npz")]  # People publish those folders.


def test_a_test_that_was_all_trained_on_is_marked_and_gives_no_difference(trained, tiny, tmp_path, capsys):
    test = write_rows(tmp_path / "part.jsonl", ROWS[:6])
    runs = [run(sft, tmp_path / name, model=model, test=test) for name, model in (("a", tiny()), ("b", trained))]
    assert [metrics(out, split="part")[0].get("trained_on") for out in runs] == [None, 1]
    report.main([*map(str, runs), "--baseline", "a"])
    assert "training on these rows" in capsys.readouterr().out


def test_every_row_without_a_reference_gets_its_prediction(trained, tmp_path):
    prompts = [{"prompt": row["prompt"]} for row in ROWS[5:11]]
    out = run(sft, tmp_path / "run", model=trained, test=write_rows(tmp_path / "part.jsonl", prompts))
    assert len(prompts_tested(out)) == 6 and results(out)["part"]["trained_on"] == 1
