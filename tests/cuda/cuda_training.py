"""Forward and backward passes on the device, against the model's own in float64."""

import os
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from devices import error, on_cpu
from helpers import dense_logits, examples_of, labels_of, load, random_rows, reference
from torch.distributed.checkpoint import filesystem
from transformers.integrations import moe

import common
from _common.model import chunked_logits as head
from _common.model.packed_attention import PackedRows
from _common.model.probes import objection_to
from _common.run.checkpoints import save_tensors

EXAMPLES = examples_of(random_rows(6))
LAYERS = 2


def cross_entropy(logits, labels):
    return {"loss": F.cross_entropy(logits, labels, reduction="none")}


def gradient_errors(model, exact):
    """Of each matrix. Some biases have no gradient but rounding."""
    matrices = {key: weight for key, weight in exact.named_parameters() if weight.ndim > 1}
    return [error(model.weights[f"hf.{key}"].grad, weight.grad) for key, weight in matrices.items()]


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {}), ("gemma3", {}), ("gpt2", {"vocab_size": 131})],
    ids=["groups", "window", "odd"],
)
def test_the_loss_and_its_gradients_are_the_models_own(tiny, family, options, calls):
    folder = tiny(family, **options)
    model, exact = load(folder, dtype="fp16"), reference(folder)
    batch = common.Batch(EXAMPLES)
    calls.clear()
    loss = common.chunked(cross_entropy, model(batch), batch.labels)["loss"]
    loss.backward()
    assert (calls["flash"], calls["scaled_dot_product_attention"]) == (LAYERS, 0)

    expected = F.cross_entropy(dense_logits(exact, EXAMPLES), labels_of(EXAMPLES), reduction="sum")
    expected.backward()
    assert error(loss, expected) < 1e-3
    assert max(gradient_errors(model, exact)) < 0.02


@pytest.mark.parametrize("where", [nullcontext, on_cpu])
def test_logits_far_from_zero_are_not_rounded_to_16_bits(tiny, where):
    """GPT-2's lie near -100. The comparison starts from the same 16-bit states and weights."""
    with where():
        model = load(tiny(), dtype="bf16")
        model.weights["hf.transformer.ln_f.bias"].data += 3
        model.weights["hf.transformer.wte.weight"].data -= 1
        logits, seen = model(common.Batch(EXAMPLES)), []
        for function in (common.chunked, common.per_position):
            function(lambda found: seen.append(found.detach()) or {"loss": found.sum(-1)}, logits)
        with model.decoder(EXAMPLES, 1) as decoder:
            decoded = decoder.next_logits(None)
    weight = model.weights["hf.transformer.wte.weight"].detach().bfloat16().double().cpu()
    expected = logits.hidden.detach().bfloat16().double().cpu() @ weight.T
    assert expected.mean() < -80
    assert [(found.cpu() - expected).abs().max() < 0.01 for found in seen] == [True, True]
    assert (decoded != decoded.bfloat16()).float().mean() > 0.9


def test_an_odd_vocabulary_is_multiplied_in_an_aligned_piece_and_a_small_one(tiny, monkeypatch):
    model = load(tiny(vocab_size=131), trained=False, dtype="bf16")
    widths, product = [], head._unrounded_product
    monkeypatch.setattr(head, "_unrounded_product", lambda x, weight: widths.append(len(weight)) or product(x, weight))
    batch = common.Batch(EXAMPLES)
    common.chunked(cross_entropy, model(batch), batch.labels)
    assert widths == [128, 3]


def test_dropout_with_grouped_heads_and_a_window_is_one_call_a_layer(tiny, calls):
    model = load(tiny("gemma3"), dtype="bf16", dropout=0.3)
    batch = common.Batch(EXAMPLES)
    calls.clear()
    first, second = (model(batch, dropout=True).hidden for _ in range(2))
    assert (calls["flash"], calls["scaled_dot_product_attention"]) == (2 * LAYERS, 0)
    assert not torch.equal(first, second)  # Its only dropout is in attention.


def test_flash_drops_its_share_of_the_weights_and_the_same_ones_on_the_way_back():
    lengths, window, rate = [32, 20, 9], 12, 0.25
    layout = PackedRows([[0] * length for length in lengths], share=False, use_flash=True)
    position = layout.positions[0].cpu()
    q = torch.zeros(1, 4, len(position), 32, dtype=torch.float16, device=common.device())
    v = F.one_hot(position, 32).to(q).repeat(1, 2, 1, 1).requires_grad_()  # So the result shows the weights.
    torch.manual_seed(0)
    out = layout.attend(None, q, q[:, :2], v, {"dropout": rate, "sliding_window": window})
    out.sum().backward()

    weights = out[0].detach().cpu().double()  # [query, head, key's position]
    age = position[:, None, None] - torch.arange(32)
    visible = ((age >= 0) & (age < window)).expand_as(weights)
    kept = weights > 0
    assert not kept[~visible].any()
    assert kept[visible].double().mean().item() == pytest.approx(1 - rate, abs=0.04)
    assert error(weights, kept / visible.sum(2, keepdim=True) / (1 - rate)) < 1e-3
    received = torch.cat([row.sum(0)[:, : len(row)] for row in weights.split(lengths)], 1)  # [head, key]
    assert error(v.grad[0, :, :, 0], received.view(2, 2, -1).sum(1)) < 1e-2


