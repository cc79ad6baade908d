"""Loading, the fast paths and the chunked head, each held against the model's own forward pass."""

import random

import pytest
import torch
import transformers
from helpers import (
    DECODERS,
    SMALL,
    VOCABULARY,
    dense_kl,
    dense_logits,
    examples_of,
    labels_of,
    load,
    our_logits,
    random_rows,
    reference,
)
from torch.testing import assert_close

import common

EXAMPLES = examples_of(random_rows(5))
MORE = ["mistral", "cohere", "granite", "phi", "mamba", "t5", "flan", "mt5", "bart"]


@pytest.mark.parametrize("family", DECODERS + MORE)
def test_logits_of_a_batch_are_those_of_each_row_alone(tiny, family):
    model = load(tiny(family))
    assert_close(
        our_logits(model, EXAMPLES), dense_logits(reference(tiny(family)), EXAMPLES).float(), atol=1e-4, rtol=0
    )
    assert model._net.split_head
    assert model._net.packed == (family not in ("bloom", "mamba", "t5", "flan", "mt5", "bart"))


@pytest.mark.parametrize("family", DECODERS)
def test_a_soft_prompt_takes_the_first_positions_of_every_row(tiny, family):
    model, plain = load(tiny(family), trained=False), reference(tiny(family))
    prefix = model.embed([4, 5, 6]).requires_grad_()
    expected_prefix = prefix.detach().cpu().double().requires_grad_()
    ours, expected = our_logits(model, EXAMPLES, prefix=prefix), dense_logits(plain, EXAMPLES, expected_prefix)
    assert_close(ours, expected.float(), atol=1e-4, rtol=0)
    ours.square().mean().backward()
    expected.square().mean().backward()
    assert_close(prefix.grad.cpu(), expected_prefix.grad.float(), atol=1e-5, rtol=1e-3)


def rows_that_begin_alike(seed):
    """Of so few different tokens that many share a beginning, some a whole prompt, and the last two everything."""
    rng = random.Random(seed)
    made = [common.Example(*(rng.choices([3, 4], k=rng.randint(1, 5)) for _ in range(2))) for _ in range(9)]
    return [*made, made[-1]]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "gemma2"])
def test_a_shared_beginning_is_read_once_and_changes_no_logit_or_gradient(tiny, family):
    model, plain, examples = load(tiny(family), dropout=0.0), reference(tiny(family)), rows_that_begin_alike(family)
    read = []
    model._net.hf.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    ours, expected = our_logits(model, examples, dropout=True), dense_logits(plain, examples)
    rows = [example.prompt + example.answer[:-1] for example in examples]
    assert read == [len({tuple(row[: i + 1]) for row in rows for i in range(len(row))})]
    assert_close(ours, expected.float(), atol=1e-4, rtol=0)
    for logits in (ours, expected):
        torch.nn.functional.cross_entropy(logits, labels_of(examples)).backward()
    for name, weight in plain.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad.cpu(), weight.grad.float(), atol=2e-5, rtol=1e-3)


def test_the_gradients_of_a_shared_token_add_up_in_fp32():
    x = torch.ones(1, 1, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    common._PackedRows([[3]] * 512, torch.device("cpu"))._spread(x).sum().backward()
    assert x.grad.unique().tolist() == [512]  # In bf16, 256 + 1 is 256.


@pytest.mark.parametrize("flags", [{"dropout": 0.5}, {"dropout": 0.0, "tune": "lora", "tune_dropout": 0.5}])
def test_equal_rows_have_dropout_masks_of_their_own(tiny, flags):
    model = load(tiny(), **flags)
    for weight in model.weights.values():
        weight.data.add_(0.1)  # LoRA starts at 0.
    assert not torch.allclose(*our_logits(model, [EXAMPLES[0]] * 2, dropout=True).chunk(2), atol=1e-3)


def test_a_t5_that_overflows_in_fp16_is_refused_by_its_cause(tiny, tmp_path):
    inflated = reference(tiny("t5"), torch.float32)
    for name, weight in inflated.named_parameters():
        weight.data *= 3e4 if ".wi." in name else 1
    inflated.save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="not finite in torch.float16; try --dtype bf16"):
        load(tmp_path, tokenizer=tiny("t5"), dtype="fp16")
    assert our_logits(load(tmp_path, tokenizer=tiny("t5"), dtype="bf16"), EXAMPLES).isfinite().all()


@pytest.mark.parametrize("chunk", [16, 80, 10**6])
@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma2"])
def test_chunked_value_and_gradients_equal_the_dense_ones(tiny, family, chunk, monkeypatch):
    monkeypatch.setattr(common, "_CHUNK_LOGITS", {"cpu": chunk, "cuda": chunk})
    model, other, plain = load(tiny(family)), load(tiny("llama"), trained=False), reference(tiny(family))
    batch, sizes = common.Batch(EXAMPLES), []

    def function(q, p):
        sizes.append(q.numel())
        return {"loss": dense_kl(q, p)}

    loss = common.chunked(function, model(batch), other(batch))["loss"]
    expected = dense_kl(dense_logits(plain, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES)).sum()
    (0.3 * loss).backward()
    (0.3 * expected).backward()
    assert max(sizes) <= chunk
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in plain.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad.cpu(), weight.grad.float(), atol=2e-4, rtol=1e-3)


