"""What holds for all five scripts: the work may be cut any way, and the same command again finishes the run."""

import dataclasses
import importlib
import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ON_CPU,
    ROOT,
    SMALL,
    argv,
    execute,
    metrics,
    random_rows,
    ranking_rows,
    read_lines,
    results,
    run,
    weights,
    write_rows,
)
from processes import (
    assert_identical,
    compile_without_a_backend,
    exhaust_memory_in_step,
    fill_disk_for_tokenizer,
    fill_disk_in_step,
    finish,
    free_port,
    kill_at_file_event,
    records,
    signal_in_step,
    snapshot,
    spawn,
)

import common
import sft

SCRIPTS = ["promptkd", "kd", "sft", "seq2seq_ft", "rank_ft"]


@pytest.fixture
def job(tiny, tmp_path):
    """Flags for a short run of a script. Its last batch of an epoch has one row, so some ranks get none."""

    def flags(script, **more):
        make = ranking_rows if script == "rank_ft" else random_rows
        train, dev = write_rows(tmp_path / "train.jsonl", make(9)), write_rows(tmp_path / "held.jsonl", make(5, seed=1))
        own = {
            "promptkd": {"teacher": tiny("llama", 1), "student": tiny(), "exposure_bias": True, "exposure_samples": 1},
            "kd": {"teacher": tiny("bloom", 1), "student": tiny("llama"), "on_policy": 0.5, "prompt_kl_weight": 1},
            "sft": {"model": tiny(), "temperature": 1},
            "seq2seq_ft": {"model": tiny("t5"), "beams": 2, "loss_mean": "sample"},
            "rank_ft": {"model": tiny("bart"), "template": "{query} m {document}", "relevant_token": "k"},
        }[script]
        shared = {"train": train, "dev": dev, "test": dev, "steps": 4, "eval_every": 2, "save_every": 1, "lr": 0.003}
        return own | shared | {"best_metric": "loss"} | more

    return flags


class WeightsRead(BaseException):
    pass


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*_, **__):
        raise WeightsRead

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", refuse)


def assert_equal_but_for_rounding(out, whole):
    for ours, theirs in zip(records(out), records(whole), strict=True):
        split = ours.pop("split")
        assert split == theirs.pop("split")
        if split.endswith(("/teacher", "/prompted")):  # Under FSDP it writes no answers.
            theirs = {name: theirs[name] for name in ours}
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    for ours, theirs in zip(*(read_lines(x / "predictions/held.jsonl") for x in (out, whole)), strict=True):
        assert ours.pop("score", 0) == pytest.approx(theirs.pop("score", 0), abs=0.02)
        assert ours == theirs


# --- The result doesn't depend on how the work is cut ---


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_micro_batches_ranks_and_sharding_change_nothing(job, tmp_path, script):
    flags = job(script, dropout=0, save_every=0)
    finish(script, tmp_path / "whole", **flags)
    for ranks, parallel, size in ((2, "ddp", 1), (3, "fsdp", 3)):
        out = tmp_path / f"{ranks}{parallel}"
        finish(script, out, ranks, parallel=parallel, micro_batch_size=size, eval_batch_size=size, **flags)
        assert_equal_but_for_rounding(out, tmp_path / "whole")


MODES = ["lora", "prompt", "prefix", "ia3", "adapter", "parallel-adapter", "compacter", "bitfit"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "mode"),
    [
        *(("promptkd", mode) for mode in MODES),
        *(("seq2seq_ft", mode) for mode in ("lora", "prompt", "prefix", "compacter")),
    ],
)
def test_every_mode_under_ddp_and_fsdp(job, tmp_path, script, mode):
    flags = job(script, dropout=0, tune=mode, tune_bottleneck=4 if mode == "prefix" else None, steps=3, eval_every=3)
    finish(script, tmp_path / "whole", **flags)
    for parallel in ("ddp", "fsdp"):
        finish(
            script,
            tmp_path / parallel,
            2,
            parallel=parallel,
            micro_batch_size=1,
            activation_checkpointing=True,
            **flags,
        )
        assert_equal_but_for_rounding(tmp_path / parallel, tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"dtype": "bf16"}, {"dtype": "fp16", "tune": "lora"}])
