"""The parameter-efficient modes, against their formulas."""

import pytest
import torch
import transformers
from helpers import dense_logits, disturbed, examples_of, load, our_logits, random_rows, reference, run, weights
from torch.testing import assert_close

import common
import promptkd
import sft
from _common.tuning.modes import KroneckerLinear

MODES = ["lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"]
FAMILIES = ["gpt2", "gpt_neox", "llama", "opt", "flan", "bart"]
EXAMPLES = examples_of(random_rows(4))


def gradients(model):
    torch.manual_seed(2)
    our_logits(model, EXAMPLES, dropout=True).square().mean().backward()
    return {name: weight.grad for name, weight in model.weights.items()}


def modes_on_families():
    """Every pair. The quick tests take one decoder and one encoder-decoder for each mode, in turn."""
    for turn, mode in enumerate(MODES):
        quick = (FAMILIES[turn % 4], FAMILIES[4 + turn % 2])
        for family in FAMILIES:
            yield pytest.param(mode, family, marks=() if family in quick else pytest.mark.slow)


@pytest.mark.parametrize(("mode", "family"), list(modes_on_families()))
def test_a_mode_changes_the_model_decodes_checkpoints_and_reloads(tiny, tmp_path, mode, family):
    model, base = disturbed(tiny(family), tune=mode), dense_logits(reference(tiny(family)), EXAMPLES).float()
    logits = our_logits(model, EXAMPLES)
    assert (logits - base).abs().max() > 0.01
    assert all(not name.startswith("hf.") or (mode == "bitfit" and name.endswith("bias")) for name in model.weights)
    assert_close(torch.cat([our_logits(model, [example]) for example in EXAMPLES]), logits, atol=2e-4, rtol=0)

    with model.decoder(EXAMPLES, 2) as decoder:
        first = decoder.next_logits(None)
        second = decoder.next_logits(torch.tensor([e.answer[0] for e in EXAMPLES], device=common.device()))
    assert type(decoder) is not common.Decoder
    expected = our_logits(model, [example.with_answer(example.answer[:2]) for example in EXAMPLES])
    assert_close(torch.stack([first, second], 1).flatten(0, 1).cpu(), expected, atol=2e-4, rtol=0)

    plain = gradients(model)
    assert all(gradient.abs().sum() > 0 for name, gradient in plain.items() if not name.endswith("bias"))
    assert_close(gradients(disturbed(tiny(family), tune=mode, activation_checkpointing=True)), plain)

    model.save(tmp_path)
    assert_close(our_logits(model, EXAMPLES), logits)  # Merging has left the live model alone.
    assert_close(our_logits(load(tmp_path, trained=False), EXAMPLES), logits, atol=2e-4, rtol=0)
    if (tmp_path / "tuning.json").exists():
        assert mode not in ("lora", "ia3")
        with pytest.raises((OSError, ValueError)):  # and not the untuned model, silently
            transformers.AutoModel.from_pretrained(tmp_path)
    else:
        assert_close(dense_logits(reference(tmp_path), EXAMPLES).float(), logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "flan"])
