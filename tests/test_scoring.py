"""A file has one metric, which means what it says, and a run acts on what it measures. The rows are model-written."""

import json
import random
import re
import shlex

import pytest
import torch
from chats import CASES, TEMPLATES, save_model, tokenizer
from helpers import dense_logits, examples_of, metrics, random_rows, read_lines, reference, results, run, write_rows
from sklearn.metrics import accuracy_score, f1_score

import common
import kd
import promptkd
import rank_ft
import seq2seq_ft
import sft
from _common.evaluation import latex
from examples.forks import opd

ROOMY = {"max_prompt_length": None, "max_new_tokens": None}


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("chatty"), tokenizer(TEMPLATES["plain"]))


def saying(answer):
    """In place of a script's `sample`. `answer(model, example, key)` is the text."""

    def sample(model, examples, key, args):
        return [[*model.tokenizer.encode(answer(model, e, key)), model.end_of_turn] for e in examples]

    return sample


SAYS = saying(lambda _, example, __: example.columns["says"])


@pytest.fixture
def scored(chatty, tmp_path, monkeypatch):
    """The metrics of a model that answers each row with its `says`."""

    def score(rows, sample=SAYS, **flags):
        monkeypatch.setattr(sft, "sample", sample)
        out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        test = write_rows(tmp_path / "rows.jsonl", rows)
        return results(run(sft, out, model=chatty, test=test, **ROOMY | flags))["rows"]

    return score


def rows_of(*pairs):
    return [{"prompt": f"Row {n}", "output": right, "says": said} for n, (right, said) in enumerate(pairs)]


# --- One metric for each file ---


@pytest.mark.parametrize(
    ("name", "accuracy"),
    [("expressions", 0), ("notation", 100), ("letters", 100), ("short_value", 100), ("boxed_solution", 100)]
    + [("chat_values", 100), ("verl_layout", 100), ("punctuation", 100)],
)
def test_final_values_in_each_notation_and_layout(scored, name, accuracy):
    assert scored(read_lines(CASES / f"scoring/{name}.jsonl"))["accuracy"] == accuracy


@pytest.mark.parametrize(("name", "reward"), [("expressions", 0), ("chat_values", 1), ("verl_layout", 1)])
def test_the_reward_is_judged_as_evaluation_is(chatty, tmp_path, monkeypatch, name, reward):
    monkeypatch.setattr(opd, "sample", SAYS)
    flags = {"train": CASES / f"scoring/{name}.jsonl", "steps": 1, "batch_size": 16, "reward_weight": 1}
    out = run(opd, tmp_path / "run", teacher=chatty, student=chatty, **ROOMY | flags)
    assert metrics(out, "reward") == [reward]


@pytest.mark.parametrize(
    ("said", "right", "score"),
    [("北京。", "北京", 100), ("“Oslo.”", "oslo", 100), ("C", "C++", 0), ("5", "-5", 0), ("314", "3.14", 0)]
    + [("x!=0", "x=0", 0), ("(a+b)*c", "a+b*c", 0)],
)
def test_exact_match_and_f1_share_one_normalisation(said, right, score):
    found = common.score_text(said, [right])
    assert found["exact_match"] == found["f1"] == score
    assert common.score_text("a - b", ["a + b"])["exact_match"] == 0


@pytest.mark.parametrize("classes", [("5", "-5"), ("👍", "👎"), ("spam", "not spam")])
def test_classes_are_judged_by_accuracy(scored, capsys, classes):
    found = scored(rows_of(*[(classes[n % 4 > 0], classes[0]) for n in range(12)]))
    assert (found["accuracy"], found["majority"]) == (25, 75)
    assert "has 2 classes, so its metric is accuracy" in (out := capsys.readouterr().out) and "rougeL" not in out


def test_json_is_compared_by_its_values(scored):
    right = '{"name": "Ann", "age": 30, "tags": [true]}'
    for said, accuracy in [
        (right[:-1], 0),
        ('{"tags":[true],"age":30,"name":"Ann"}', 100),
        (right.replace("true", "1"), 0),
    ]:
        found = scored(rows_of((right, said)))
        assert found["accuracy"] == found["exact_match"] == accuracy


