"""The forks of docs/forking.md, made as its reader would."""

import importlib.util
import json
import re
import shutil
import sys

import pytest
import torch
from helpers import (
    ROOT,
    SMALL,
    argv,
    assert_golden,
    byte_tokenizer,
    dense_kl,
    dense_logits,
    examples_of,
    execute,
    golden_inputs,
    metrics,
    random_rows,
    reference,
    run,
    with_one_stop,
    write_rows,
)
from processes import free_port

import common
import kd

DIFFS = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text("utf-8"), re.DOTALL)
NEW_LOSS, PROJECTOR, WEIGHTS, LATER_PROMPT = DIFFS
ROWS = [row | {"importance": i % 3} for i, row in enumerate(random_rows(4))]


def patched(diff, folder):
    name = diff.split()[1].removeprefix("a/")
    shutil.copy(ROOT / name, folder)
    done = execute(["git", "apply"], input=diff, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / name


@pytest.fixture
def fork(tmp_path, monkeypatch):
    def make(diff):
        spec = importlib.util.spec_from_file_location("forked", patched(diff, tmp_path))
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "forked", module)
        spec.loader.exec_module(module)
        return module

    return make


@pytest.fixture
def flags(tiny, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    models = {"teacher": tiny("llama", seed=1, hidden_size=48), "student": tiny("llama")}
    return models | {"train": rows, "eval_every": 0, "schedule": "constant"}


def divergences(flags):
    """Of each row, as a sum over its answer."""
    teacher, student = reference(flags["teacher"]), reference(flags["student"])
    return [dense_kl(dense_logits(teacher, [e]), dense_logits(student, [e])).sum().item() for e in examples_of(ROWS)]


TOKENS = sum(len(example.answer) for example in examples_of(ROWS))


def test_the_new_loss_has_its_reference_value_and_gradient(fork):
    forked = fork(NEW_LOSS)
    logits, labels, answer, _ = golden_inputs()
    args = forked.Args(teacher="", student="", loss="mixed_kl")
    value = forked.divergence(logits["teacher_logits"][answer], logits["student_logits"][answer], labels[answer], args)
    assert_golden("symmetric_kl", value.mean(), logits)


def test_a_new_loss_must_give_a_number_for_each_position(fork, flags, tmp_path):
    averaged = fork(re.sub(r"return (\(1 - args.mix\).*)", r"return (\1).mean()", NEW_LOSS))
    with pytest.raises(common.Mistake, match="one number for each position"):
        run(averaged, tmp_path / "run", loss="mixed_kl", steps=1, **flags)


def test_a_new_loss_is_not_trusted_to_teach_stopping(fork):
    forked = fork(NEW_LOSS)
    assert not forked.Args(teacher="", student="", loss="mixed_kl").covers_modes
    assert forked.Args(teacher="", student="", loss="mixed_kl", kd_ratio=0.5).covers_modes


def test_rows_weigh_what_their_column_says(fork, flags, tmp_path):
    out = run(fork(WEIGHTS), tmp_path / "run", steps=1, **flags)
    expected = sum(row["importance"] * value for row, value in zip(ROWS, divergences(flags), strict=True))
    assert metrics(out, "loss") == pytest.approx([expected / TOKENS], rel=1e-4)
    assert (tmp_path / "kd.py").read_text("utf-8") in [path.read_text("utf-8") for path in out.rglob("*.py")]


def test_the_projector_learns_and_resumes(fork, flags, tmp_path):
    forked, flags = fork(PROJECTOR), flags | {"steps": 4, "save_every": 2, "lr": 0}  # Only the projector moves.
    losses = metrics(run(forked, tmp_path / "run", **flags), "loss")
    teacher, squares = reference(flags["teacher"]).model, 0
    for example in examples_of(ROWS):
        states = teacher(torch.tensor([example.prompt + example.answer])).last_hidden_state
        squares += states[0, len(example.prompt) - 1 : -1].square().mean(-1).sum().item()
    assert losses[0] == pytest.approx((sum(divergences(flags)) + squares) / TOKENS, rel=1e-4)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.98 * losses[0]

    for written in ("checkpoints/step-4", "final"):
        shutil.rmtree(tmp_path / "run" / written)
    (tmp_path / "run/results.json").unlink()
    assert metrics(run(forked, tmp_path / "run", **flags), "loss") == losses


@pytest.mark.slow
def test_a_fork_in_the_clone_s_forks_folder_runs_under_fsdp(fork, flags, tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "_common", clone / "_common")
    (clone / "examples/forks").mkdir(parents=True)
    for name in ("common.py", "examples/forks/common.py"):
        shutil.copy(ROOT / name, clone / name)
    script = patched(PROJECTOR, clone / "examples/forks")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    words = argv(**SMALL | flags, steps=3, parallel="fsdp", out="two")
    done = execute([*launcher, "--master_addr=127.0.0.1", script, *words], cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    alone = run(fork(PROJECTOR), tmp_path / "alone", steps=3, **flags)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(metrics(alone, "loss"), rel=1e-4)


def test_a_fork_s_run_is_told_from_its_baseline_s(fork, flags, tmp_path):
    runs = [run(script, tmp_path / str(i), steps=1, **flags) for i, script in enumerate([kd, fork(NEW_LOSS)])]
    first, second = (json.loads((out / "config.json").read_text())["code"] for out in runs)
    assert first != second


@pytest.mark.parametrize("family", ["llama", "bloom"])  # with packed rows, and with padded ones
def test_the_soft_prompt_can_follow_the_system_turn(fork, tiny, tmp_path, family):
    template = "{% for m in messages %}{{ m.content }}<eot>{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    folders = [tiny(family, seed, spell={"chat_template": template}) for seed in (1, 0)]
    chats = [
        [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}] for system in ("Hi", "Be good")
    ]
    flags = {"train": write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats]), "no_shuffle": True}
    flags |= {"teacher": folders[0], "student": folders[1], "prompt_init": "xyz", "prompt_length": 3, "steps": 1}
    out = run(fork(LATER_PROMPT), tmp_path / "run", temperature=0, max_new_tokens=1, **flags)

    tokenizer, (teacher, student) = byte_tokenizer(), map(reference, folders)
    guide = 0
    for system, _ in chats:  # The untrained prompt is the embeddings of its text.
        t = dense_logits(teacher, [common.Example(tokenizer.encode(f"{system['content']}<eot>xyzWhy?<eot>>"), [0])])
        s = dense_logits(student, [common.Example(tokenizer.encode(f"{system['content']}<eot>Why?<eot>>"), [0])])
        guide += dense_kl(with_one_stop(t, [0, 2]), with_one_stop(s, [0, 2])).item() / 2
    assert metrics(out, "guide_kl") == pytest.approx([guide], rel=1e-4)
