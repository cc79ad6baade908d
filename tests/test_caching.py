"""A restart tokenises again only if its examples could differ."""

import pytest
from helpers import write_rows
from loading import examples, load_data, numbered_rows

import common
from _common.data import arrow_cache


@pytest.fixture
def start(tiny, tmp_path, monkeypatch):
    """Load the data as a new process would. Returns the splits that were tokenised, and the training examples."""
    write_examples = caching.write_examples
    paths = [write_rows(tmp_path / f"{name}.jsonl", numbered_rows(count)) for count, name in enumerate("abc", 2)]

    def run(**flags):
        written = []

        def record(path, name, *more):
            written.append(name)
            return write_examples(path, name, *more)

        monkeypatch.setattr(caching, "write_examples", record)
        caching._open_tables.clear()
        data = load_data(tiny, tmp_path, train=tuple(paths[:1]), test=tuple(paths[1:]), **flags)
        return written, (examples(data.train), data.train.digest)

    return run


def test_a_restart_says_and_gives_the_same_without_tokenising(start, capsys):
    written, first = start()
    said = capsys.readouterr().out
    assert written == ["test", "test", "train"]
    assert start(eval_batch_size=3, parallel="fsdp") == ([], first)
    assert capsys.readouterr().out == said


@pytest.mark.parametrize(
    "flags",
    [
        {"max_new_tokens": 1},
        {"row_format": 1},
        {"template_date": "2020-01-01"},
        {"train_limit": 1},
        {"spell": {"start": True}},
        {"kind": lambda model, args: common.Encoder(model, args, needs_answer=False)},
    ],
)
def test_whatever_shapes_an_example_makes_a_new_file_in_place_of_the_old(start, tmp_path, flags):
    start()
    assert "train" in start(**flags)[0]
    assert len(list(tmp_path.glob("scratch/*.arrow"))) == 3


def test_a_tokenizer_that_was_edited_in_place(start):
    def edited(model, args):
        model.tokenizer.add_tokens(["o0"])
        return common.Encoder(model, args)

    start()
    assert "train" in start(kind=edited)[0]


def test_an_edited_file_is_read_again(start, tmp_path):
    start()
    write_rows(tmp_path / "a.jsonl", [{"prompt": "new", "output": "o"}])
    written, (found, _) = start()
    assert written == ["train"] and [example.text for example in found] == ["new"]


@pytest.mark.parametrize("suffix", ["arrow", "json"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"1", b"2").replace(b"0", b"1")])
def test_a_damaged_file_is_made_again(start, tmp_path, suffix, damage):
    _, first = start()
    (path,) = tmp_path.glob(f"scratch/train-*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert start() == (["train"], first)


def test_an_encoder_that_may_keep_state_always_sees_its_rows(start, tmp_path):
    class Own(common.Encoder):
        pass

    start(kind=Own)
    assert len(start(kind=Own)[0]) == len(list(tmp_path.glob("scratch/*"))) == 3


def test_a_bad_row_leaves_no_file(start, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "no answer"}])
    with pytest.raises(common.Mistake, match="needs an answer"):
        start()
    assert not list(tmp_path.glob("scratch/train*"))