def test_sixteen_bits_under_fsdp_with_offload(job, tmp_path, flags):
    finish(
        "promptkd",
        tmp_path / "half",
        2,
        parallel="fsdp",
        cpu_offload=True,
        **job("promptkd", dropout=0, temperature=0, **flags),
    )
    finish("promptkd", tmp_path / "full", **job("promptkd", dropout=0, temperature=0, steps=1))
    assert metrics(tmp_path / "half", "guide_kl")[0] == pytest.approx(
        metrics(tmp_path / "full", "guide_kl")[0], rel=0.2
    )


@pytest.mark.slow
def test_seqkd_on_two_ranks(job, tmp_path):
    flags = job("kd", seqkd=True, on_policy=0, dropout=0)
    finish("kd", tmp_path / "one", **flags)
    finish("kd", tmp_path / "two", 2, parallel="fsdp", eval_batch_size=2, **flags)
    assert read_lines(tmp_path / "one/seqkd.jsonl") == read_lines(tmp_path / "two/seqkd.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("way", [{}, {"parallel": "fsdp", "activation_checkpointing": True}], ids=["ddp", "fsdp"])
def test_compile_changes_nothing_and_saves_plain_names(job, tmp_path, way):
    flags = job("sft", dropout=0, dev=None, eval_every=0, steps=2)
    finish("sft", tmp_path / "plain", **flags)
    finish("sft", tmp_path / "compiled", 2, fault=(compile_without_a_backend,), compile=True, **flags | way)
    assert_equal_but_for_rounding(tmp_path / "compiled", tmp_path / "plain")
    assert weights(tmp_path / "compiled").keys() == weights(tmp_path / "plain").keys()


# --- Interruptions ---


@pytest.mark.slow
@pytest.mark.parametrize("script", ["promptkd", "rank_ft"])
def test_repeated_kills_change_not_one_bit(job, tmp_path, script):
    flags, rng, out = job(script, dropout=0.2, micro_batch_size=2), random.Random(script), tmp_path / "cut"
    finish(script, tmp_path / "whole", **flags)
    for step in (1, 2, 4):
        fault = (kill_at_file_event, str(out), rng.randint(1, 30), step)
        assert spawn(script, out, fault=fault, **flags).statuses == [-signal.SIGKILL]
    assert "Resuming" in finish(script, out, **flags).out
    assert_identical(out, tmp_path / "whole")


@pytest.mark.slow
def test_a_kill_before_every_seventeenth_file_operation(job, tmp_path):
    flags = job("sft", dropout=0.2, steps=2, eval_every=1, keep=1)
    finish("sft", tmp_path / "whole", **flags)
    first, second = metrics(tmp_path / "whole", "loss", "dev")
    assert second < first  # so best/ is written, and then replaced
    for number in range(1, 1000, 17):
        out = tmp_path / f"cut-{number}"
        if spawn("sft", out, fault=(kill_at_file_event, str(out), number), **flags).statuses == [0]:
            break
        finish("sft", out, **flags)
        assert_identical(out, tmp_path / "whole")
    assert 60 < number < 990


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "parallel", "number"), [(2, "ddp", signal.SIGINT), (2, "fsdp", signal.SIGUSR1)])
def test_a_signal_to_one_rank_saves_and_stops_them_all(job, tmp_path, ranks, parallel, number):
    flags, out = job("promptkd", dropout=0.2, teacher_dropout=True, parallel=parallel, save_every=0), tmp_path / "cut"
    finish("promptkd", tmp_path / "whole", ranks, **flags)
    assert spawn("promptkd", out, ranks, (signal_in_step, 2, number, 1), **flags).statuses == [128 + number] * ranks
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-2"]
    finish("promptkd", out, ranks, **flags)
    assert_identical(out, tmp_path / "whole")


@pytest.mark.slow
def test_a_run_moves_between_ranks_and_between_ddp_and_fsdp(job, tmp_path):
    flags, out = job("promptkd", dropout=0), tmp_path / "moved"
    finish("promptkd", tmp_path / "whole", **flags)
    for step, ranks, parallel in ((1, 2, "ddp"), (2, 3, "fsdp"), (3, 1, "fsdp")):
        ended = spawn("promptkd", out, ranks, (signal_in_step, step, signal.SIGTERM), parallel=parallel, **flags)
        assert ended.statuses == [143] * ranks
    assert "after step 3" in finish("promptkd", out, **flags).out
    assert_equal_but_for_rounding(out, tmp_path / "whole")


