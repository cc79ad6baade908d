"""The decoders of common.py under the scripts' sampling loop, against generate()."""

import inspect
from dataclasses import replace

import pytest
import torch
import transformers
from helpers import DECODERS, END, examples_of, load, random_rows, reference

import common
import kd
import promptkd
import rank_ft
import seq2seq_ft
import sft
from _common.decoding.decoders import SlotDecoder
from _common.decoding.scheduler import Decoding
from _common.model.chunked_logits import linear
from examples.forks import context_kd, cross_tokenizer, distillm, minillm, opd, stored_kd

EXAMPLES = examples_of(random_rows(12))


def flags(**values):
    return promptkd.Args(teacher="", student="", **{"max_new_tokens": 12} | values)


def generated(folder, examples, **options):
    model, answers = reference(folder, torch.float32), []
    for example in examples:
        ids = torch.tensor([example.prompt])
        settings = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": END} | options
        out = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
        answers.append(out[1 if model.config.is_encoder_decoder else len(example.prompt) :])
    return answers


@pytest.mark.parametrize("family", [*DECODERS, "mistral", "mamba", "t5", "flan", "bart"])
def test_greedy_equals_generate(tiny, family):
    model = load(tiny(family))
    for penalty in (1.0, 3.0):  # A random model mostly repeats itself; the penalty makes it wander, and end.
        answers = promptkd.sample(model, EXAMPLES, (0, 0), flags(temperature=0, repetition_penalty=penalty))
        assert answers == generated(tiny(family), EXAMPLES, repetition_penalty=penalty)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gpt_oss", "falcon_h1"])
def test_a_model_that_cannot_be_packed_has_a_fixed_cache_and_equals_generate(small, family):
    model = load(small(family))
    assert model._scheduler.way == Decoding(SlotDecoder, padded=True)
    answers = promptkd.sample(model, EXAMPLES[:4], (0, 0), flags(temperature=0, max_new_tokens=16))
    assert answers == generated(small(family), EXAMPLES[:4], max_new_tokens=16)


@pytest.mark.parametrize("family", [*DECODERS, "t5", "bart"])
def test_cached_sampling_equals_recomputing_everything(tiny, family):
    model = load(tiny(family))
    assert model._scheduler.way.kind is not common.Decoder
    cached = promptkd.sample(model, EXAMPLES, (0, 0), flags(temperature=2))
    model._scheduler.way = Decoding(common.Decoder)
    assert promptkd.sample(model, EXAMPLES, (0, 0), flags(temperature=2)) == cached
    assert len(set(map(len, cached))) > 2  # so rows did leave the batch at different times
    assert all(END not in answer[:-1] and (answer[-1] == END or len(answer) == 12) for answer in cached)


@pytest.mark.parametrize("outputs", [24, 2**17], ids=["layer", "head"])
@pytest.mark.parametrize("transposed", [False, True])
@torch.no_grad()
def test_each_way_to_multiply_a_few_rows_equals_float64(outputs, transposed):
    torch.manual_seed(0)
    layer = transformers.pytorch_utils.Conv1D(outputs, 20) if transposed else torch.nn.Linear(20, outputs)
    matrix, bias = (layer.weight if transposed else layer.weight.T).double(), layer.bias.normal_().double()
    for rows in (1, 2, 8, 9, 64, 65):
        x = torch.randn(rows, 1, 20)
        torch.testing.assert_close(
            linear(x, layer.weight.T if transposed else layer.weight, layer.bias), (x.double() @ matrix + bias).float()
        )


def test_an_answer_depends_on_its_key_and_place_but_not_on_its_neighbours(tiny):
    model = load(tiny())
    together = promptkd.sample(model, EXAMPLES, (3, 7), flags())
    assert [promptkd.sample(model, [example], (3, 7), flags())[0] for example in EXAMPLES] == together
    assert promptkd.sample(model, EXAMPLES, (3, 8), flags()) != together
    assert promptkd.sample(model, [], (3, 7), flags()) == []


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.6}, {"top_k": 4}, {"top_p": 0.7}, {"temperature": 1.5, "top_k": 8, "top_p": 0.8}]
)
def test_frequencies_match_the_distribution(tiny, settings):
    args, count = flags(max_new_tokens=1, **settings), 6000
    logits = reference(tiny())(torch.tensor([EXAMPLES[0].prompt])).logits[:, -1]
    logits = transformers.TopKLogitsWarper(args.top_k or 99)(None, logits / args.temperature)
    expected = transformers.TopPLogitsWarper(args.top_p)(None, logits).softmax(-1)[0]
    answers = promptkd.sample(load(tiny()), [replace(EXAMPLES[0], place=i) for i in range(count)], (0, 1), args)
    found = torch.tensor(answers)[:, 0].bincount(minlength=16) / count
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


def test_sampling_has_no_dropout_and_sees_the_latest_weights(tiny):
    model, args = load(tiny(), dropout=0.5, activation_checkpointing=True), flags(temperature=0, repetition_penalty=3)
    promptkd.sample(model, EXAMPLES, (0, 0), flags(max_new_tokens=40))  # long enough for oneDNN's copy of the weights
    model(common.Batch(EXAMPLES), dropout=True)
    before = promptkd.sample(model, EXAMPLES, (0, 0), args)
    assert before == generated(tiny(), EXAMPLES, repetition_penalty=3.0)
    for name, weight in reference(tiny(seed=1), torch.float32).named_parameters():
        model.weights[f"hf.{name}"].data.copy_(weight)
    assert promptkd.sample(model, EXAMPLES, (0, 0), args) == generated(tiny(seed=1), EXAMPLES, repetition_penalty=3.0)


@pytest.mark.parametrize(
    ("name", "scripts"),
    [
        ("kl", [kd]),
        *((name, [kd, sft, seq2seq_ft]) for name in ("pick", "sampling_loop", "sample")),
        *((name, [kd, sft, seq2seq_ft, rank_ft]) for name in ("load", "adamw", "learning_rate", "update")),
    ],
)
def test_the_copies_of_a_function_are_identical(name, scripts):
    assert {inspect.getsource(getattr(script, name)) for script in scripts} == {
        inspect.getsource(getattr(promptkd, name))
    }


@pytest.mark.parametrize("fork", [context_kd, stored_kd, minillm, distillm, cross_tokenizer, opd])
def test_a_forks_copies_are_those_of_kd(fork):
    names = ["pick", "adamw", "learning_rate", "update"]
    names += [name for name in ("kl", "mixture", "jsd", "total_variation", "skew_kl", "load") if hasattr(fork, name)]
    if fork is not minillm:  # It samples from two models at once.
        names += ["sampling_loop", "sample"]
    for name in names:
        assert inspect.getsource(getattr(fork, name)) == inspect.getsource(getattr(kd, name))
