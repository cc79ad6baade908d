import itertools

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from helpers import (
    END,
    GOLDEN,
    VOCABULARY,
    assert_golden,
    dense_logits,
    examples_of,
    golden_batch,
    golden_inputs,
    labels_of,
    load,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    write_rows,
)

import common
import seq2seq_ft

EXAMPLES = examples_of(random_rows(5), seq2seq=True)


@pytest.mark.parametrize(("mean", "count"), [("token", 5), ("sample", 2)])
def test_golden(mean, count):
    logits, labels, answer, _ = golden_inputs()
    weights = seq2seq_ft.position_weights(golden_batch(), mean).cpu()
    total = seq2seq_ft.losses(logits["student_logits"][answer], labels[answer], weights)["loss"].sum()
    assert_golden(f"ce_{mean}_mean", total / count, logits)


@pytest.mark.parametrize("mean", ["token", "sample"])
@pytest.mark.parametrize("family", ["t5", "flan", "bart"])
def test_a_step_against_the_models_own_loss(tiny, tmp_path, family, mean):
    path = write_rows(tmp_path / "rows.jsonl", random_rows(5))
    given = {"batch_size": 5, "micro_batch_size": 2, "dropout": 0, "loss_mean": mean, "label_smoothing": 0.1}
    (record,) = metrics(run(seq2seq_ft, tmp_path / "run", model=tiny(family), train=path, steps=1, **given))
    model, groups = reference(tiny(family)), [EXAMPLES] if mean == "token" else [[e] for e in EXAMPLES]
    loss = sum(F.cross_entropy(dense_logits(model, g), labels_of(g), label_smoothing=0.1) for g in groups) / len(groups)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)


def log_probability(model, example, answer):
    logits = dense_logits(model, [example.with_answer(answer)])
    return -F.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_wide_beam_equals_exhaustive_search(tiny, family):
    folder = tiny(family, 3, tokenizer={"vocabulary": VOCABULARY[:8]})
    examples = [common.Example(prompt, []) for prompt in ([3, 0], [4, 4, 7, 0])]
    found = seq2seq_ft.beam_search(load(folder), examples, seq2seq_ft.Args(model="", beams=512, max_new_tokens=3))
    every = [[*body, END] for n in (0, 1) for body in itertools.product(range(1, 8), repeat=n)]
    every += [[*body, last] for body in itertools.product(range(1, 8), repeat=2) for last in range(8)]
    model = reference(folder)
    with torch.no_grad():
        assert found == [max(every, key=lambda a, e=e: log_probability(model, e, a) / len(a)) for e in examples]


@pytest.mark.parametrize(("family", "stop_ids", "beams"), [("t5", [0], 4), ("flan", [0, 7], 2), ("bart", [0, 5, 9], 3)])
def test_beam_search_gives_what_generate_does(tiny, family, stop_ids, beams):
    examples, lengths = examples_of(random_rows(12), seq2seq=True), set()
    for seed in (0, 1):
        model, theirs = load(tiny(family, seed)), reference(tiny(family, seed), torch.float32)
        model.stop_ids = stop_ids
        found = seq2seq_ft.beam_search(model, examples, seq2seq_ft.Args(model="", beams=beams, max_new_tokens=8))
        for example, answer in zip(examples, found, strict=True):
            options = {"num_beams": beams, "max_new_tokens": 8, "eos_token_id": stop_ids}
            assert answer == theirs.generate(torch.tensor([example.prompt]), **options)[0, 1:].tolist()
            lengths.add(len(answer))
    assert len(lengths) > 1 or family == "t5"


def test_classes_are_scored_among_the_labels(tiny, tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [{"p": row["prompt"], "label": i % 3} for i, row in enumerate(random_rows(5))]
    )
    given = {"model": tiny("bart"), "test": path, "steps": 0, "template": "{p}"}
    out = run(seq2seq_ft, tmp_path / "run", labels=["c", "a", "m"], **given)
    model = reference(tiny("bart"))
    chosen = [int(dense_logits(model, [example])[0, [5, 3, 15]].argmax()) for example in EXAMPLES]
    assert [line["prediction"] for line in read_lines(out / "predictions/rows.jsonl")] == ["cam"[i] for i in chosen]
    assert results(out)["rows"]["accuracy"] == 20 * sum(i % 3 == y for i, y in enumerate(chosen))
    for labels, message in ((["a b", "c"], "one token"), (["zebra", "c"], "one token"), (["a", "a"], "same token")):
        with pytest.raises(common.Mistake, match=message):
            run(seq2seq_ft, tmp_path / "refused", labels=labels, **given)


@pytest.mark.parametrize("name", ["char_overlap", "char_smoothed"])
def test_golden_character_scores(name):
    given = GOLDEN["metrics"][name]
    ours, theirs = (
        ["".join(chr(0x4E00 + ord(c)) for c in text) for text in given[k]] for k in ("predictions", "references")
    )
    found = {"bleu-4": seq2seq_ft.bleu(ours, [[text] for text in theirs])}
    found["f1"] = sum(common.score_text(a, [b])["f1"] for a, b in zip(ours, theirs, strict=True)) / len(ours)
    found |= {f"dist-{n}": seq2seq_ft.distinct(ours, n) for n in (3, 4)}
    expected = {key: given["values"][key] for key in found}
    expected["bleu-4"] = sacrebleu.corpus_bleu(ours, [theirs], tokenize="char").score  # CPM-2's own BLEU differs.
    assert found == pytest.approx(expected)


def test_metrics_reach_the_results(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(seq2seq_ft, "sample", lambda model, examples, *_: [[3, 4, 5, 6, 7, END] for _ in examples])
    references = [["a b c d f"], ["m", "a b c d e"]]
    path = write_rows(tmp_path / "rows.jsonl", [{"source": "a", "target": target} for target in references])
    wanted = ["rouge1", "rouge2", "bleu", "distinct", "equation"]
    scores = results(run(seq2seq_ft, tmp_path / "run", model=tiny("t5"), test=path, steps=0, metrics=wanted))["rows"]
    bleu = sacrebleu.corpus_bleu(["a b c d e"] * 2, [["a b c d f", "m"], [None, "a b c d e"]]).score
    expected = {"rouge1": 90, "rouge2": 87.5, "bleu": bleu, "distinct-2": 50, "equation": 50, "exact_match": 50}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_added_metrics_score_the_value_and_not_the_reasoning(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(common.Model, "decode", lambda *_: "Add them up.\nTherefore, the answer is: 1 + 2 + 3")
    path = write_rows(tmp_path / "rows.jsonl", [{"question": "a", "answer_value": "1 + 2 + 3"}])
    wanted = ["rouge1", "rouge2", "bleu", "equation"]
    scores = results(run(seq2seq_ft, tmp_path / "run", model=tiny("t5"), test=path, steps=0, metrics=wanted))["rows"]
    assert [scores[name] for name in ("accuracy", *wanted)] == pytest.approx([100] * 5)


@pytest.mark.parametrize(
    ("equation", "value"),
    [
        ("x=[3+2]*50%", 2.5),
        ("-2^2 + 1(1/2)", -2.5),
        ("6÷（1+2）", 2),
        ("1/0", None),
        ("9^9^9^9", None),
        ("__import__('os').getpid()", None),
        ("True+1", None),
        ("(" * 500 + "1" + ")" * 500, None),
        ("", None),
    ],
    ids=range(9),
)
def test_equations_are_parsed_never_run(equation, value):
    assert seq2seq_ft.equation_value(equation) == value
