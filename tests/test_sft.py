import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    GOLDEN,
    assert_golden,
    assert_same_weights,
    dense_adamw,
    dense_logits,
    examples_of,
    golden_batch,
    golden_inputs,
    labels_of,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    write_rows,
)

import common
import sft


@pytest.mark.parametrize("name", ["ce_token_mean", "topk_ce", "topk_ce_weighted"])
def test_golden(name):
    logits, labels, answer, _ = golden_inputs()
    args, batch = sft.Args(model="", loss_top_k=GOLDEN["losses"][name]["params"].get("k")), golden_batch()
    if name == "topk_ce":
        for example in batch.examples:
            example.row = {}
    total = sft.losses(logits["student_logits"][answer], labels[answer], sft.position_weights(batch, args).cpu(), args)
    assert_golden(name, total["loss"].sum() / (5 if name == "ce_token_mean" else 2), logits)


@pytest.mark.parametrize("flags", [{}, {"label_smoothing": 0.2}, {"train_on_prompt": True}, {"loss_top_k": 99}])
def test_whole_steps_against_a_dense_float64_reference(tiny, tmp_path, flags):
    data = [row | {"weights": 1 + i} for i, row in enumerate(random_rows(7))]
    given = {
        "train": write_rows(tmp_path / "rows.jsonl", data),
        "no_shuffle": True,
        "micro_batch_size": 3,
        "dropout": 0,
    }
    out = run(sft, tmp_path / "run", model=tiny("llama"), epochs=2, lr=1e-3, schedule="constant", **given, **flags)
    model = reference(tiny("llama"))
    start, optimizer = copy.deepcopy(model.state_dict()), dense_adamw(model.parameters(), 1e-3)
    examples = examples_of(data)
    if "train_on_prompt" in flags:
        examples = [common.Example(e.prompt[:1], e.prompt[1:] + e.answer) for e in examples]
    for batch, record in zip([examples[:4], examples[4:]] * 2, metrics(out), strict=True):
        loss = F.cross_entropy(
            dense_logits(model, batch), labels_of(batch), label_smoothing=flags.get("label_smoothing", 0)
        )
        if "loss_top_k" in flags:  # k covers the vocabulary, which leaves the weighted sample mean
            loss = sum((1 + e.place) * F.cross_entropy(dense_logits(model, [e]), labels_of([e])) for e in batch) / len(
                batch
            )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)
    assert_same_weights(reference(out / "final").state_dict(), model.state_dict(), start)


def test_one_pair_is_learnt_with_its_end_and_at_its_full_length(tiny, tmp_path, capsys):
    answer = "blue, " * 6 + "yes."
    path = write_rows(tmp_path / "sky.jsonl", [{"prompt": "Sky colour?", "completion": answer}])
    out = run(
        sft,
        tmp_path / "run",
        model=tiny(spell={}),
        train=path,
        test=path,
        steps=120,
        lr=0.02,
        dropout=0,
        max_new_tokens=100,
        save_every=0,
    )
    assert read_lines(out / "predictions/sky.jsonl")[0]["prediction"] == answer
    assert (results(out)["sky"]["exact_match"], results(out)["sky"]["length"]) == (100, 40)
    assert f"Sky colour?⟦{answer}</s>⟧" in capsys.readouterr().out


def test_plain_text_is_scored_by_its_loss(tiny, tmp_path):
    path = write_rows(tmp_path / "text.jsonl", [{"text": row["prompt"]} for row in random_rows(12)])
    out = run(sft, tmp_path / "run", model=tiny(), train=path, test=path, steps=2)
    assert set(results(out)["text"]) == {"count", "loss", "trained_on"} and (out / "best").exists()


def test_every_program_is_counted_though_one_exits(tiny, tmp_path, monkeypatch):
    programs = ["def solution(): return 1", "exit()", "def solution(): return 1"]
    monkeypatch.setattr(sft, "sample", lambda model, *_: [model.tokenizer.encode(text) for text in programs])
    path = write_rows(tmp_path / "sums.jsonl", [{"question": "q", "answer_value": 1}] * 3)
    out = run(sft, tmp_path / "run", model=tiny(spell={}), test=path, steps=0, answer="python")
    assert (results(out)["sums"]["count"], results(out)["sums"]["accuracy"]) == pytest.approx((3, 200 / 3))