@pytest.mark.slow
def test_fp16_resumes_with_its_loss_scale(job, tmp_path):
    flags, out = job("sft", dtype="fp16", steps=10, lr=1e-4), tmp_path / "cut"
    finish("sft", tmp_path / "whole", **flags)
    spawn("sft", out, fault=(signal_in_step, 8, signal.SIGTERM), **flags)
    assert json.loads((out / "checkpoints/step-8/step.json").read_text())["scaler"]["scale"] < 65536
    finish("sft", out, **flags)
    assert_identical(out, tmp_path / "whole")
    assert None in metrics(out, "grad_norm") and metrics(out, "grad_norm")[-1] > 0  # overflowed, and recovered


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 4])  # in a checkpoint, and in best/
def test_a_full_disk_leaves_what_was_saved_whole(job, tmp_path, step):
    flags, out = job("sft", keep=1), tmp_path / "cut"
    finish("sft", tmp_path / "whole", **flags)
    ended = spawn("sft", out, fault=(fill_disk_in_step, step), **flags)
    assert ended.statuses == [1] and "disk may be full" in ended.err and "Traceback" not in ended.err
    assert f"after step {step - 1}" in finish("sft", out, **flags).out
    assert_identical(out, tmp_path / "whole")
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-4"]


def test_a_disk_that_fills_while_the_tokenizer_is_saved(job, tmp_path):
    ended = spawn("sft", tmp_path / "run", fault=(fill_disk_for_tokenizer,), **job("sft"))
    assert ended.statuses == [1] and "disk may be full" in ended.err and "Traceback" not in ended.err
    assert not list(tmp_path.glob("run/*best*"))


