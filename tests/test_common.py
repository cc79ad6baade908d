"""What common.py itself holds: the model, its logits, and pairs of models."""

import io
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from helpers import (
    SMALL,
    VOCABULARY,
    dense_kl,
    dense_logits,
    examples_of,
    labels_of,
    load,
    metrics,
    our_logits,
    random_rows,
    reference,
    run,
    with_one_stop,
    write_rows,
)
from torch.testing import assert_close

import common
import kd
import promptkd
import sft
from _common.model.forward import Paths
from examples.forks import minillm, opd

EXAMPLES = examples_of(random_rows(5))


def pair(teacher, student):
    models = [common.Model(name, common.Args(**SMALL)) for name in (teacher, student)]
    common.pair_models(*models)
    return models


def test_tokenizers_of_one_size_with_two_ids_exchanged_are_refused(tiny):
    swapped = [*VOCABULARY[:10], VOCABULARY[11], VOCABULARY[10], *VOCABULARY[12:]]
    with pytest.raises(common.Mistake, match="'h' is id 10 to the student and 11 to the teacher.*--seqkd"):
        pair(tiny(tokenizer={"vocabulary": swapped}), tiny())


def test_answers_stop_on_either_models_stop_tokens(tiny):
    teacher, student = pair(tiny(tokenizer={"eos": "m"}), tiny())
    assert student.stop_ids == teacher.stop_ids == [0, 15]


def test_the_tokenizer_flag_does_not_hide_a_teachers_different_ids(tiny):
    teacher, args = tiny(tokenizer={"vocabulary": VOCABULARY[::-1]}), common.Args(tokenizer=tiny())
    assert common.tokenizer_difference(common.Model(teacher, args, trained=False), common.Model(tiny(), args))


