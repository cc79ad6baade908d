"""kd.py on encoder-decoders, and --answer in both scripts that distil."""

from typing import get_args

import pytest
import torch
from helpers import dense_kl, examples_of, load, metrics, random_rows, read_lines, reference, results, run, write_rows
from teachers import assert_golden, golden_logits

import common
import kd
import promptkd
import seq2seq_ft

QUICK = {"steps": 1, "dropout": 0, "eval_every": 0, "save_every": 0, "batch_size": 11}


def test_golden_distilbart():
    s, t, labels = golden_logits()
    args, real = kd.Args(teacher="", student="", kd_temperature=2, kd_ratio=16 / 17), labels >= 0
    losses = kd.objective(s[real], labels[real], torch.ones(8), torch.zeros(8), t[real], args=args)["loss"]
    assert_golden("seq2seq_kd_total", 3.4 * losses.mean(), s)


@pytest.mark.parametrize(("teacher", "student"), [("flan", "t5"), ("bart", "bart")])
def test_a_padded_step_is_the_dense_kl_of_each_row_alone(tiny, rows, tmp_path, teacher, student):
    teacher, student = tiny(teacher, 1, vocab_size=24), tiny(student, vocab_size=20)
    (record,) = metrics(run(kd, tmp_path / "run", teacher=teacher, student=student, train=rows, **QUICK))
    p, q, losses = reference(teacher).requires_grad_(False), reference(student), []
    for example in examples_of(random_rows(11), seq2seq=True):
        inputs = {"input_ids": torch.tensor([example.prompt]), "labels": torch.tensor([example.answer])}
        losses.append(dense_kl(p(**inputs).logits[0, :, :16], q(**inputs).logits[0, :, :16]))
    loss = torch.cat(losses).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)  # the encoder's included
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)


def test_at_ratio_0_it_is_fine_tuning(tiny, rows, tmp_path):
    flags = QUICK | {"train": rows, "steps": 3, "lr": 1e-2, "schedule": "linear", "max_prompt_length": 5}
    ours = run(kd, tmp_path / "kd", teacher=tiny("t5", 1), student=tiny("t5"), kd_ratio=0, **flags)
    plain = run(seq2seq_ft, tmp_path / "plain", model=tiny("t5"), **flags)
    assert metrics(ours, "loss") == pytest.approx(metrics(plain, "loss"), rel=1e-5)


@pytest.mark.parametrize("loss", sorted(set(get_args(kd.Loss)) - {"nkd"}))  # which is not 0 at its best
def test_a_student_equal_to_its_teacher_has_no_loss_on_its_own_answers(tiny, rows, tmp_path, loss):
    out = run(kd, tmp_path / "run", teacher=tiny("t5"), student=tiny("t5"), train=rows, on_policy=1, loss=loss, **QUICK)
    assert metrics(out, "loss") == pytest.approx([0], abs=1e-5)


@pytest.mark.parametrize("student", ["t5", "gpt2"])
def test_seqkd_takes_the_teachers_own_answers_to_either_kind(tiny, rows, tmp_path, student):
    flags = QUICK | {"teacher": tiny("bart", 1), "student": tiny(student), "train": rows}
    out = run(kd, tmp_path / "run", seqkd=True, temperature=0, repetition_penalty=3, **flags)
    teacher, tokenizer = reference(flags["teacher"]), common.Model(tiny("t5"), common.Args(), seq2seq=True).tokenizer
    for row in read_lines(out / "seqkd.jsonl"):
        ids = teacher.generate(
            **tokenizer(row["prompt"], return_tensors="pt"), max_new_tokens=8, repetition_penalty=3.0
        )
        assert row["output"] == tokenizer.decode(ids[0], skip_special_tokens=True)


def test_what_needs_matching_positions_is_refused(tiny, rows, tmp_path):
    with pytest.raises(common.Mistake, match="only one of .* is an encoder-decoder"):
        run(kd, tmp_path / "a", teacher=tiny("t5"), student=tiny(), train=rows)
    with pytest.raises(common.Mistake, match="drop --prompt-kl-weight"):
        run(kd, tmp_path / "b", teacher=tiny("t5"), student=tiny("t5"), train=rows, prompt_kl_weight=1)


@pytest.mark.parametrize("script", [kd, promptkd])
@pytest.mark.parametrize(("answer", "accuracy"), [(None, 50), ("number", 50), ("text", 0)])
def test_answer_judges_the_value_and_picks_the_best(tiny, tmp_path, monkeypatch, script, answer, accuracy):
    def reason(model, examples, *_):
        return [[*model.tokenizer.encode(f"So.{common.COT_MARKER}$1,200.0"), 0] for _ in examples]

    monkeypatch.setattr(script, "sample", reason)
    rows = write_rows(tmp_path / "sums.jsonl", [{"question": "Sum?", "answer": f"So.\n#### {n}"} for n in (1200, 7)])
    flags = {"teacher": tiny(seed=1, spell={}), "student": tiny(spell={}), "train": rows, "dev": rows, "steps": 1}
    out = run(script, tmp_path / "run", answer=answer, max_prompt_length=64, max_new_tokens=64, **flags)
    assert results(out)["dev"]["accuracy"] == accuracy and (out / "best").exists()
    assert metrics(out, "accuracy", "dev/teacher") == [accuracy]


def test_a_targets_forced_start_token_is_written_and_saved(tiny, rows, tmp_path):
    folder = tiny("bart", tokenizer={"start": True})
    model = load(folder)
    examples = examples_of(random_rows(5), seq2seq=True)
    answers = seq2seq_ft.sample(model, examples, (0, 0), seq2seq_ft.Args(model="", temperature=1, max_new_tokens=4))
    answers += seq2seq_ft.beam_search(model, examples, seq2seq_ft.Args(model="", beams=2, max_new_tokens=4))
    assert [answer[0] for answer in answers] == [1] * 10 and len({answer[1] for answer in answers}) > 1
    model.save(tmp_path / "out")
    assert reference(tmp_path / "out").generation_config.forced_bos_token_id == 1
