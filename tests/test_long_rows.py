"""One long row costs only itself, and is known before step 1."""

import os
import resource
import signal

import pytest
from helpers import metrics, random_rows, run, write_rows
from loading import examples, load_data, numbered_rows
from processes import finish, spawn

import common
import sft

ROOMY = {"max_prompt_length": None, "max_new_tokens": None}


def cap_memory(gib):
    resource.setrlimit(resource.RLIMIT_DATA, (gib * 2**30, gib * 2**30))


def with_a_long_row(path, tokens, count=20):
    rows = random_rows(count)
    rows[1]["prompt"] = "a " * tokens
    return write_rows(path, rows)


def test_one_long_reference_sets_no_other_rows_limit(tmp_path):
    rows = [{"prompt": str(n), "output": "o " * (1000 if n == 3 else 10)} for n in range(16)]
    test = load_data(tmp_path, test=(write_rows(tmp_path / "a.jsonl", rows),)).tests["a"]
    assert [example.limit for example in examples(test)] == [84] * 3 + [4002] + [84] * 12


def test_a_long_prompt_is_decoded_apart_and_changes_no_answer(tiny, tmp_path):
    model = common.Model(tiny("bloom"), sft.Args(model="", dtype="fp32", temperature=0.0, max_new_tokens=4))
    model.load()
    prompts = [common.Example([3 + n] * (2000 if n == 2 else 5), [], place=n) for n in range(6)]
    assert [len(wave) for wave, _ in model.decoders(prompts, 4)] == [2, 1, 3]
    alone = [sft.sample(model, [prompt], (0, 0), model.args)[0] for prompt in prompts]
    assert sft.sample(model, prompts, (0, 0), model.args) == alone


@pytest.mark.slow
@pytest.mark.parametrize(("script", "family"), [("sft", "bloom"), ("seq2seq_ft", "t5")])
def test_a_row_that_cannot_fit_is_refused_before_step_1_and_the_advice_works(tiny, tmp_path, script, family):
    flags = ROOMY | {"model": tiny(family), "train": with_a_long_row(tmp_path / "a.jsonl", 100_000), "epochs": 1}
    ended = spawn(script, tmp_path / "run", fault=(cap_memory, 4), **flags)
    assert ended.statuses == [2] and "row 2 of train has 100,0" in ended.err and "step 1" not in ended.out
    finish(script, tmp_path / "run", fault=(cap_memory, 4), **flags | {"max_prompt_length": 100})
    assert len(metrics(tmp_path / "run")) == 5


def test_check_plans_for_the_longest_row_and_fails_if_that_will_not_fit(tiny, tmp_path, capsys):
    train = with_a_long_row(tmp_path / "a.jsonl", 120_000, count=5001)
    with pytest.raises(SystemExit) as ended:
        run(sft, tmp_path / "run", model=tiny("bloom"), train=train, check=True, eval_every=0, **ROOMY)
    out = capsys.readouterr().out
    assert ended.value.code == 1 and "up to 120,0" in out and "won't fit" in out


def interrupt_tokenising():
    encode = common.Encoder.__call__

    def interrupting(self, row, *others):
        if row["prompt"] == "1500":
            os.killpg(0, signal.SIGINT)  # as a terminal does, to the workers too
        return encode(self, row, *others)

    os.setpgid(0, 0)
    common.Encoder.__call__ = interrupting


@pytest.mark.slow
def test_ctrl_c_during_tokenising_gives_one_line(tiny, tmp_path):
    train = write_rows(tmp_path / "a.jsonl", numbered_rows(20_000))
    ended = spawn("sft", tmp_path / "run", fault=(interrupt_tokenising,), model=tiny(), train=train, eval_every=0)
    assert ended.statuses == [130] and "Traceback" not in ended.err and "Stopped on SIGINT" in ended.out
