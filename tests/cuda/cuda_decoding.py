"""Sampling through CUDA graphs. In fp32 the tokens must be the CPU's; in 16 bits rounding may change a few."""

import gc
from dataclasses import replace
from functools import cache

import pytest
import torch
from devices import FASTEST_WAY, error, on_cpu
from helpers import dense_logits, examples_of, load, random_rows, reference

import common
import promptkd
import seq2seq_ft
from _common.decoding import kv_cache, scheduler
from _common.decoding.cuda_graphs import GraphDecoder, Graphs
from _common.decoding.kv_cache import Cache

slow = pytest.mark.slow
EXAMPLES = examples_of(random_rows(12))
KEY = (0, 1)


def flags(**values):
    return promptkd.Args(teacher="", student="", **{"max_new_tokens": 20, "temperature": 2} | values)


def sample(model, examples=EXAMPLES, **values):
    return promptkd.sample(model, examples, KEY, flags(**values))


@cache
def cpu_answers(folder, **values):
    with on_cpu():
        return sample(load(folder), **values)


def forced(model, examples, steps):
    """The logits along the examples' own answers, [B, steps, V]."""
    answers = common.to_device([example.answer for example in examples])
    with model.decoder(examples, steps) as decoder:
        assert type(decoder) is GraphDecoder
        return torch.stack([decoder.next_logits(answers[:, t - 1] if t else None) for t in range(steps)], 1)


def answered(count, steps):
    tokens = torch.randint(3, 16, (count, steps), generator=torch.Generator().manual_seed(0)).tolist()
    return [example.with_answer(answer) for example, answer in zip(EXAMPLES, tokens, strict=False)]


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", {"top_k": 12, "top_p": 0.95}),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("gemma3", {}, marks=slow),
    ],
)
def test_graphs_sample_what_the_cpu_does(tiny, family, values, calls, capsys):
    model = load(tiny(family))
    calls.clear()
    answers = sample(model, **values)
    assert answers == cpu_answers(tiny(family), **values)
    assert min(map(len, answers)) < 16 < max(map(len, answers))  # So some rows were dropped, and some went on.
    assert calls["replay"] >= 2 * (max(map(len, answers)) - 1)  # the model's and `pick`'s
    assert "but slower" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        pytest.param("qwen3", {}, marks=slow),
        pytest.param("mixtral", {}, marks=slow),
        pytest.param("gpt2", {"vocab_size": 131}, marks=slow),
    ],
)
def test_flash_over_the_cache_gives_the_models_own_logits(tiny, family, options):
    folder, examples = tiny(family, **options), answered(10, steps=7)
    model = load(folder, dtype="fp16")
    assert model._scheduler.way == FASTEST_WAY
    forced(model, examples[::-1], steps=7)  # What this leaves in the cache must not show.
    expected = dense_logits(reference(folder, torch.float32), examples[:9])  # Experts don't run in float64.
    assert error(forced(model, examples[:9], steps=7).flatten(0, 1), expected) < 0.01


@pytest.mark.parametrize(
    "family", ["qwen3_5_text", *(pytest.param(name, marks=slow) for name in ("lfm2", "gpt_oss", "jamba", "mamba"))]
)
def test_graphs_over_recurrent_states_and_sinks_give_generates_greedy_answers(small, family, monkeypatch, calls):
    model, plain = load(small(family)), reference(small(family), torch.float32)
    monkeypatch.setattr(kv_cache, "PREFILL_TOKENS", 35)
    examples = [replace(example, limit=3 + example.place % 4) for example in EXAMPLES[:10]]  # So rows are dropped.
    expected = []
    for example in examples:
        ids = plain.generate(torch.tensor([example.prompt]), max_new_tokens=example.limit, do_sample=False)
        expected.append(ids[0, len(example.prompt) :].tolist())
    calls.clear()
    assert sample(model, examples[::-1], temperature=0) == expected[::-1]
    assert sample(model, examples, temperature=0) == expected  # in the cache that the first has left
    assert calls["replay"] >= 20


@slow
def test_a_masked_cache_is_recorded_anew_as_it_fills(tiny):
    examples = [replace(example, prompt=example.prompt + [5] * 246) for example in answered(2, steps=12)]
    model = load(tiny("llama"), max_prompt_length=260)
    found = forced(model, examples, steps=12)
    assert len(model._scheduler._graphs._steps) == 2
    assert error(found.flatten(0, 1), dense_logits(reference(tiny("llama")), examples)) < 1e-4