@pytest.mark.parametrize("through", [common.chunked, common.per_position])
def test_in_fp16_the_loss_scale_saves_a_tiny_gradient_of_the_logits(tiny, through):
    model, exact = load(tiny("llama"), dtype="fp16"), reference(tiny("llama"))
    batch = common.Batch(EXAMPLES)

    def faint(logits, labels):
        return {"loss": 2**-26 * cross_entropy(logits, labels)["loss"]}  # fp16 has nothing under 2 ** -24.

    (2**26 * through(faint, model(batch), batch.labels)["loss"].sum()).backward()
    F.cross_entropy(dense_logits(exact, EXAMPLES), labels_of(EXAMPLES), reduction="sum").backward()
    assert max(gradient_errors(model, exact)) < 0.02


def test_a_frozen_model_gives_a_soft_prompt_its_gradient(tiny):
    model = load(tiny("llama"), trained=False, dtype="fp16")
    prefix = model.embed([4, 5]).float().requires_grad_()
    exact_prefix = prefix.detach().cpu().double().requires_grad_()
    found = model.head(model(common.Batch(EXAMPLES), prefix=prefix).hidden)
    expected = dense_logits(reference(tiny("llama")), EXAMPLES, exact_prefix)
    found.square().mean().backward()
    expected.square().mean().backward()
    assert not model._net.autocasts
    assert error(found, expected) < 0.01
    assert error(prefix.grad, exact_prefix.grad) < 0.02


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_pass_never_makes_the_host_wait(tiny, family):
    model = load(tiny(family), dtype="bf16")
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = common.Batch(EXAMPLES)
        common.chunked(cross_entropy, model(batch, dropout=True), batch.labels)["loss"].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(weight.grad is not None for weight in model.weights.values())


def test_wide_heads_with_dropout_are_left_to_torchs_own_choice_of_kernel(tiny, calls):
    model = load(tiny("gemma3", head_dim=256), dtype="bf16", dropout=0.1)
    for dropout, expected in ((False, LAYERS), (True, 0)):
        calls.clear()
        model(common.Batch(EXAMPLES), dropout=dropout)
        assert calls["flash"] == expected


def test_products_are_summed_in_fp32(tiny):
    load(tiny(), dtype="bf16")
    assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


def test_fp16_is_refused_with_offload():
    with pytest.raises(common.Mistake, match="loss scale"):
        common.Args(dtype="fp16", parallel="fsdp", cpu_offload=True)


@pytest.mark.parametrize("cause", ["The NVIDIA driver on your system is too old", "no kernel image is available"])
def test_a_gpu_that_torch_cannot_use_is_not_passed_over(tiny, monkeypatch, cause):
    def ones(*_, device):
        if device == "cuda":
            raise RuntimeError(cause)

    folder = tiny()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "driver" not in cause)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(common.Mistake, match=f"{cause}.* install a torch built for an earlier CUDA"):
        load(folder)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_old_gpu_is_told_of_fp16(tiny, family, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert load(tiny(family), dtype="auto", trained=False).dtype == torch.float32
    assert "older than Ampere; --dtype fp16" in capsys.readouterr().out


def test_trained_experts_multiply_in_16_bits(tiny, monkeypatch):
    folder = tiny("mixtral", num_experts_per_tok=4)
    model, exact = load(folder, dtype="bf16"), reference(folder, torch.float32)
    types, product = set(), moe._grouped_mm
    with monkeypatch.context() as patch:
        patch.setattr(moe, "_grouped_mm", lambda x, weight, **k: types.add(weight.dtype) or product(x, weight, **k))
        for experts in (module for module in model._net.modules() if hasattr(module, "is_transposed")):
            experts.config._experts_implementation = "grouped_mm"
        batch = common.Batch(EXAMPLES)
        common.chunked(cross_entropy, model(batch), batch.labels)["loss"].backward()
    F.cross_entropy(dense_logits(exact, EXAMPLES).float(), labels_of(EXAMPLES), reduction="sum").backward()
    assert types == {torch.bfloat16}
    assert {weight.dtype for weight in model.weights.values()} == {torch.float32}
    assert max(gradient_errors(model, exact)) < 0.15


@pytest.mark.parametrize(
    ("chosen", "expected"), [({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, None)]
)
def test_the_allocator_is_set_before_cuda_starts_unless_the_user_has_chosen(monkeypatch, chosen, expected):
    monkeypatch.setattr(os, "environ", {"RANK": "0"} | chosen)
    monkeypatch.setattr(common, "join_ranks", lambda: sys.exit([os.environ.get("PYTORCH_CUDA_ALLOC_CONF")]))
    with pytest.raises(SystemExit) as ended:
        common.launch(print, common.Args)
    assert ended.value.code == [expected]


@pytest.mark.parametrize("words", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"])
def test_the_drivers_own_words_for_no_memory_are_not_taken_for_an_objection(words):
    def fail():
        raise RuntimeError(words)

    with pytest.raises(RuntimeError):
        objection_to(fail)


def test_saving_copies_nothing_ahead_into_pinned_memory(tmp_path, monkeypatch):
    monkeypatch.delattr(filesystem, "_OverlappingCpuLoader")  # torch's class that does
    save_tensors({"weight": torch.ones(3, device=common.device())}, tmp_path)
    assert (tmp_path / "__0_0.distcp").exists()


def test_offloaded_adamw_gets_its_share_of_the_cores(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4 * torch.cuda.device_count()))
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    common.Model(tiny(), common.Args(parallel="fsdp", cpu_offload=True))
    assert asked == [4]
