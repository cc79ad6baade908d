"""The train, dev and test examples, and their order."""

from functools import partial

import pytest
from chats import chat, tokenizer
from helpers import write_rows
from loading import examples, load_data, numbered_rows, texts

import common


def test_the_held_out_slice_is_fixed_and_shares_no_prompt_with_training(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(i % 60), "output": str(i)} for i in range(120)])
    data = load_data(tmp_path, train=(path,))
    assert (len(data.train), len(data.dev)) == (114, 6) and not set(texts(data.train)) & set(texts(data.dev))
    assert texts(load_data(tmp_path, train=(path,), seed=5).dev) == texts(data.dev)
    assert load_data(tmp_path, train=(path,), eval_every=0).dev is None


def test_limits_names_and_the_sample(tmp_path, capsys):
    (tmp_path / "x").mkdir(), (tmp_path / "y").mkdir()
    names = ("x/t.jsonl", "y/t.jsonl", "y/u.v1.jsonl")
    paths = tuple(write_rows(tmp_path / name, numbered_rows(10, 10 * i)) for i, name in enumerate(names))
    data = load_data(tmp_path, train=paths[:1], test=paths, train_limit=0.3, eval_limit=2, eval_every=0)
    assert texts(data.train) == ["0", "1", "2"]
    assert {name: len(split) for name, split in data.tests.items()} == {"x_t": 2, "y_t": 2, "u.v1": 2}
    assert len(load_data(tmp_path, eval_every=0).train) == 40 and "bundled sample" in capsys.readouterr().out


def test_no_rows_left_stops_the_run(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "x" * 40, "output": "abc"}])
    with pytest.raises(common.Mistake, match="no rows to use: 0 kept, 1 dropped .* --max-prompt-length"):
        load_data(tmp_path, train=(path,), max_prompt_length=32)


def test_every_epoch_has_every_row_once_in_a_new_order():
    steps = [[i for _, i in common.step_indices(7, step, common.RunArgs(batch_size=4))] for step in (1, 2, 3, 4)]
    assert list(map(len, steps)) == [4, 3, 4, 3]
    assert sorted(steps[0] + steps[1]) == sorted(steps[2] + steps[3]) == list(range(7)) and steps[:2] != steps[2:]


@pytest.mark.parametrize(("limit", "train", "dev"), [(1e30, 95, 5), (0.5, 48, 3), (2, 2, 2)])
def test_limits_of_any_size(tmp_path, limit, train, dev):
    path = write_rows(tmp_path / "a.jsonl", numbered_rows(100))
    data = load_data(tmp_path, train=(path,), train_limit=limit, eval_limit=limit)
    assert (len(data.train), data.dev and len(data.dev)) == (train, dev)


def numbers(split):
    return {example.columns["id"] for example in examples(split)}


def test_the_held_out_rows_depend_on_the_file_alone(tmp_path):
    rows = [{"instruction": f"Say {i}." * (1 + i % 4), "output": "o" * (1 + i % 9), "id": i} for i in range(120)]
    train = (write_rows(tmp_path / "a.jsonl", rows),)
    held = numbers(load_data(tmp_path, train=train).dev)
    assert len(held) == 6
    for flags in (
        {"words": "plain"},
        {"words": tokenizer(merges=[("S", "a")], start=True), "seq2seq": True},
        {"template": "cot"},
        {"template": "Q: {instruction}", "target": "={output}"},
        {"template": "chat", "max_prompt_length": 40, "max_new_tokens": 2},
        {"train_limit": 20},
        {"kind": partial(common.Encoder, needs_answer=False)},
        {"train": (write_rows(tmp_path / "reversed.jsonl", rows[::-1]),)},
    ):
        data = load_data(tmp_path, **{"train": train} | flags)
        assert numbers(data.dev) == held and held.isdisjoint(numbers(data.train)), flags
    data = load_data(tmp_path, train=train, test=(write_rows(tmp_path / "test.jsonl", rows[:50]),))
    assert numbers(data.dev) == held - set(range(50)) != held  # No test prompt chooses best/, and none takes its place.
    assert held.isdisjoint(numbers(data.train))
    more = write_rows(tmp_path / "b.jsonl", [row | {"id": -1} for row in numbered_rows(200)])
    assert numbers(load_data(tmp_path, train=(more, *train)).dev) == held | {-1}


