"""Whole runs on the device. Between them they cover each script, family, 16-bit type and way to use two ranks."""

import shutil
from pathlib import Path

import jobs
import pytest
import torch
from devices import EVERY_PATH, FASTEST_WAY, SIMULATED
from helpers import metrics, random_rows, ranking_rows, run, weights, write_rows

import common
import promptkd
from _common.decoding.decoders import OwnCacheDecoder
from _common.decoding.scheduler import Decoding
from _common.model.forward import Paths

slow = pytest.mark.slow
two_ranks = pytest.mark.two_ranks
FSDP = {"parallel": "fsdp"}
OFFLOAD = {"parallel": "fsdp", "cpu_offload": True}
LORA = {"tune": "lora", "lr": 0.01}
ROUNDING = {"bf16": 0.04, "fp16": 0.01}


def flags_for(script, families, tiny, tmp_path):
    """Three steps, of 5, 1 and 5 rows. So two ranks have 3 and 2, and then one of them has none."""
    rows, dev = random_rows(6), random_rows(3, seed=1)
    if script == "rank_ft":  # A query gives two pairs.
        rows, dev = ranking_rows(3), ranking_rows(6, seed=1)[3:]
    flags = {"train": write_rows(tmp_path / "train.jsonl", rows), "batch_size": 5, "micro_batch_size": 2}
    flags |= {"dev": write_rows(tmp_path / "dev.jsonl", dev), "eval_every": 3}
    flags |= {"steps": 3, "max_new_tokens": 6, "dropout": 0, "lr": 0.002}
    if script == "rank_ft":
        flags |= {"template": "{query} {document}", "relevant_token": "a"}
    if len(families) == 1:
        return flags | {"model": folder(tiny, families[0], seed=0)}
    teacher, student = folder(tiny, families[0], seed=1), folder(tiny, families[1], seed=0)
    return flags | {"teacher": teacher, "student": student, "no_baselines": True}


def folder(tiny, family, seed):
    """Every expert is used, and no ReLU. Otherwise rounding flips a gate, and so few tokens don't hide that."""
    smooth = {"mixtral": {"num_experts_per_tok": 4}, "t5": {"feed_forward_proj": "gelu"}}
    return tiny(family, seed, **smooth.get(family, {}))


def case(script, families, dtype, ranks, **flags):
    name = "-".join([script, *families.split(), dtype, str(ranks), *flags])
    marks = [two_ranks, *[pytest.mark.ddp] * ("parallel" not in flags)] if ranks > 1 else []
    return pytest.param(script, families.split(), dtype, ranks, flags, id=name, marks=marks)