def test_kept_graphs_see_the_latest_weights_with_no_capture(tiny, calls):
    model, examples = load(tiny("llama"), dtype="fp16"), answered(3, steps=4)
    forced(model, examples, steps=4)
    latest = reference(tiny("llama", seed=1))
    for key, weight in latest.named_parameters():
        model.weights[f"hf.{key}"].data.copy_(weight)
    calls.clear()
    assert error(forced(model, examples, steps=4).flatten(0, 1), dense_logits(latest, examples)) < 0.01
    assert (calls["capture_begin"], calls["empty_cache"], calls["replay"]) == (0, 0, 3)


@slow
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])  # In fp32 the graphs read the weights themselves, and no copy.
def test_weights_that_a_script_has_moved_are_followed(tiny, dtype):
    model, examples = load(tiny("llama"), dtype=dtype), answered(3, steps=4)
    forced(model, examples, steps=4)
    latest = reference(tiny("llama", seed=1))
    for key, weight in latest.named_parameters():
        model.weights[f"hf.{key}"].data = weight.detach().to(common.device(), torch.float32)
    assert error(forced(model, examples, steps=4).flatten(0, 1), dense_logits(latest, examples)) < 0.01


# --- A script's own `pick` ---


def test_a_pick_that_reads_the_history_is_not_recorded(tiny, capsys):
    assert sample(load(tiny()), repetition_penalty=2.0) == cpu_answers(tiny(), repetition_penalty=2.0)
    assert "picked without a CUDA graph (it reads the history)" in capsys.readouterr().out


@slow
def test_a_pick_that_waits_is_never_captured(tiny, monkeypatch, calls, capsys):
    expected, pick = cpu_answers(tiny()), promptkd.pick
    monkeypatch.setattr(promptkd, "pick", lambda *args: common.to_device(pick(*args).tolist()))
    assert sample(load(tiny())) == expected
    assert "picked without a CUDA graph (called a synchronizing" in capsys.readouterr().out
    assert calls["capture_end failed"] == 0


@slow
def test_a_recorded_pick_follows_flags_that_change_between_steps(tiny):
    model, args = load(tiny()), flags()
    promptkd.sample(model, EXAMPLES, KEY, args)
    args.temperature = 0.5
    assert promptkd.sample(model, EXAMPLES, KEY, args) == cpu_answers(tiny(), temperature=0.5)


# --- Memory ---


@slow
def test_waves_give_each_row_the_same_answer(tiny, monkeypatch, capsys):
    expected, model = cpu_answers(tiny("llama")), load(tiny("llama"))
    monkeypatch.setattr(scheduler, "rows_per_wave", lambda *_: 4)
    assert sample(model) == expected
    assert model._scheduler._graphs.cache.rows == 4
    assert capsys.readouterr().out.count("in several waves") == 1


def test_fragments_of_memory_are_not_taken_for_room(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1000, 10**6))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: torch.cuda.memory_allocated() + 500)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda: {"inactive_split_bytes.all.current": 300})
    assert scheduler._free_bytes() == 1200


def test_prompts_that_are_read_a_few_at_a_time_give_the_models_own_logits(tiny, monkeypatch, calls):
    model, examples = load(tiny("llama"), dtype="fp16"), answered(10, steps=3)
    monkeypatch.setattr(kv_cache, "PREFILL_TOKENS", 3 * max(len(example.prompt) for example in examples))
    calls.clear()
    forced(model, examples, steps=1)
    assert calls["flash"] == 4 * model.config.num_hidden_layers
    assert (
        error(forced(model, examples, steps=3).flatten(0, 1), dense_logits(reference(tiny("llama")), examples)) < 0.01
    )


@slow
@pytest.mark.simulated
def test_decoding_reads_at_most_twice_the_cache_that_is_filled(tiny):
    from simulated_cuda import counts

    model = load(tiny("llama"), dtype="bf16")
    counts.clear()
    answers = sample(model, max_new_tokens=500, temperature=3)
    filled = sum(len(e.prompt) + t for e, answer in zip(EXAMPLES, answers, strict=True) for t in range(1, len(answer)))
    assert filled <= counts["flash_keys"] / model.config.num_hidden_layers <= 2 * filled