def test_prompts_of_dev_and_test_are_left_out_of_training_in_any_layout(tmp_path, capsys):
    rows = [{"instruction": text, "output": "o"} for text in ("a b", "c", "c", "plumless", "d")]
    dev = write_rows(tmp_path / "dev.jsonl", [chat("a  b\n", "other")])
    test = write_rows(tmp_path / "test.jsonl", [{"question": "c"}, {"prompt": "buckeroo"}])  # The CRC-32 of "plumless".
    data = load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),), dev=dev, test=(test,))
    assert [example.row["instruction"] for example in examples(data.train)] == ["plumless", "d"]
    assert (len(data.dev), len(data.tests["test"]), data.tests["test"].marks) == (1, 2, {})
    assert "2 kept, 3 left out since dev or test has the prompt" in capsys.readouterr().out


def test_one_instruction_with_another_input_is_another_prompt(tmp_path):
    train, test = ([{"instruction": "Sum up.", "input": text, "output": "o"}] for text in "ab")
    files = {name: (write_rows(tmp_path / f"{name}.jsonl", rows),) for name, rows in (("train", train), ("test", test))}
    assert len(load_data(tmp_path, **files).train) == 1


def test_the_very_same_file_for_both_is_taken_as_meant_but_a_copy_is_not(tmp_path):
    path, copy = (write_rows(tmp_path / name, numbered_rows(5)) for name in ("a.jsonl", "b.jsonl"))
    data = load_data(tmp_path, train=(path,), dev=path, test=(f"{tmp_path}/./a.jsonl",))
    assert len(data.train) == 5 and data.dev.marks["trained_on"] and data.tests["a"].marks["trained_on"]
    with pytest.raises(common.Mistake, match="0 kept, 5 left out since dev or test has the prompt"):
        load_data(tmp_path, train=(path,), test=(copy,))


def test_without_train_nothing_is_trained(tmp_path, capsys):
    dev, test = (write_rows(tmp_path / name, numbered_rows(3)) for name in ("a.jsonl", "b.jsonl"))
    data = load_data(tmp_path, dev=dev, test=(test,))
    assert (len(data.train), data.dev, list(data.tests)) == (0, None, ["dev", "b"])
    assert "bundled sample" not in capsys.readouterr().out
    with pytest.raises(common.Mistake, match="--steps 3 needs --train"):
        load_data(tmp_path, test=(test,), steps=3)


@pytest.mark.parametrize(
    ("rows", "flags", "limit"),
    [
        ([{"prompt": "p", "output": "o" * 5493}], {}, 2 * 5494),
        ([{"prompt": "p", "output": "o" * size} for size in [299] * 99 + [5000]], {}, 1200),
        (numbered_rows(1), {}, 256),
        ([{"prompt": "p"}], {}, 2048),
        ([chat("2 + 3?", answer=5)], {}, 2 * 901),
        ([{"prompt": "p", "output": "o" * 500}], {"max_new_tokens": 7}, 7),
    ],
)
def test_the_sampling_limit_follows_from_a_splits_own_references(tmp_path, rows, flags, limit):
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": "other", "output": "o" * 900}])
    split = load_data(tmp_path, train=(train,), test=(write_rows(tmp_path / "b.jsonl", rows),), **flags).tests["b"]
    assert split.limit == split[0].limit == limit


# --- Flags that would do nothing ---


ROW = {"prompt": "p", "q": "q", "score": 0.5, "output": "o"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"columns": ("input=typo",)}, "no row has the field 'typo'"),
        ({"columns": ("prompt=q", "input=q")}, "renames a field twice"),
        ({"columns": ("prompt=q", "prompt=score")}, "line 1: --columns gives two fields one name"),
        ({"template": "{q} {score:.2f}"}, r"--template gives \{score\} a format"),
        ({"train_limit": 1.5}, "must be a whole number of rows"),
        ({"target": "is {q!r}"}, r"--target gives \{q\} a format"),
    ],
)
def test_a_flag_that_would_be_ignored(tmp_path, flags, message):
    train = (write_rows(tmp_path / "a.jsonl", [ROW]),)
    with pytest.raises(common.Mistake, match=message):
        load_data(tmp_path, train=train, **flags)


def test_a_renamed_field_need_not_be_in_every_row_or_file(tmp_path):
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": "1", "output": "o"}, {"q": "2", "a": "o"}])
    test = write_rows(tmp_path / "b.jsonl", [{"q": "3"}])
    data = load_data(tmp_path, train=(train,), test=(test,), columns=("prompt=q", "output=a"))
    assert texts(data.train) + texts(data.tests["b"]) == ["1", "2", "3"]