@slow
@pytest.mark.parametrize(
    ("script", "families", "dtype", "ranks", "own"),
    [
        case("promptkd", "qwen3 gpt2", "bf16", 2),
        case("promptkd", "gemma3 llama", "bf16", 2, **OFFLOAD),
        case("kd", "mixtral qwen3", "bf16", 2, **FSDP, on_policy=1),
        case("kd", "llama gpt2", "fp16", 1, **LORA, seqkd=True),
        case("sft", "gemma3", "fp16", 2, **LORA),
        case("sft", "mixtral", "bf16", 1, **FSDP, activation_checkpointing=True, no_baselines=True),
        case("seq2seq_ft", "t5", "bf16", 2, **FSDP, beams=2),
        case("rank_ft", "t5", "fp16", 2),
        case("examples.forks.context_kd", "llama llama", "bf16", 2, **FSDP, max_teacher_prompt_length=16),
        case("examples.forks.minillm", "qwen3 llama", "bf16", 2, **FSDP, round_batches=2, ratio_clip=1),
        case("examples.forks.opd", "qwen3 llama", "bf16", 1),
        case("examples.forks.distillm", "llama gpt2", "fp16", 1, method="distillm2"),
    ],
)
def test_a_run_takes_the_fast_paths_and_agrees_with_the_cpu(tiny, tmp_path, script, families, dtype, ranks, own):
    flags = flags_for(script, families, tiny, tmp_path) | own
    device, cpu = tmp_path / "device", tmp_path / "cpu"
    job = jobs.finish(script, device, ranks, faults=[jobs.start_with_a_low_loss_scale], dtype=dtype, **flags)

    paths, way = (Paths(head=True), Decoding(OwnCacheDecoder)) if families == ["t5"] else (EVERY_PATH, FASTEST_WAY)
    assert "but slower" not in job.said and "Warning" not in job.said, job.said
    assert len(job.reports) == ranks
    for report in job.reports:
        assert not report["cudnn"]
        assert {found for found, _ in report["models"]} == {repr(paths)}
        assert {found for _, found in report["models"] if found} == {repr(way)} or script == "rank_ft"
    if paths.flash:  # Under FSDP the model is still in main memory when it is probed.
        assert job.reports[0]["probed_on"].count(["cuda", True]) == len(families)

    assert jobs.repeat_on_cpu(job, script, cpu, **flags) >= 0.6
    for name, split in (("loss", "train"), ("grad_norm", "train"), ("loss", "dev")):
        slack = 3 if name == "grad_norm" else 1
        expected = pytest.approx(metrics(cpu, name, split), rel=slack * ROUNDING[dtype])
        assert metrics(device, name, split) == expected, (name, split)


@slow
def test_a_released_script_runs_whole_on_the_device(tiny, stored, tmp_path, monkeypatch):
    released = min(stored.glob("runs/*/code/*/promptkd.py"))
    shutil.copy(released, tmp_path / "old_fork.py")
    monkeypatch.syspath_prepend(tmp_path)
    flags = flags_for("promptkd", ["llama", "gpt2"], tiny, tmp_path) | {"no_baselines": None}
    job = jobs.finish("old_fork", tmp_path / "device", dtype="bf16", **flags)
    assert "but slower" not in job.said
    jobs.repeat_on_cpu(job, "old_fork", tmp_path / "cpu", **flags)
    assert metrics(tmp_path / "device", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), rel=0.04)


@slow
def test_scores_stored_on_the_device_train_as_the_cpus_do(tiny, tmp_path):
    flags = flags_for("kd", ["llama", "gpt2"], tiny, tmp_path) | {"store_top_k": 4, "best_metric": "divergence"}
    job = jobs.finish("examples.forks.stored_kd", tmp_path / "device", dtype="bf16", store=tmp_path / "a", **flags)
    jobs.repeat_on_cpu(job, "examples.forks.stored_kd", tmp_path / "cpu", store=tmp_path / "b", **flags)
    assert metrics(tmp_path / "device", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), rel=0.04)


@slow
def test_a_teacher_with_another_tokenizer_on_the_device_agrees_with_the_cpu(tiny, tmp_path):
    flags = flags_for("kd", ["llama", "gpt2"], tiny, tmp_path) | {"on_policy": 0, "best_metric": "divergence"}
    flags |= {"teacher": tiny("llama", 1, spell={"merges": ("Ġ a", "Ġ b", "Ġ c")})}
    flags |= {"student": tiny(spell={"merges": ("a Ġ", "Ġ c", "Ġc Ġ")})}
    job = jobs.finish("examples.forks.cross_tokenizer", tmp_path / "device", dtype="bf16", **flags)
    assert "but slower" not in job.said
    jobs.repeat_on_cpu(job, "examples.forks.cross_tokenizer", tmp_path / "cpu", **flags)
    for name, split in (("loss", "train"), ("divergence", "dev")):
        expected = metrics(tmp_path / "cpu", name, split)
        assert min(expected) > 0 and metrics(tmp_path / "device", name, split) == pytest.approx(expected, rel=0.04)