def test_a_last_step_that_ruins_the_model_is_not_done(job, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(sft, tmp_path / "run", **job("sft", lr=1e30, steps=1))
    assert "is not finite at step 1" in capsys.readouterr().err
    assert not {"final", "results.json"} & {path.name for path in (tmp_path / "run").iterdir()}
    assert json.loads((tmp_path / "run/best/scores.json").read_text())["step"] == 0


def test_finite_weights_with_infinite_logits_are_not_saved(job, tiny, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(
            sft,
            tmp_path / "run",
            **job("sft", model=tiny("llama"), lr=1e20, steps=1, eval_every=0, dev=None, test=None),
        )
    assert "logits are not finite" in capsys.readouterr().err
    assert not {"final", "results.json"} & {path.name for path in (tmp_path / "run").iterdir()}


@pytest.mark.parametrize("script", SCRIPTS)
def test_check_reads_no_weights_and_writes_nothing(job, tmp_path, no_weights, capsys, script):
    with pytest.raises(SystemExit, match="0"):
        run(importlib.import_module(script), tmp_path / "run", check=True, **job(script))
    said = capsys.readouterr().out
    assert "4 steps" in said and "Estimated peak" in said and not (tmp_path / "run").exists()


@pytest.mark.parametrize("script", ["promptkd", "kd"])
def test_sampled_answers_are_logged(job, tmp_path, script):
    flags = job(script, steps=1) | ({"on_policy": 1} if script == "kd" else {})
    lines = read_lines(run(importlib.import_module(script), tmp_path / "run", **flags) / "samples.jsonl")
    assert len(lines) == 4 and {line["prompt"] for line in lines} < {row["prompt"] for row in random_rows(9)}


@pytest.mark.slow
def test_out_of_memory_says_what_to_lower(job, tmp_path):
    ended = spawn("sft", tmp_path / "run", fault=(exhaust_memory_in_step, 1), **job("sft"))
    assert ended.statuses == [1] and "--micro-batch-size" in ended.err and "Traceback" not in ended.err


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_the_run_and_spoils_nothing(job, tmp_path):
    out = tmp_path / "run"
    ended = spawn("promptkd", out, **job("promptkd", lr=1e30, eval_every=0))
    assert ended.statuses == [1] and "is not finite at step" in ended.err and "Traceback" not in ended.err
    assert not (out / "final").exists() and None not in [x for record in metrics(out) for x in record.values()]
    assert len(list(out.glob("checkpoints/*"))) == len(metrics(out))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_the_others_do_not_hang_when_a_rank_dies(job, tmp_path, parallel):
    ended = spawn("kd", tmp_path / "run", 2, (signal_in_step, 2, signal.SIGKILL, 1), parallel=parallel, **job("kd"))
    assert ended.statuses == [1, -signal.SIGKILL]


# --- The run's folder ---


def test_changed_rows_are_refused_but_they_may_move(job, tmp_path, capsys):
    flags, out = job("sft"), tmp_path / "run"
    before = snapshot(run(sft, out, **flags))
    with pytest.raises(common.Mistake, match="the data of --train has changed"):
        run(sft, out, **flags | {"train": write_rows(tmp_path / "other.jsonl", random_rows(9, seed=2))})
    respaced = tmp_path / "respaced.jsonl"
    respaced.write_text((tmp_path / "train.jsonl").read_text().replace('": ', '":'))
    with pytest.raises(SystemExit, match="0"):
        run(sft, out, **flags | {"train": respaced})
    with pytest.raises(SystemExit, match="0"):
        run(sft, out, **flags | {"train": shutil.copy(flags["train"], tmp_path / "moved.jsonl"), "micro_batch_size": 1})
    assert capsys.readouterr().out.count("is finished") == 2 and snapshot(out) == before


def test_a_test_file_called_dev_does_not_replace_the_dev_scores(job, tmp_path):
    (tmp_path / "other").mkdir()
    out = run(sft, tmp_path / "run", **job("sft", test=write_rows(tmp_path / "other/dev.jsonl", random_rows(2))))
    assert {name: scores["count"] for name, scores in results(out).items()} == {
        "dev": 5,
        "other_dev": 2,
        "scorecard": 2,
    }


@pytest.mark.slow
def test_a_repositorys_code_runs_only_when_trusted(job, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "custom")
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    ended = spawn("sft", tmp_path / "run", **job("sft", model=folder))
    assert ended.statuses == [2] and "--trust-remote-code" in ended.err and not (tmp_path / "ran").exists()
    finish("sft", tmp_path / "run", 2, parallel="fsdp", trust_remote_code=True, **job("sft", model=folder))
    assert (tmp_path / "ran").exists()


# --- Mistakes ---


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"learning_rate": 1}, "unrecognized arguments: --learning-rate"),
        ({"lr": "fast"}, "--lr"),
        ({"lr": "nan"}, "--lr is nan"),
        ({"batch_size": 0}, "--batch-size is 0, but must be at least 1"),
        ({"dropout": 2}, "--dropout is 2.0, but must be from 0 to 1"),
        ({"tune": "dora"}, "--tune"),
        ({"best_metric": "luck"}, "--best-metric"),
        ({"cpu_offload": True}, "--cpu-offload needs --parallel fsdp"),
        ({"train": "missing.jsonl"}, "missing.jsonl: no such data file"),
        ({"test": "no/such/folder"}, "no/such/folder"),
        ({"template": "alpacca"}, "--template 'alpacca'"),
        ({"target": "chat"}, "--target 'chat'"),
        ({"template": "{query"}, "--template"),
        ({"template": "{document} {nothing}"}, "line 1: .*nothing|{document}"),
        ({"columns": "prompt"}, "NEW=OLD"),
        ({"tokenizer": "/no/such/tokenizer"}, "--tokenizer"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_weights_load(job, tmp_path, no_weights, flags, message):
    with pytest.raises(common.Mistake, match=message):
        run(sft, tmp_path / "run", **job("sft") | flags)
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_reads_its_rows_before_its_weights(job, tmp_path, no_weights, script):
    module = importlib.import_module(script)
    with pytest.raises(common.Mistake, match="no such data file"):
        run(module, tmp_path / "run", **job(script, train="missing.jsonl"))
    with pytest.raises(WeightsRead):
        run(module, tmp_path / "run", **job(script))


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_wrong_model_is_named(job, tiny, tmp_path, script):
    role, module = "student" if "kd" in script else "model", importlib.import_module(script)
    other_kind = {"seq2seq_ft": tiny(), "rank_ft": tiny("bert")}.get(script, tiny("t5"))
    refusal = "encoders are not supported|this script trains|only one of --teacher and --student is an encoder-decoder"
    for model, message in ((other_kind, refusal), (tmp_path / "none", "can't load the model .*none")):
        with pytest.raises(common.Mistake, match=message):
            run(module, tmp_path / "run", **job(script) | {role: model, "prompt_kl_weight": None})


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_explains_every_flag(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    kind = importlib.import_module(script).Args
    with pytest.raises(SystemExit, match="0"):
        common.parse_flags(kind, ["--help"])
    shown = capsys.readouterr().out
    entries = {entry.split()[0]: " ".join(entry.split()) for entry in shown.split("\n  --")[1:]}
    assert entries.keys() == {name.replace("_", "-") for name in kind.__dataclass_fields__} - {"given"}
    assert all(entry.count("(default: ") + entry.count("(required)") == 1 for entry in entries.values())
    assert entries["betas"].endswith("(default: 0.9 0.999)") and entries["compile"].endswith("(default: off)")
    assert "None" not in shown and "FULL_LR" not in shown
    assert list(entries)[:4] in (["teacher", "student", "train", "dev"], ["model", "train", "dev", "test"])


def test_a_flag_that_is_on_by_default_can_be_turned_off():
    @dataclasses.dataclass(kw_only=True)
    class Args(common.Args):
        gate: bool = common.flag(True, "a switch")

    assert [common.parse_flags(Args, words).gate for words in ([], ["--gate"], ["--no-gate"])] == [True, True, False]


def test_a_forks_own_oserror_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fork.py"])
    with pytest.raises(FileNotFoundError):
        common.launch(lambda _: Path("no/such/file").read_text(), common.Args)


# --- Under torchrun itself ---


def torchrun(script, out, *options, **flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1", *options]
    return [*launcher, str(ROOT / f"{script}.py"), *argv(**SMALL | flags, out=out)]


@pytest.mark.slow
def test_a_mistake_is_said_once_with_status_2(job, tmp_path):
    flags = job("promptkd")
    with open(flags["train"], "a") as file:
        file.write('{"prompt": \n')
    done = execute(
        torchrun("promptkd", tmp_path / "run", "--nproc_per_node=2", f"--master_port={free_port()}", **flags)
    )
    assert done.stderr.count("train.jsonl: line 10 is not JSON") == 1
    assert "exitcode  : 2" in done.stderr and "common.py" not in done.stderr


@pytest.mark.slow
def test_two_nodes(job, tmp_path):
    flags, options = job("promptkd", dropout=0), ["--nnodes=2", "--nproc_per_node=1", f"--master_port={free_port()}"]
    commands = [
        torchrun("promptkd", tmp_path / "two", *options, f"--node_rank={i}", parallel="fsdp", **flags) for i in (0, 1)
    ]
    nodes = [subprocess.Popen(command, env=ON_CPU) for command in commands]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    finish("promptkd", tmp_path / "one", **flags)
    assert_equal_but_for_rounding(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_slurms_signal_reaches_the_ranks_through_torchrun(job, tmp_path):
    options = ["--nproc_per_node=2", f"--master_port={free_port()}", "--signals-to-handle=SIGTERM,SIGUSR1"]
    command = torchrun("sft", tmp_path / "run", *options, **job("sft", steps=2000, save_every=0))
    with subprocess.Popen(command, env=ON_CPU, stdout=subprocess.PIPE, text=True) as launcher:
        next(line for line in launcher.stdout if line.startswith("dev, step"))
        launcher.send_signal(signal.SIGUSR1)
        assert "on SIGUSR1" in launcher.communicate(timeout=600)[0]
    (saved,) = (tmp_path / "run/checkpoints").iterdir()
    assert saved.name == f"step-{len(metrics(tmp_path / 'run'))}"


def test_small_updates_are_not_rounded_away_in_bf16(tiny):
    args = sft.Args(model=tiny(), dtype="bf16", max_prompt_length=8, weight_decay=0, clip=0)
    model = common.Model(args.model, args)
    model.load()
    weight = next(iter(model.weights.values()))
    optimizer, scaler = sft.adamw([weight.requires_grad_()], args), torch.amp.GradScaler("cpu", enabled=False)
    weight.data.fill_(1)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        sft.update(optimizer, scaler, 1e-5, args)
    assert weight.mean().item() == pytest.approx(0.999, abs=1e-5)