def test_a_perfect_japanese_answer_has_bleu_100(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(seq2seq_ft, "sample", SAYS)
    test = write_rows(tmp_path / "rows.jsonl", rows_of(("あしたは雨がふります",) * 2))
    out = run(seq2seq_ft, tmp_path / "run", model=tiny("t5", spell={}), test=test, metrics="bleu", **ROOMY)
    assert results(out)["rows"]["bleu"] == pytest.approx(100)


def test_latex_without_its_judge_is_refused_with_the_line_to_install(scored, monkeypatch):
    monkeypatch.setattr("_common.data.splits.find_spec", lambda _: None)
    with pytest.raises(common.Mistake, match="pip install math-verify"):
        scored(read_lines(CASES / "scoring/notation.jsonl"))


@pytest.mark.slow
def test_a_models_latex_neither_runs_nor_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(latex, "_SECONDS", 2)
    assert not latex.same_latex(f"open('{tmp_path}/ran', 'w')", "x") and not (tmp_path / "ran").exists()
    assert not latex.same_latex("9^{9^{9^9}} + x", "x")
    monkeypatch.undo()
    assert latex.same_latex(r"\frac{2x + 2}{2}", "x + 1")


def test_pass_at_k_counts_a_row_that_any_seed_gets_right(scored):
    by_seed = saying(lambda _, example, key: "yes" if key[0] == example.place else "maybe")
    found = scored(rows_of(*[("yes", "")] * 4), by_seed, eval_seeds=[0, 1, 2])
    assert (found["accuracy"], found["pass@3"]) == (25, 75)


# --- The run acts on what it has measured ---

INTENTS = ["lost card", "late card", "refund"]
TICKETS = [{"id": n, "prompt": f"Ticket {n}", "output": INTENTS[n % 3]} for n in range(51)]


def test_a_teacher_that_cannot_do_the_task_is_refused_with_a_command_that_works(chatty, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ROOMY | {"teacher": chatty, "student": chatty, "train": write_rows(tmp_path / "rows.jsonl", TICKETS)}
    with pytest.raises(common.Mistake, match="the teacher can't do this task: its accuracy is 0.0") as refusal:
        run(kd, tmp_path / "run", steps=1, **flags)
    assert not (tmp_path / "run/checkpoints").exists()
    words = shlex.split(str(refusal.value).partition("python sft.py")[2])
    sft.main(common.parse_flags(sft.Args, [*words, "--steps", "1"]))
    assert (tmp_path / "runs/teacher/best/config.json").exists()
    for name, way in (("a", {"no_baselines": True}), ("b", {"best_metric": "divergence"})):
        assert len(metrics(run(kd, tmp_path / name, steps=1, **flags | way))) == 1


def test_the_starting_model_competes_for_best(tiny, rows, tmp_path, capsys):
    out = run(sft, tmp_path / "run", model=tiny(), train=rows, steps=1, lr=10, best_metric="loss")
    assert json.loads((out / "best/scores.json").read_text())["step"] == 0
    start, best = (reference(folder).state_dict() for folder in (tiny(), out / "best"))
    torch.testing.assert_close(best, start)
    assert "No step beat the untrained model" in capsys.readouterr().out


def test_one_labelled_row_among_the_held_out_prompts_does_not_pick_best(tiny, tmp_path, capsys):
    rows = random_rows(110)
    unlabelled = write_rows(tmp_path / "unlabelled.jsonl", [{"prompt": row["prompt"]} for row in rows[10:]])
    flags = {"train": [write_rows(tmp_path / "labelled.jsonl", rows[:10]), unlabelled], "on_policy": 1, "steps": 1}
    run(kd, tmp_path / "run", teacher=tiny(seed=1), student=tiny(), **flags)
    assert re.search(
        r"Most dev rows have no reference.*dev, step 1: loss [\d.]+, count 6", capsys.readouterr().out, re.S
    )


def test_seqkd_trains_on_the_teachers_whole_greedy_answers(tiny, tmp_path):
    rows = [row | {"completion": "a"} for row in random_rows(4)]
    teacher = tiny("llama", 1, max_position_embeddings=300)
    flags = {"train": write_rows(tmp_path / "rows.jsonl", rows), "seqkd": True, "steps": 1, "no_baselines": True}
    out = run(kd, tmp_path / "run", teacher=teacher, student=tiny(), **ROOMY | flags)
    model, words = reference(teacher, torch.float32), common.Tokens(teacher, teacher, common.Args())
    lengths = []
    for example, row in zip(examples_of(rows), read_lines(out / "seqkd.jsonl"), strict=True):
        ids = model.generate(torch.tensor([example.prompt]), max_length=300, do_sample=False)[0, len(example.prompt) :]
        assert row["output"] == words.decode(ids.tolist())
        lengths.append(len(ids))
    assert max(lengths) > 256


def test_seqkd_trains_no_answer_outside_the_labels(chatty, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kd, "sample", saying(lambda _, example, __: ["no", "yes", "perhaps"][example.place]))
    train = write_rows(tmp_path / "rows.jsonl", rows_of(("0", ""), ("1", ""), ("1", "")))
    flags = {"train": train, "seqkd": True, "labels": ["no", "yes"], "steps": 1}
    out = run(kd, tmp_path / "run", teacher=chatty, student=chatty, **ROOMY | flags)
    assert metrics(out, "tokens") == [len("no") + len("yes") + 2] and "2 of 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"temperature": 3}, "--temperature would do nothing.*--kd-temperature.*--eval-temperature"),
        ({"tune_size": 16}, "--tune-size would do nothing without --tune lora"),
        ({"beta": 0.9}, "--beta would do nothing without --loss jsd"),
        ({"seqkd": True, "loss": "reverse_kl"}, "--loss would do nothing without a --kd-ratio"),
        ({"chat_variables": "enable_thinkng=false"}, "enable_thinkng would do nothing"),
        ({"gpus": 8}, "--gpus would do nothing without --check"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(tiny, rows, tmp_path, flags, message):
    with pytest.raises(common.Mistake, match=message):
        run(kd, tmp_path / "run", teacher=tiny(seed=1), student=tiny(), train=rows, **flags)


def test_a_finished_run_refuses_another_save_dtype(tiny, rows, tmp_path):
    run(sft, tmp_path / "run", model=tiny(), train=rows, steps=1)
    with pytest.raises(common.Mistake, match="--save-dtype was auto, now fp16"):
        run(sft, tmp_path / "run", model=tiny(), train=rows, steps=1, save_dtype="fp16")


def test_a_method_meets_its_baseline_on_equal_terms(tiny, rows, tmp_path):
    scripts = (sft, kd, promptkd, rank_ft, seq2seq_ft)
    assert len({(script.Args.full_lr, script.Args.schedule, script.Args.warmup) for script in scripts}) == 1
    flags = {"train": rows, "steps": 3, "dropout": 0, "eval_every": 0}
    tuned = run(seq2seq_ft, tmp_path / "a", model=tiny("t5"), **flags)
    taught = run(kd, tmp_path / "b", teacher=tiny("t5", 1), student=tiny("t5"), kd_ratio=0, **flags)
    assert metrics(tuned, "lr") == metrics(taught, "lr")
    assert metrics(tuned, "loss") == pytest.approx(metrics(taught, "loss"), rel=1e-5)


# --- The scorecard ---


def test_the_scorecard_is_what_scikit_learn_makes_of_the_predictions(chatty, tmp_path, monkeypatch, capsys):
    def answer(model, example, _):
        chance = random.Random(example.text + str(model.trained))
        return example.references[0] if chance.random() < 0.6 else chance.choice([*INTENTS, "no idea"])

    monkeypatch.setattr(kd, "sample", saying(answer))
    given = {
        name: write_rows(tmp_path / f"{name}.jsonl", part)
        for name, part in (("train", TICKETS[:21]), ("test", TICKETS[21:-1]))
    }
    out = run(kd, tmp_path / "run", teacher=chatty, student=chatty, steps=1, **ROOMY | given)
    card, said = results(out)["scorecard"], {}
    for model, file in (("trained", "test"), ("teacher", "baselines/teacher-test")):
        rows = read_lines(out / f"predictions/{file}.jsonl")
        right, said[model] = [row["references"][0] for row in rows], [row["prediction"] for row in rows]
        assert [row["id"] for row in rows] == list(range(21, 50))
        assert card[f"{model}/accuracy"] == pytest.approx(100 * accuracy_score(right, said[model]))
        assert card[f"{model}/macro_f1"] == pytest.approx(
            100 * f1_score(right, said[model], labels=INTENTS, average="macro")
        )
        assert card[f"{model}/no_class"] == pytest.approx(100 * said[model].count("no idea") / 29)
        assert card[f"{model}/parameters"] == reference(chatty).num_parameters() and card[f"{model}/tokens_per_second"]
    assert card["agreement"] == pytest.approx(100 * accuracy_score(*said.values())) != 100
    assert card["majority"] == pytest.approx(100 * 10 / 29)
    assert re.search(r"test \(29 rows\) +teacher +untrained +trained\naccuracy", capsys.readouterr().out)


def test_with_only_prompts_it_gives_the_acceptance_rate_on_the_teachers_answers(tiny, tmp_path):
    rows = random_rows(6)
    prompts = [{"prompt": row["prompt"]} for row in rows]
    given = {
        name: write_rows(tmp_path / f"{name}.jsonl", part)
        for name, part in (("train", prompts[:3]), ("dev", prompts[3:]))
    }
    out = run(kd, tmp_path / "run", teacher=tiny(seed=1), student=tiny(), on_policy=1, steps=1, **given)
    teacher, answered = reference(tiny(seed=1)), []
    for example in examples_of(rows[3:]):
        ids = teacher.generate(torch.tensor([example.prompt]), max_new_tokens=8, do_sample=False)
        answered.append(example.with_answer(ids[0, len(example.prompt) :].tolist()))
    p, q = (dense_logits(model, answered).softmax(-1).detach() for model in (teacher, reference(tiny())))
    card = results(out)["scorecard"]
    assert card["untrained/acceptance"] == pytest.approx(100 * torch.minimum(p, q).sum(-1).mean().item(), rel=1e-4)
    assert card["untrained/top1_agreement"] == pytest.approx(
        100 * (p.argmax(-1) == q.argmax(-1)).double().mean().item()
    )
    assert card["untrained/divergence"] == pytest.approx((p * (p / q).log()).sum(-1).mean().item(), rel=1e-4)