def test_a_head_that_we_cannot_reproduce_takes_the_general_path(tiny, monkeypatch, capsys):
    monkeypatch.setattr(common._Network, "after_head", lambda _, logits: logits)  # as if we had never heard of caps
    folder = tiny("gemma2", final_logit_softcapping=300.0)  # too mild to show in the model's own logits
    model = load(folder)
    assert "without a chunked output head" in capsys.readouterr().out
    batch = common.Batch(EXAMPLES)
    loss = common.chunked(
        lambda q, y: {"loss": torch.nn.functional.cross_entropy(q, y, reduction="none")}, model(batch), batch.labels
    )
    expected = torch.nn.functional.cross_entropy(
        dense_logits(reference(folder), EXAMPLES), labels_of(EXAMPLES), reduction="sum"
    )
    assert loss["loss"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_packed_rows_that_leak_are_noticed_at_load(tiny, monkeypatch, capsys):
    monkeypatch.setattr(
        common._PackedRows, "attend", lambda _, __, q, k, v, options: common._attention(q, k, v, None, options)
    )
    model = load(tiny("llama"))
    assert "without packed rows" in capsys.readouterr().out
    assert_close(
        our_logits(model, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES).float(), atol=1e-4, rtol=0
    )


def test_trained_weights_are_fp32_whatever_was_stored_and_frozen_ones_are_not(tiny, tmp_path):
    reference(tiny("llama"), torch.bfloat16).save_pretrained(tmp_path)
    flags = {"tokenizer": tiny("llama"), "dtype": "bf16"}
    student, teacher = load(tmp_path, **flags), load(tmp_path, trained=False, **flags)
    assert {weight.dtype for weight in student.weights.values()} == {torch.float32}
    assert {weight.dtype for weight in teacher._all_weights.values()} == {torch.bfloat16}
    assert our_logits(teacher, EXAMPLES).dtype == torch.float32


@pytest.mark.parametrize("family", [*DECODERS, "t5", "bart"])
def test_the_dropout_flag_reaches_every_dropout(tiny, family):
    without, heavy = load(tiny(family), dropout=0.0), load(tiny(family), dropout=0.5)
    assert_close(our_logits(without, EXAMPLES, dropout=True), our_logits(without, EXAMPLES))
    assert not torch.allclose(our_logits(heavy, EXAMPLES, dropout=True), our_logits(heavy, EXAMPLES))


def test_a_model_that_looks_ahead_is_refused(tiny):
    with pytest.raises(common.Mistake, match="not a causal language model"):
        load(tiny("bert"))


def test_a_checkpoint_without_its_head_is_refused(tiny, tmp_path):
    reference(tiny("llama")).model.save_pretrained(tmp_path)
    with pytest.raises(common.Mistake, match="lacks .* lm_head"):
        load(tmp_path, tokenizer=tiny("llama"))


def test_generation_settings_that_transformers_dislikes_do_not_stop_a_save(tiny, tmp_path):
    reference(tiny()).save_pretrained(tmp_path / "in")
    (tmp_path / "in/generation_config.json").write_text('{"do_sample": false, "temperature": 0.5}')
    load(tmp_path / "in", tokenizer=tiny()).save(tmp_path / "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"


def pair(teacher, student):
    models = [common.Model(name, common.Args(**SMALL)) for name in (teacher, student)]
    common.pair_models(*models)
    return models


def test_tokenizers_of_one_size_with_two_ids_exchanged_are_refused(tiny):
    swapped = [*VOCABULARY[:10], VOCABULARY[11], VOCABULARY[10], *VOCABULARY[12:]]
    with pytest.raises(common.Mistake, match="'h' is id 10 to the student and 11 to the teacher.*--seqkd"):
        pair(tiny(tokenizer={"vocabulary": swapped}), tiny())


def test_different_end_tokens_warn_and_both_stop(tiny, capsys):
    _, student = pair(tiny(tokenizer={"eos": "m"}), tiny())
    assert student.stop_ids == [0, 15]
    assert "end tokens" in capsys.readouterr().err


def test_the_tokenizer_flag_does_not_hide_a_teachers_different_ids(tiny):
    teacher, args = tiny(tokenizer={"vocabulary": VOCABULARY[::-1]}), common.Args(tokenizer=tiny())
    assert common.tokenizer_difference(common.Model(teacher, args, trained=False), common.Model(tiny(), args))


def test_a_window_that_only_the_mask_knows_of_is_kept(tiny):
    folder = tiny("phimoe", sliding_window=6, num_local_experts=2)
    expected = dense_logits(reference(folder, torch.float32), EXAMPLES)
    assert_close(our_logits(load(folder), EXAMPLES), expected, atol=1e-4, rtol=0)