@slow
@pytest.mark.parametrize("own", [LORA, OFFLOAD], ids=["lora", "offload"])
def test_a_moving_teacher_on_the_device_agrees_with_the_cpu(tiny, tmp_path, own):
    flags = flags_for("kd", ["llama", "llama"], tiny, tmp_path) | own | {"teacher": None, "ema_rate": 0.3}
    flags |= {"teacher_system": "k l m", "max_teacher_prompt_length": 20}
    job = jobs.finish("examples.forks.context_kd", tmp_path / "device", dtype="bf16", **flags)
    jobs.repeat_on_cpu(job, "examples.forks.context_kd", tmp_path / "cpu", **flags)
    assert metrics(tmp_path / "device", "loss") == pytest.approx(metrics(tmp_path / "cpu", "loss"), rel=0.04)


@slow
@pytest.mark.parametrize(
    ("script", "families", "dtype", "ranks", "own"),
    [case("promptkd", "gpt2 gpt2", "bf16", 1), case("sft", "llama", "fp16", 2, parallel="fsdp")],
)
def test_a_stopped_run_resumes_to_the_same_weights(tiny, tmp_path, script, families, dtype, ranks, own):
    flags = flags_for(script, families, tiny, tmp_path) | own | {"dtype": dtype, "dropout": 0.1, "eval_every": 0}
    jobs.finish(script, tmp_path / "whole", ranks, **flags)
    assert "on SIGUSR1" in jobs.start(script, tmp_path / "parts", ranks, [jobs.stop_in_step_2], **flags).said
    assert "after step 2" in jobs.finish(script, tmp_path / "parts", ranks, **flags).said
    whole, parts = weights(tmp_path / "whole"), weights(tmp_path / "parts")
    if SIMULATED:
        torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    else:  # A GPU adds up some gradients in no fixed order.
        difference = torch.cat([(parts[key] - whole[key]).flatten() for key in whole])
        assert difference.abs().mean() < 0.05 * flags["lr"]


@slow
@two_ranks
def test_a_hung_collective_ends_the_job_but_slow_work_on_rank_0_does_not(tiny, tmp_path):
    flags = flags_for("sft", ["gpt2"], tiny, tmp_path) | FSDP | {"dtype": "bf16", "eval_every": 1}
    job = jobs.start("sft", tmp_path / "run", 2, [jobs.slow_down_rank_0, jobs.hang_rank_1_before_step_2], **flags)
    assert job.said.count("slow ") == 3, job.said
    assert len(metrics(tmp_path / "run")) == 1 and Path(tmp_path, "run/best").exists()
    assert job.statuses[0] not in (0, None) and job.statuses[1] is None
    assert "timed out" in job.said.lower() or "timeout" in job.said.lower()


@slow
@two_ranks
def test_a_rank_whose_answers_take_longer_than_a_collective_may_is_waited_for(tiny, tmp_path):
    flags = flags_for("sft", ["gpt2"], tiny, tmp_path) | FSDP | {"dtype": "bf16"}
    assert "slow decoder" in jobs.finish("sft", tmp_path / "run", 2, faults=[jobs.slow_down_decoding], **flags).said


def test_a_warm_step_makes_no_capture_and_never_empties_the_allocator(tiny, tmp_path, calls, monkeypatch, capsys):
    steps, log = [], common.Run.log
    monkeypatch.setattr(common.Run, "log", lambda *args: (steps.append(calls.copy()), calls.clear(), log(*args)))
    flags = flags_for("promptkd", ["llama", "llama"], tiny, tmp_path) | {"eval_every": 2, "steps": 5}
    run(promptkd, tmp_path / "run", dtype="bf16", **flags)
    assert "but slower" not in capsys.readouterr().out
    # The third and fifth include an evaluation. The first of those records its greedy pick.
    assert [step["capture_begin"] > 0 for step in steps] == [True, False, True, False, False]
    assert all(step["replay"] and not step["empty_cache"] for step in steps)
