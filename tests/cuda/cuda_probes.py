"""Each model takes the fast paths, and a fault in one of them is caught and named."""

import json
from pathlib import Path

import pytest
import torch
from devices import EVERY_PATH, FASTEST_WAY
from helpers import examples_of, load, random_rows

import common
import promptkd
from _common.decoding import cuda_graphs as graphs
from _common.decoding import kv_cache as cache
from _common.decoding.decoders import OwnCacheDecoder, SlotDecoder
from _common.decoding.scheduler import Decoding
from _common.model import packed_attention as attention
from _common.model import probes
from _common.model.forward import Paths

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "auto"), ("gpt2", "fp16"), ("qwen3", "fp16"), ("gemma3", "bf16"), ("mixtral", "bf16")],
)
def test_a_model_takes_every_fast_path(tiny, family, dtype, capsys):
    model = load(tiny(family), dtype=dtype)
    assert "runs without" not in capsys.readouterr().out
    assert (model._net.paths, model._scheduler.way) == (EVERY_PATH, FASTEST_WAY)
    assert all(weight.is_cuda for weight in model.weights.values())
    assert model.dtype == (torch.float16 if dtype == "fp16" else torch.bfloat16)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "flash"),
    [
        ("qwen3_5_text", True),
        ("gpt_oss", False),
        ("lfm2", True),
        ("olmo_hybrid", True),
        pytest.param("mamba2", False, marks=slow),
    ],
)
def test_a_model_that_cannot_be_packed_decodes_a_token_in_15_launches(small, family, flash):
    from simulated_cuda import counts

    model = load(small(family), dtype="bf16")
    assert not model._net.paths.packed
    assert model._scheduler.way == Decoding(graphs.GraphDecoder, flash, padded=True)
    model.stop_ids = [511]

    def launches(tokens):
        counts.clear()
        args = promptkd.Args(teacher="", student="", max_new_tokens=tokens, temperature=0)
        answers = promptkd.sample(model, examples_of(random_rows(3)), (0, 1), args)
        assert max(map(len, answers)) == tokens
        return counts["launches"] + counts["replays"]

    launches(12)
    assert (launches(12) - launches(2)) / 10 <= 15


def test_a_layer_that_flash_attention_refuses_leaves_it_to_the_others(small):
    model = load(small("gemma4_text", global_head_dim=512), dtype="bf16")
    assert model._scheduler.way == FASTEST_WAY
    with model.decoder(examples_of(random_rows(3)), 2) as decoder:
        decoder.next_logits(None)
    taken = {slots.tensor.shape[-1]: slots.takes_flash for slots in model._scheduler._graphs.cache.layers.values()}
    assert taken == {16: True, 512: False}


def test_linear_attention_names_its_kernels_unless_they_are_installed(small, tiny, capsys, monkeypatch):
    monkeypatch.setattr(probes, "find_spec", lambda _: None)
    load(tiny("llama"), trained=False)
    assert "flash-linear-attention" not in capsys.readouterr().out
    load(small("qwen3_5_text"), trained=False)
    assert "pip install flash-linear-attention" in capsys.readouterr().out
    monkeypatch.setattr(probes, "find_spec", lambda _: True)
    load(small("qwen3_5_text"), trained=False)
    assert "flash-linear-attention" not in capsys.readouterr().out


def test_an_encoder_decoder_takes_the_paths_that_it_has(tiny, capsys):
    model = load(tiny("t5"), dtype="bf16")
    assert "runs without" not in capsys.readouterr().out
    assert (model._net.paths, model._scheduler.way) == (Paths(head=True), Decoding(OwnCacheDecoder))


def test_a_soft_cap_is_named_as_the_reason_for_doing_without_flash(tiny, capsys):
    model = load(tiny("gemma2"), dtype="bf16")
    assert f"runs without flash attention ({attention.FLASH_LIMITS})" in capsys.readouterr().out
    assert not model._net.paths.flash
    assert model._scheduler.way == Decoding(graphs.GraphDecoder)


def test_a_gpu_that_torch_cannot_use_names_the_allocators_variable(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA driver error: unknown error")

    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(common.Mistake, match="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False"):
        common.prepare_device()


def test_cudnn_is_kept_out_of_attention(tiny):
    torch.backends.cuda.enable_cudnn_sdp(True)
    load(tiny("t5"), trained=False, dtype="bf16")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@slow
@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("llama", {}),
        ("mamba", {}),
        ("llama", {"attn_implementation": "kernels-community/flash-attn2"}),
        ("mixtral", {"experts_implementation": "sonicmoe"}),
    ],
)
def test_training_asks_the_hub_for_no_kernel(tiny, family, named, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.HfApi.__init__", lambda *_, **__: asked.append("the Hub"))
    config = Path(tiny(family, seed=7 + len(named)), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    model = load(config.parent, dtype="bf16")
    for dropout in (True, False):  # transformers would swap kernels in whenever the mode changes.
        model(common.Batch(examples_of(random_rows(2))), dropout=dropout).hidden.sum().backward()
    assert not asked


def test_a_step_that_waits_is_never_captured(tiny, calls, capsys):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model = load(tiny("llama", rope_parameters=rope), dtype="bf16")
    assert "runs without a CUDA graph (RuntimeError: called a synchronizing" in capsys.readouterr().out
    assert model._scheduler.way == Decoding(SlotDecoder, flash=True)
    assert calls["capture_begin"] == 0
    assert torch.cuda.get_sync_debug_mode() == 0


@slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (probes.Head, "adjust"),
        (attention.PackedRows, "attend"),
        (attention, "flash"),
        (cache.Cache, "keep"),
        (cache, "flash"),
        (graphs._Recording, "__call__"),
    ],
    ids=["head", "packing", "flash", "cache", "flash in decoding", "graph"],
)
def test_running_out_of_memory_is_not_taken_for_a_path_that_does_not_fit(tiny, owner, name, monkeypatch, capsys):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(owner, name, exhaust)
    with pytest.raises(torch.OutOfMemoryError):
        load(tiny(), dtype="bf16")
    assert "runs without" not in capsys.readouterr().out