@pytest.mark.parametrize("mode", ["lora", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"])
def test_these_modes_start_as_the_pretrained_model(tiny, mode, family):
    expected = dense_logits(reference(tiny(family)), EXAMPLES).float()
    assert_close(our_logits(load(tiny(family), tune=mode), EXAMPLES), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_runs_in_bf16_with_its_own_weights_in_fp32(tiny, mode, family):
    model = load(tiny(family), tune=mode, dtype="bf16")
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients(model).values())
    exact = our_logits(load(tiny(family), tune=mode), EXAMPLES)
    assert (our_logits(model, EXAMPLES) - exact).norm() < 0.15 * exact.norm()
    assert all(promptkd.sample(model, EXAMPLES, (0, 0), promptkd.Args(teacher="", student="", max_new_tokens=3)))


def test_a_prefix_is_a_cache_that_takes_no_positions(tiny):
    model, plain = load(tiny("llama"), tune="prefix", tune_size=3), reference(tiny("llama"), torch.float32)
    cache = transformers.DynamicCache()
    for layer, table in enumerate(model.weights.values()):
        keys, values = (half.view(3, 2, 8).transpose(0, 1)[None] for half in table.detach().cpu().chunk(2, 1))
        cache.update(keys, values, layer)
    example = EXAMPLES[0]
    ids = torch.tensor([example.prompt + example.answer[:-1]])
    expected = plain(ids, past_key_values=cache, position_ids=torch.arange(ids.shape[1])[None]).logits
    assert_close(our_logits(model, [example]), expected[0, -len(example.answer) :], atol=1e-4, rtol=0)


def test_prompts_from_text_in_the_encoder_and_the_decoder(tiny):
    model = load(tiny("bart"), tune="prompt", tune_init="a b", tune_size=3, tune_decoder_size=1)
    example = EXAMPLES[0]
    ids = {"input_ids": [3, 4, 3, *example.prompt], "decoder_input_ids": [3, 1, *example.answer[:-1]]}
    expected = reference(tiny("bart"), torch.float32)(**{name: torch.tensor([x]) for name, x in ids.items()}).logits
    assert_close(our_logits(model, [example]), expected[0, 1:], atol=1e-4, rtol=0)


def test_the_parallel_adapter_and_compacter_follow_their_formulas(tiny):
    model = disturbed(tiny("llama"), tune="parallel-adapter")
    down, b1, up, b2 = list(model.weights.values())[:4]
    x = torch.randn(5, 32, device=common.device())
    expected = reference(tiny("llama"), torch.float32).to(x.device).model.layers[0].mlp(x)
    assert_close(model._net.hf.model.layers[0].mlp(x), expected + 4 * ((x @ down.T + b1).relu() @ up.T + b2))

    layer, x = KroneckerLinear(6, 4, torch.nn.Parameter(torch.randn(2, 2, 2))), torch.randn(5, 6)
    assert_close(layer(x), x @ sum(torch.kron(layer.shared[i], torch.outer(layer.u[i], layer.v[i])) for i in range(2)))


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ({"tune": "lora"}, 2 * 2 * (8 * 32 + 32 * 8)),
        ({"tune": "prompt"}, 16 * 32),
        ({"tune": "prefix"}, 2 * 16 * 64),
        ({"tune": "prefix", "tune_bottleneck": 5}, 16 * 32 + (32 * 5 + 5) + (5 + 1) * 2 * 2 * 32),
        ({"tune": "ia3"}, 2 * (32 + 32 + 128)),
        ({"tune": "adapter", "tune_size": 4}, 2 * 2 * (2 * 32 * 4 + 4 + 32)),
        ({"tune": "parallel-adapter"}, 2 * (2 * 32 * 16 + 16 + 32)),
        ({"tune": "compacter"}, 8 + 2 * 2 * (2 * (32 + 2) + 2 + 32)),
        ({"tune": "bitfit"}, 2 * (32 + 96 + 32 + 32 + 128 + 32) + 32),
    ],
)
def test_trainable_counts_on_gpt2(tiny, flags, count):
    assert sum(weight.numel() for weight in load(tiny(), **flags).weights.values()) == count


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("bloom", {"tune": "prefix"}, "--tune prefix: Bloom"),
        ("mamba", {"tune": "lora"}, "no 'q' projections"),
        ("gpt2", {"tune": "compacter", "tune_factors": 3}, "--tune-factors 3 must divide"),
        ("gpt2", {"tune": "prompt", "tune_decoder_size": 2}, "for encoder-decoders"),
        ("gpt2", {"tune": "lora", "tune_alpha": 0.0}, "--tune-alpha 0 would scale"),
        ("gpt2", {"tune": "prefix", "tune_size": 10**6, "tune_bottleneck": 10**12}, "GiB.* Lower --tune-size"),
    ],
)
def test_a_mode_that_does_not_fit_is_refused(tiny, family, flags, message):
    with pytest.raises(common.Mistake, match=message):
        load(tiny(family), **flags)


def test_a_trained_prompt_goes_on_training_or_stays_frozen(tiny, rows, tmp_path):
    given = {"train": rows, "steps": 2, "lr": 0.01, "eval_every": 0}
    first = run(sft, tmp_path / "a", model=tiny(), tune="prompt", tune_size=3, **given)
    more, whole = (
        weights(run(sft, tmp_path / mode, model=first / "final", tune=mode, **given)) for mode in ("prompt", "full")
    )
    for name, weight in weights(first).items():
        is_prompt = name.startswith("tuning")
        assert torch.equal(more[name], weight) != is_prompt
        assert torch.equal(whole[name], weight) == is_prompt
    with pytest.raises(common.Mistake, match="tuned with --tune prompt"):
        run(sft, tmp_path / "c", model=first / "final", tune="lora", **given)


def test_a_size_past_all_reason_is_refused_as_a_flag():
    with pytest.raises(common.Mistake, match="--tune-size is 1000000000000, but must be from 1 to"):
        common.parse_flags(common.Args, ["--tune-size", "1000000000000"])


def test_flags_without_effect_are_named(tiny, tmp_path, capsys):
    load(tiny(), tune="prompt", tune_size=3).save(tmp_path)
    load(tmp_path, tune="prompt", tune_size=3)
    assert not capsys.readouterr().err
    load(tmp_path, tune="prompt", tune_size=4)
    assert "--tune-size has no effect" in capsys.readouterr().err
