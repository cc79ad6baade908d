"""What is said of the rows at every start, and under --check."""

import re
from functools import partial

import pytest
from helpers import write_rows
from loading import load_data, numbered_rows

import common
from _common.data import describing


def lengthening_rows(count):
    """Row i has a prompt of i tokens, and an answer of 2 i + 1 with its end token."""
    return [{"prompt": "p" * i, "output": "oo" * i} for i in range(1, count + 1)]


def noting(notes):
    def encode(row, training, counter):
        counter.update(notes)
        return [common.Example([1], [2])]

    return lambda model, args: encode


@pytest.mark.parametrize(("kept", "percent"), [(10_000, "100"), (9999, "99.9"), (9000, "90"), (8999, "89.9")])
def test_the_share_of_answer_tokens_is_a_warning_under_90_percent(tiny, tmp_path, capsys, kept, percent):
    notes = {
        "answer tokens": 10_000,
        "answer tokens kept": kept,
        "answer tokens lost to --max-new-tokens": 10_000 - kept,
    }
    load_data(tiny, tmp_path, noting(notes), train=(write_rows(tmp_path / "a.jsonl", numbered_rows(1)),))
    out, err = capsys.readouterr()
    assert f"train keeps {percent}% of its answer tokens" in (err if kept < 9000 else out)
    assert ("1,001 are lost to --max-new-tokens" in err) == (kept < 9000)


def test_an_unread_field_is_named_once_for_all_rows_and_splits(tiny, tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", numbered_rows(3))
    load_data(tiny, tmp_path, noting({"unread field rationale": 1}), train=(path,), dev=path)
    out, err = capsys.readouterr()
    assert err.count("'rationale'") == 1 and "rationale" not in out


def test_the_encoders_own_counts_reach_the_warnings(tiny, tmp_path, capsys):
    rows = [{"prompt": "p", "output": "o" * 9, "rejected": "r"}, {"prompt": "p" * 9, "output": "o" * 9}]
    load_data(tiny, tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),), max_prompt_length=5, max_new_tokens=4)
    err = capsys.readouterr().err
    assert "20% of its answer tokens, 4 of 20; 10 are lost to --max-prompt-length; 6 are lost to --max-new" in err
    assert err.count("'rejected'") == 1


def test_check_gives_lengths_before_cutting_and_budgets_that_keep_99_percent(tiny, tmp_path, capsys):
    flags = {"train": (write_rows(tmp_path / "a.jsonl", lengthening_rows(100)),), "eval_every": 0}
    load_data(tiny, tmp_path, check=True, max_prompt_length=10, max_new_tokens=15, **flags)
    out = capsys.readouterr().out
    assert re.search(r"prompt +50 +90 +99 +100\n +answer +101 +181 +199 +201\n", out)
    assert "--max-prompt-length 99 --max-new-tokens 199" in out
    assert "10 kept" in out and "90 dropped" in out and "3 with the answer cut" in out
    assert f"train has {sum(i + min(2 * i + 1, 15) for i in range(1, 11))} tokens" in out
    assert re.search(r"the longest \(row 10, 25 tokens.*\n +p{10}⟦o{15}⟧", out)
    assert re.search(r"the first \(row 1, 4 tokens.*\n +p⟦oo</s>⟧", out)
    assert len(load_data(tiny, tmp_path, max_prompt_length=99, max_new_tokens=199, **flags).train) == 99


def test_check_gives_the_budgets_even_if_no_row_is_left(tiny, tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "p" * 300, "output": "o"}])
    with pytest.raises(common.Mistake, match="no rows to use"):
        load_data(tiny, tmp_path, check=True, train=(path,))
    assert "--max-prompt-length 300 " in capsys.readouterr().out


def test_lengths_of_many_rows_come_from_all_over_the_file(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(describing, "_MEASURED_ROWS", 50)
    load_data(tiny, tmp_path, check=True, train=(write_rows(tmp_path / "a.jsonl", lengthening_rows(200)),))
    out = capsys.readouterr().out
    assert "50 of 200 rows" in out and 70 < int(re.search(r"  prompt +(\d+)", out)[1]) < 130


def test_a_long_example_is_shown_with_both_ends_and_its_marks(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(describing, "_SHOWN_CHARACTERS", 20)
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "A" + "p" * 200 + "Z", "output": "o"}])
    load_data(tiny, tmp_path, check=True, train=(path,))
    assert re.search(r" Ap{9} \[… 182 characters …\] p{9}Z⟦o</s>⟧", capsys.readouterr().out)


def test_check_counts_the_prompts_that_are_also_trained_on(tiny, tmp_path, capsys):
    train = write_rows(tmp_path / "a.jsonl", [*numbered_rows(5), {"prompt": "plumless", "output": "o"}])
    leaky = write_rows(tmp_path / "leaky.jsonl", [{"prompt": text} for text in ("x", "3", "3", "1")])
    clean = write_rows(tmp_path / "clean.jsonl", [{"prompt": "buckeroo"}])  # It has the CRC-32 of "plumless".
    load_data(tiny, tmp_path, check=True, train=(train,), test=(leaky, clean))
    out, err = capsys.readouterr()
    assert "2 of the 3 different prompts of leaky are also in --train, first in its row 2" in err
    assert "0 of the 1 different prompts of clean" in out


@pytest.mark.parametrize(("budget", "warns"), [(8, True), (9, False)])
def test_lost_prompts_are_a_warning_where_a_model_writes_the_answers(tiny, tmp_path, capsys, budget, warns):
    rows = write_rows(tmp_path / "a.jsonl", lengthening_rows(10))
    kind = partial(common.Encoder, needs_answer=False)
    load_data(tiny, tmp_path, kind, train=(rows,), max_prompt_length=budget)
    assert ("keeps only" in capsys.readouterr().err) == warns