@pytest.mark.parametrize("chunked_head", [True, False])
def test_states_are_the_last_hidden_states_on_any_path(tiny, chunked_head):
    model, plain = load(tiny("llama")), reference(tiny("llama"), torch.float32).model
    model._net.take(Paths(head=chunked_head))
    rows = [plain(torch.tensor([e.prompt + e.answer])).last_hidden_state[0, len(e.prompt) - 1 : -1] for e in EXAMPLES]
    assert_close(model(common.Batch(EXAMPLES)).states, torch.cat(rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@torch.no_grad()
def test_a_frozen_model_follows_its_weights_when_a_script_moves_them(tiny, parallel, request):
    request.addfinalizer(lambda: dist.is_initialized() and dist.destroy_process_group())
    student, teacher = load(tiny(), parallel=parallel), load(tiny(seed=1), trained=False, parallel=parallel)
    assert not torch.allclose(our_logits(teacher, EXAMPLES), our_logits(student, EXAMPLES), atol=0.1)
    for name, weight in teacher.weights.items():
        weight.copy_(student.weights[name])
    assert_close(our_logits(teacher, EXAMPLES), our_logits(student, EXAMPLES))


def test_a_frozen_model_can_keep_fp32_weights(tiny):
    teacher = common.Model(tiny(), common.Args(**SMALL | {"dtype": "bf16"}), trained=False, fp32=True)
    teacher.load()
    assert {weight.dtype for weight in teacher.weights.values()} == {torch.float32}
    expected = dense_logits(reference(tiny()), EXAMPLES)
    assert (our_logits(teacher, EXAMPLES) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("flags", "passes"),
    [({}, 1), ({"micro_batch_size": 8}, 3), ({"micro_batch_tokens": 0}, 3), ({"micro_batch_tokens": 1}, 20)],
)
def test_a_step_is_cut_by_tokens_unless_rows_are_asked_for(tiny, flags, passes):
    assert len(load(tiny(), **flags).micro_batches(examples_of(random_rows(20)))) == passes


def test_a_row_over_the_budget_costs_a_frozen_teacher_less_memory_and_no_gradient(tiny):
    found = []
    for budget in (1000, 4):
        teacher, kept = load(tiny("llama"), trained=False, micro_batch_tokens=budget), []
        prefix = teacher.embed([4, 5]).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            hidden = teacher(common.Batch(EXAMPLES[:1]), prefix=prefix).hidden
        hidden.square().sum().backward()
        found.append((sum(kept), prefix.grad))
    (whole, expected), (spared, gradient) = found
    assert spared < whole / 4
    assert_close(gradient, expected)


@pytest.mark.parametrize("script", [sft, kd, promptkd, minillm, opd])
def test_the_balancing_loss_is_trained_where_the_config_asks_for_it(tiny, rows, tmp_path, script):
    found = []
    for asks in (False, True):
        folder = tiny("mixtral", output_router_logits=asks, router_aux_loss_coef=0.5)
        models = {"model": folder} if script is sft else {"student": folder, "teacher": tiny()}
        (record,) = metrics(run(script, tmp_path / str(asks), train=rows, steps=1, eval_every=0, **models))
        found.append(record)
    assert found[1]["loss"] - found[0]["loss"] > 0.5  # It is least, 1 or more, where the experts are used evenly.
    assert found[1]["grad_norm"] != pytest.approx(found[0]["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("script", [kd, promptkd])
def test_the_baselines_are_the_two_models_own_losses_and_change_no_step(tiny, rows, tmp_path, script, capsys):
    flags = {"teacher": tiny(seed=1), "student": tiny(), "train": rows, "dev": rows, "steps": 2}
    out = run(script, tmp_path / "with", **flags)
    assert "untrained" in "".join(capsys.readouterr().out.splitlines()[-12:])
    examples = examples_of(random_rows(11))
    for split, folder in (("dev/untrained", tiny()), ("dev/teacher", tiny(seed=1))):
        expected = F.cross_entropy(dense_logits(reference(folder), examples), labels_of(examples))
        assert metrics(out, "loss", split) == pytest.approx([expected.item()], rel=1e-4)
    without = run(script, tmp_path / "without", no_baselines=True, **flags)
    assert metrics(without, split="dev/teacher") == [] and metrics(without, "loss") == metrics(out, "loss")


def test_a_standard_output_in_ascii_takes_any_text(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    monkeypatch.setattr(sys, "argv", ["script"])
    common.launch(lambda _: common.say("⟦é⟧"), common.Args)
    assert sys.stdout.buffer.getvalue() == rb"\u27e6\xe9\u27e7" + b"\n"


def template(user, reply):
    turn = "{% if m.role == 'user' %}USER{{ m.content }}{% else %}REPLY{{ m.content }}<eot>{% endif %}"
    whole = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}REPLY{% endif %}"
    return whole.replace("USER", user).replace("REPLY", reply)


def test_a_teacher_reads_and_answers_in_its_own_template(tiny, tmp_path):
    folders = {
        "student": tiny("llama", spell={"chat_template": template("U:", "|A:")}),
        "teacher": tiny("llama", seed=1, spell={"chat_template": template("[the user]", "[the bot]")}),
    }
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]
    rows = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    out = run(kd, tmp_path / "run", train=rows, dev=rows, steps=1, temperature=0, max_prompt_length=32, **folders)

    logits, prompts = {}, {}
    for role, folder in folders.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompts[role] = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        example = common.Example(prompts[role], tokenizer.encode("yes<eot>"))
        logits[role] = dense_logits(reference(folder), [example])
    expected = dense_kl(*(with_one_stop(logits[role], [0, 2]) for role in ("teacher", "student"))).mean()
    assert metrics(out, "loss") == pytest.approx([expected.item()], rel=1e-4)

    args = common.Args(**SMALL | {"max_prompt_length": 32})
    student, teacher = common.Model(folders["student"], args), common.Model(folders["teacher"], args, trained=False)
    common.pair_models(teacher, student)
    teacher.load()
    with teacher.decoder(common.Encoder(student, args)({"messages": chat}, False, Counter()), 1) as decoder:
        assert_close(decoder.next_logits(None), logits["teacher"][:1].float(), atol=1e-4, rtol=0)


def test_to_device_keeps_fractions():
    assert common.to_device([0.5, 1.5]).tolist() == [0.5, 1.5]
    assert common.to_device([]).dtype == common.to_device([1]).dtype == torch.long