@slow
def test_with_no_room_beside_training_nothing_is_kept_and_each_capture_gets_room(tiny, monkeypatch, calls):
    model, examples = load(tiny("llama"), dtype="fp16"), answered(3, steps=4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1000, 100_000))
    calls.clear()
    for _ in range(2):
        found = forced(model, examples, steps=4)
        assert model._scheduler._graphs is None and model._scheduler._copy.nbytes == 0
    assert calls["empty_cache"] == calls["capture_begin"] == 2
    assert error(found.flatten(0, 1), dense_logits(reference(tiny("llama")), examples)) < 0.01


@slow
def test_a_cache_that_is_dropped_is_freed_at_once(tiny, monkeypatch):
    model = load(tiny("llama"), dtype="fp16")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**9, 100_000))
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            sample(model, max_new_tokens=4)
        caches = [found for found in gc.get_objects() if type(found) is Cache and found.rows == len(EXAMPLES)]
    finally:
        gc.enable()
    assert caches == []


@slow
@pytest.mark.parametrize(("training", "steps", "kept"), [(6, 2, True), (8, 2, False), (6, 1, False)])
def test_a_large_cache_is_kept_where_it_fits_beside_training(tiny, monkeypatch, training, steps, kept):
    """In tenths of the GPU, of which the cache takes two. The first step's peak lacks the optimizer's moments."""
    model = load(tiny("llama"), dtype="fp16")
    sample(model, max_new_tokens=4)
    supply = model._scheduler
    tenth = supply._held() // 2
    supply._graphs, supply._peak_of_rest = None, 0
    for _ in range(steps):
        list(model.accumulate([]))
    supply._copy.empty()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**9, 10 * tenth))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: training * tenth + supply._held())
    for _ in range(3):
        sample(model, max_new_tokens=4)
        assert (supply._graphs is not None) == kept


@slow
def test_a_step_that_waits_only_with_many_rows_is_run_without_a_graph(tiny, monkeypatch, calls, capsys):
    expected, step = cpu_answers(tiny()), Cache.step

    def waiting_step(cache, net, tokens, span):
        if len(tokens) > 8:
            tokens.tolist()
        return step(cache, net, tokens, span)

    monkeypatch.setattr(Cache, "step", waiting_step)
    assert sample(load(tiny())) == expected
    assert "12 rows are decoded without a CUDA graph (called a synchronizing" in capsys.readouterr().out
    assert calls["capture_end failed"] == 0


@slow
def test_one_models_graphs_outlive_anothers(tiny):
    first, second, examples = load(tiny(), dtype="fp16"), load(tiny(), dtype="fp16"), answered(3, steps=4)
    torch._C._cuda_clearCublasWorkspaces()
    first._scheduler._graphs = second._scheduler._graphs = None
    expected = forced(first, examples, steps=4)
    forced(second, examples, steps=4)
    first._scheduler._graphs = None
    torch.cuda.empty_cache()
    torch.testing.assert_close(forced(second, examples, steps=4), expected)


@slow
def test_an_old_graph_is_not_collected_during_a_capture(tiny, monkeypatch):
    model, examples = load(tiny(), dtype="fp16"), answered(3, steps=4)
    forced(model, examples, steps=4)
    old, step = [model._scheduler._graphs], Cache.step
    assert isinstance(old[0], Graphs)

    def littering_step(*args, **kwargs):
        if old and torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(10 * gc.get_threshold()[0])]
        return step(*args, **kwargs)

    monkeypatch.setattr(Cache, "step", littering_step)
    forced(model, [*examples, *examples], steps=4)
    assert not old and gc.isenabled()


# --- Beams ---


@slow
@pytest.mark.parametrize("family", ["t5", "llama", "mamba"])  # A decoder's rows outgrow the cache that its graphs read.
def test_beams_find_what_they_do_on_the_cpu(tiny, family):
    examples = examples_of(random_rows(4), seq2seq=family == "t5")
    args = seq2seq_ft.Args(model="", beams=3, max_new_tokens=6)
    with on_cpu():
        expected = seq2seq_ft.beam_search(load(tiny(family)), examples, args)
    assert seq2seq_ft.beam_search(load(tiny(family)), examples, args) == expected
