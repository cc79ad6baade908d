"""Fused operators, and --compile."""

import inspect
import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from helpers import dense_kl, dense_logits, examples_of, load, metrics, random_rows, reference, run, write_rows
from torch.testing import assert_close
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import common
import kd
import promptkd
from _common.model import fusion

EXAMPLES = examples_of(random_rows(5))


class Gated(LlamaRMSNorm):
    def forward(self, x, gate=1):
        return super().forward(x * gate)


class EpsilonOutside(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize(
    ("kind", "is_fused"),
    [
        (LlamaRMSNorm, True),
        (T5LayerNorm, True),
        (CohereLayerNorm, False),
        (Gated, False),
        (EpsilonOutside, False),
    ],
)
def test_only_a_plain_rms_norm_is_fused(kind, is_fused):
    torch.manual_seed(0)
    norm, x = kind(16), torch.randn(3, 16)
    norm.weight.data.normal_()
    expected = norm(x)
    fusion.fuse_operators(norm)
    assert (type(norm) is fusion.RMSNorm) == is_fused
    assert_close(norm(x), expected)


@pytest.mark.parametrize("kind", [LlamaRMSNorm, T5LayerNorm, Olmo2RMSNorm])
@pytest.mark.parametrize(("weights", "states"), [(torch.float16, torch.float32), (torch.float32, torch.bfloat16)])
def test_mixed_types_give_the_models_own_result_and_type(kind, weights, states):
    norm, x = kind(16).to(weights), 1e6 * torch.randn(3, 16, generator=torch.Generator().manual_seed(0)).to(states)
    expected = norm(x)
    fusion.fuse_operators(norm)
    assert_close(pickle.loads(pickle.dumps(norm))(x), expected)


@pytest.fixture
def backend(monkeypatch):
    """Sets what stands behind torch.compile, since its own backend takes minutes for a whole run."""
    monkeypatch.setattr(fusion, "_compiles", {})
    torch._dynamo.reset()
    compiler = fusion._compiler()
    return lambda function: monkeypatch.setattr(fusion, "_compiler", lambda: partial(compiler, backend=function))


@pytest.mark.slow
def test_a_compiled_run_is_the_same_and_compiles_nothing_after_its_third_step(tiny, tmp_path, backend, monkeypatch):
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(29))
    flags = {"teacher": tiny("qwen3", 1), "student": tiny("qwen3"), "train": rows, "steps": 12, "eval_every": 0}
    flags |= {"batch_size": 6, "micro_batch_tokens": 40, "dropout": 0, "lr": 0.003}
    plain = run(promptkd, tmp_path / "plain", **flags)

    graphs, step, log = Counter(), [1], common.Run.log
    monkeypatch.setattr(common.Run, "log", lambda *args: (step.append(args[1] + 1), log(*args)))
    backend(lambda graph, _: (graphs.update(step[-1:]), graph.forward)[1])
    compiled = run(promptkd, tmp_path / "compiled", compile=True, **flags)
    assert graphs[1] and not any(graphs[number] for number in range(4, 12))
    assert graphs[12] == 1  # The last step's loss has no anchor.
    assert list(fusion._compiles.values()) == [True, True]
    for name in ("tokens", "loss", "prompt_loss", "grad_norm"):
        assert metrics(compiled, name) == pytest.approx(metrics(plain, name), rel=1e-3)


@pytest.mark.slow
def test_a_compiled_loss_and_its_gradients_equal_the_dense_ones(tiny, backend):
    model, teacher, exact = load(tiny("gemma2")), load(tiny("llama"), trained=False), reference(tiny("gemma2"))
    model.args.compile, batch = True, common.Batch(EXAMPLES)
    loss = common.chunked(promptkd.student_losses, model(batch), teacher(batch))["loss"]
    expected = dense_kl(dense_logits(exact, EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES)).sum()
    (loss + expected).backward()
    assert list(fusion._compiles.values()) == [True]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in exact.named_parameters():
        assert_close(model.weights[f"hf.{name}"].grad, weight.grad.float(), atol=2e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_compiler_that_is_wrong_is_caught_and_named(tiny, backend, capsys):
    def wrong(graph, _):
        return lambda *inputs: [1.1 * x if torch.is_tensor(x) and x.is_floating_point() else x for x in graph(*inputs)]

    backend(wrong)
    model, teacher, batch = load(tiny(), compile=True), load(tiny("llama"), trained=False), common.Batch(EXAMPLES)
    loss = common.chunked(promptkd.student_losses, model(batch), teacher(batch))["loss"]
    expected = dense_kl(dense_logits(reference(tiny()), EXAMPLES), dense_logits(reference(tiny("llama")), EXAMPLES))
    assert loss.item() == pytest.approx(expected.sum().item(), rel=1e-5)
    said = capsys.readouterr().out
    assert all(f"runs without {path} (its" in said for path in ("compiled decoding", "compiled layers", "compiling"))


@pytest.mark.slow
def test_a_student_with_lora_does_not_run_its_teachers_graph(tiny, rows, tmp_path, backend):
    flags = {"teacher": tiny("llama"), "student": tiny("llama"), "train": rows, "tune": "lora", "lr": 0.03}
    flags |= {"dev": write_rows(tmp_path / "dev.jsonl", random_rows(3, seed=1)), "best_metric": "loss"}
    flags |= {"kd_ratio": 0.5, "steps": 2, "eval_every": 1, "dropout": 0}
    expected = metrics(run(kd, tmp_path / "plain", **flags), "loss", "dev")
    backend("eager")
    assert metrics(run(kd, tmp_path / "compiled", compile=True, **flags), "loss", "dev") == pytest.approx(expected)


@pytest.mark.slow
def test_a_student_that_starts_as_its_teacher_keeps_its_compiled_loss(tiny, backend):
    backend("eager")
    model, batch = load(tiny()), common.Batch(EXAMPLES)
    model.args.compile = True
    assert common.chunked(promptkd.student_losses, model(batch), model(batch))["loss"] == 0
    assert list(fusion._compiles.values()) == [True]


def test_a_compiler_that_is_wrong_only_in_the_backward_pass_is_caught(tiny, monkeypatch, capsys):
    def compile_badly(function, **_):
        def run(hidden, *rest, **options):
            return function(2 * hidden - hidden.detach(), *rest, **options)

        return run

    monkeypatch.setattr(fusion, "_compiler", lambda: compile_badly)
    load(tiny("llama"), compile=True)
    assert "runs without compiled layers (its gradients differ" in capsys.readouterr().out


@pytest.mark.parametrize(("family", "is_fused"), [("llama", True), ("cohere", False)])  # Cohere's pairs are neighbours.
def test_only_the_usual_rotary_embedding_is_fused_and_only_for_a_while(tiny, family, is_fused):
    hf = reference(tiny(family))
    module = inspect.getmodule(hf)
    own = module.apply_rotary_pos_emb
    with fusion.fused_rope(hf):
        assert (module.apply_rotary_pos_emb is not own) == is_fused
    assert module.apply_rotary_pos_emb is own