# --- Planted faults ---


def read_on_the_host(monkeypatch):
    step = cache.Cache.step
    monkeypatch.setattr(cache.Cache, "step", lambda self, *a, **k: (int(self.filled[0]), step(self, *a, **k))[1])


def rebind_the_positions(monkeypatch):
    def step(self, tokens):
        logits = self._graphs.step(tokens, self._cache.span(self._length))
        self._cache.filled = self._cache.filled.clone()
        return logits

    monkeypatch.setattr(graphs.GraphDecoder, "_step", step)


def rebind_the_tokens(monkeypatch):
    def fill(self, inputs):
        self._kept = getattr(self, "_kept", self._inputs)  # So the graph reads stale memory, not freed memory.
        self._inputs = [given.clone() for given in inputs] if hasattr(self, "_graphs") else self._inputs

    monkeypatch.setattr(graphs._Recording, "_fill", fill)


def nudge_the_replayed_logits(monkeypatch):
    """By as much as a position that is off by one changes GPT-2's."""
    replay = graphs._Recording.__call__
    monkeypatch.setattr(graphs._Recording, "__call__", lambda *args: replay(*args) * 1.007)


def leave_a_range_on_the_cpu(monkeypatch):
    def ages(self):
        age = self.position.view(-1, 1, 1, 1) - torch.arange(self._span)
        return age, age >= 0

    monkeypatch.setattr(cache._Step, "_ages", property(ages))


def give_int64_offsets(monkeypatch):
    flash = attention.flash
    monkeypatch.setattr(attention, "flash", lambda q, k, v, s, *rest: flash(q, k, v, [x.long() for x in s], *rest))


def lose_the_gradient_of_the_values(monkeypatch):
    flash = attention.flash
    monkeypatch.setattr(attention, "flash", lambda q, k, v, *rest: flash(q, k, v.detach(), *rest))


def ignore_the_window(monkeypatch):
    flash = attention.flash
    monkeypatch.setattr(attention, "flash", lambda *args: flash(*args[:5], args[5] | {"sliding_window": None}))


@slow
@pytest.mark.simulated  # On a GPU, reading freed memory may end the process.
@pytest.mark.parametrize(
    ("plant", "path", "reason"),
    [
        (read_on_the_host, "a CUDA graph", "called a synchronizing CUDA operation"),
        (rebind_the_positions, "a CUDA graph", "the graph reads memory that has been freed"),
        (rebind_the_tokens, "a CUDA graph", "its logits differ"),
        (nudge_the_replayed_logits, "a CUDA graph", "its replayed logits differ"),
        (leave_a_range_on_the_cpu, "a cache of fixed size", "Expected all tensors to be on the same device"),
        (give_int64_offsets, "flash attention", "must have dtype int32"),
        (lose_the_gradient_of_the_values, "flash attention", "its gradients differ"),
        (ignore_the_window, "flash attention", "its windows differ"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught_and_named(tiny, plant, path, reason, monkeypatch, calls, capsys):
    plant(monkeypatch)
    model = load(tiny("llama"), dtype="bf16")
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "runs without" in line]
    assert f"runs without {path} (" in line and reason in line
    assert (model._net.paths, model._scheduler.way) != (EVERY_PATH, FASTEST_WAY)
    assert calls["capture_end failed"] == 0


def test_a_kernel_that_is_wrong_only_on_long_rows_is_caught(tiny, monkeypatch, capsys):
    flash = cache.flash
    monkeypatch.setattr(cache, "flash", lambda *args: flash(*args[:6], args[6].clamp(max=256)))
    assert not load(tiny("llama"), dtype="bf16")._scheduler.way.flash
    assert "its results for long rows differ" in capsys.readouterr().out


def test_a_probe_does_not_go_on_after_a_failed_assertion_in_a_kernel(tiny, monkeypatch):
    def failed(*_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    def failing(*_):
        monkeypatch.setattr(torch.cuda, "synchronize", failed)  # as every later call does
        failed()

    monkeypatch.setattr(attention, "flash", failing)
    with pytest.raises(torch.AcceleratorError):
        load(tiny("llama"), dtype="bf16")


@pytest.mark.simulated
def test_a_qwen3_layer_decodes_a_token_in_22_operators(tiny):
    from simulated_cuda import counts

    def recorded(layers):
        model = load(tiny("qwen3", num_hidden_layers=layers), dtype="bf16")
        model._scheduler._graphs = None
        counts.clear()
        with model.decoder(examples_of(random_rows(3)), 2) as decoder:
            decoder.next_logits(decoder.next_logits(None).argmax(-1))
        return counts["recorded_launches"]

    assert recorded(3) - recorded(2) <= 22
