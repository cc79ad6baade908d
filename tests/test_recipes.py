"""Each recipe at toy size: interrupted, and finished by the same command."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from bench.standins import SHAPES
from helpers import ON_CPU, ROOT, byte_tokenizer, execute, metrics, write_rows

import common

TOY = "--steps 2 --batch-size 2 --max-new-tokens 4 --max-prompt-length 300 --eval-seeds 1 2 --dtype fp32 --save-every 1"
ENV = ON_CPU | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# Stands in for torchrun. It hands each command to the test, which spares a process's start, and waits for its status.
RELAY = '#!/bin/bash\nprintf RUN; printf "\\0%s" "$@"; echo; read -r status; exit "$status"\n'


def put(path, rows, array=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.write_text(json.dumps(rows)) if array else write_rows(path, rows)


def made_up(count, split="train", **templates):
    """No prompt is in both training and another split."""
    first = 0 if split == "train" else 200
    return [{name: text.format(first + i) for name, text in templates.items()} for i in range(count)]


def promptkd(data):
    fields = {"instruction": "Say {}", "input": "", "prompt": "Say {}: ", "output": "It is now {} again"}
    put(data / "dolly/raw.jsonl", made_up(1004, **fields))
    for name in ("dolly", "self-inst", "Vicuna", "sinst/11_", "uinst/11_"):
        put(data / name / "valid.jsonl", made_up(2, **fields))
    return ["sft", "kd", "seqkd", "gkd", "minillm", "promptkd", "teacher"], "uinst rougeL", {}


def banking77(data):
    data.mkdir()
    for split, numbers in (("train", range(24)), ("test", range(30, 36))):
        lines = [f"Question {n},{'yn'[n % 2]}\n" for n in numbers]
        (data / f"{split}.csv").write_text("text,category\n" + "".join(lines))
    return ["teacher", "fine-tuned", "distilled"], "test accuracy", {"LAYERS": "1"}


def bild(data):
    for task in ("boolq", "cb"):
        fields = {"instruction": "", "input": "Is {} so? Answer:", "output": "true", "response_split": "Answer:"}
        for split in ("train", "eval"):
            rows = made_up(2, split, task_name=task, **fields)
            put(data / task / split / f"input_{split}_{task}.jsonl", rows)
    return ["sft", "forward_kl", "reverse_kl", "topk_kl", "dkd", "nkd", "normkd", "bild", "teacher"], "cb accuracy", {}


def cpm2(data):
    for split in ("train", "dev"):
        put(data / f"lcsts/{split}.jsonl", made_up(24, split, text="今天第{}号天气很好", summary="天气{}"))
        put(data / f"sogou-log/{split}.jsonl", made_up(24, split, query="天气{}", pos_doc="预报{}", neg_doc="菜谱"))
    return ["lcsts-full", "lcsts-prompt", "sogou-log"], "sogou-dev pair_accuracy", {}


def tuning(data):
    (data / "splits/default").mkdir(parents=True)
    for split, count in (("train", 103), ("dev", 2), ("test", 2)):
        instances = [
            {"id": str(i), "input": f"word {i}", "output": ["one two three four", f"{i}"][:: -1 if i % 2 else 1]}
            for i in range(count)
        ]
        task = {"Definition": ["Count."], "Categories": ["Sums"], "Positive Examples": [], "Negative Examples": []}
        put(data / f"tasks/{split}_task.json", task | {"Instances": instances}, array=True)
        (data / f"splits/default/{split}_tasks.txt").write_text(f"{split}_task\n")
    modes = ["full", "lora", "adapter", "parallel-adapter", "prefix", "prompt", "compacter", "ia3", "bitfit"]
    return modes, "unseen rougeL", {}


def reft(data):
    question = {"item_id": "svamp_{}", "question": "What is {} + 0?", "answer_value": "{}"}
    put(data / "svamp_nl.json", made_up(4, **question, answer_cot="Adding 0 leaves {}."), array=True)
    put(data / "svamp_python_sdp.json", made_up(4, **question, answer_cot="def solution():\n    return {}"), array=True)
    put(data / "svamp_test_set.json", made_up(2, **question), array=True)
    return ["svamp-words", "svamp-programs"], "svamp_test_set accuracy", {}


def context(data):
    for split in ("train", "test"):
        put(
            data / f"{split}.jsonl",
            made_up(4, split, question="What is {} + 0?", answer="Adding 0 leaves it.\n#### {}"),
        )
    return ["sft", "frozen", "moving"], "test accuracy", {}


def stored(data):
    for name in ("train", "test"):
        put(data / f"{name}.jsonl", made_up(4, name, instruction="Say {}", context="", response="It is now {} again"))
    paths = {name.upper(): str(data / f"{name}.jsonl") for name in ("train", "test")}
    return ["sft", "live", "stored", "stored-jsd"], "test rougeL", paths


def distilbart(data):
    for split in ("train", "test"):
        put(data / f"{split}.jsonl", made_up(4, split, document="Day {} was fine.", summary="A fine day, number {}"))
    return ["fine-tuned", "kd", "seqkd"], "test rougeL", {"LAYERS": "1"}


def maths(data):
    for split in ("train", "test"):
        put(data / f"{split}.jsonl", made_up(4, split, problem="What is {} + 0?", answer="{}"))
    return ["on-policy", "with-reward", "warm-up"], "test accuracy", {}


RECIPES = [maths, context, stored, distilbart, promptkd, banking77, bild, cpm2, tuning, reft]


def settings(recipe, tiny, tmp_path):
    student = tiny("t5" if recipe in (cpm2, tuning) else "gpt2", spell={})
    models = {"MODEL": student, "STUDENT": student, "TEACHER": tiny(seed=1, spell={})}
    if recipe is context:  # It needs room for the teacher's prompt.
        models["MODEL"] = tiny(spell={}, max_position_embeddings=800)
    if recipe is distilbart:
        models["TEACHER"] = tiny("bart", spell={}, tie_word_embeddings=False)  # Tied, it repeats its start token.
    names, column, more = recipe(tmp_path / "my data")
    return names, column, ENV | models | more | {"DATA": str(tmp_path / "my data"), "OUT": str(tmp_path / "my runs")}


def train(path, *words):
    script = importlib.import_module(".".join(Path(path).relative_to(ROOT.resolve()).with_suffix("").parts))
    if Path(path).stem == "rank_ft":  # It samples nothing, and a byte is the tiny tokenizer's only kind of token.
        at = words.index("--eval-seeds")
        words = [*words[:at], *words[at + 3 :], "--relevant-token", "y"]
    try:
        script.main(common.parse_flags(script.Args, words))
    except SystemExit as ended:
        return ended.code
    except KeyboardInterrupt:
        return 130
    return 0


def follow(recipe, env, tmp_path, flags):
    """The recipe's exit status, and the lines of its tables."""
    (tmp_path / "relay").write_text(RELAY)
    command = ["bash", ROOT / f"examples/recipes/{recipe.__name__}.sh", *flags.split()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env | {"LAUNCH": "bash relay"}, cwd=tmp_path, **pipes) as shell:
        table = []
        for line in shell.stdout:
            if line.startswith("RUN\0"):
                print(train(*line[:-1].split("\0")[1:]), file=shell.stdin, flush=True)
            elif line.startswith("| "):
                table.append(line)
    return shell.returncode, table


def row_names(table):
    return [line.split(" | ")[0][2:] for line in table if not line.startswith("| Method")]


def test_every_recipe_is_tested():
    found = {path.stem for path in ROOT.glob("examples/recipes/*.sh")}
    assert found == {"shared", *(recipe.__name__ for recipe in RECIPES)}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_reaches_its_table_after_an_interruption(recipe, tiny, tmp_path, monkeypatch):
    names, column, env = settings(recipe, tiny, tmp_path)
    steps, log = [], common.Run.log

    def interrupt_the_second_run(run, step, scores):
        steps.append((run.out.name, step))
        if len(steps) == 4:
            raise KeyboardInterrupt
        log(run, step, scores)

    monkeypatch.setattr(common.Run, "log", interrupt_the_second_run)
    toy = f"{TOY} --eval-limit 4" + " --batch-size 4" * (recipe is maths)  # A step must hold a whole group.
    assert follow(recipe, env, tmp_path, toy) == (130, [])
    status, table = follow(recipe, env, tmp_path, toy)
    assert status == 0 and row_names(table) == names and column in "".join(table)
    assert steps[3] == steps[4] and len(steps) == len(set(steps)) + 1  # Only the lost step was taken twice.
    for run in Path(env["OUT"]).glob("[!.]*"):
        assert metrics(run, "step") == [1, 2]
        flags = json.loads((run / "config.json").read_text())["flags"]
        assert flags["paper_scoring"] == (recipe in (promptkd, tuning, reft))


@pytest.mark.slow
def test_check_passes_the_maths_recipe_for_eight_h100s(tiny, tmp_path, capsys):
    _, _, env = settings(maths, tiny, tmp_path)
    for role, shape in (("TEACHER", "qwen3-8b"), ("STUDENT", "qwen3-1.7b")):
        env[role] = str(tmp_path / shape)
        SHAPES[shape].save_pretrained(env[role])
        byte_tokenizer().save_pretrained(env[role])
    assert follow(maths, env, tmp_path, "--check --gpus 8") == (0, [])
    printed = capsys.readouterr().out
    assert printed.count("It should fit as it is.") == 3 and printed.count("A micro-batch has up to 16,384 tokens") == 3
    assert not Path(env["OUT"]).exists()


@pytest.mark.slow
def test_under_torchrun_two_seeds_share_a_row(tiny, tmp_path):
    names, _, env = settings(reft, tiny, tmp_path)
    done = execute(["bash", ROOT / "examples/recipes/reft.sh", *TOY.split()], env=env | {"SEEDS": "1 2"})
    assert done.returncode == 0, done.stderr[-3000:]
    assert row_names(line for line in done.stdout.splitlines() if line.startswith("| ")) == names
    assert len(list(Path(env["OUT"]).glob("[!.]*"))) == 4


@pytest.mark.slow
def test_banking77_goes_on_to_four_methods_over_seeds(tiny, tmp_path):
    names, _, env = settings(banking77, tiny, tmp_path)
    status, table = follow(banking77, env | {"STEPS": "1", "SEEDS": "0 1"}, tmp_path, "--epochs 1 --max-new-tokens 4")
    assert status == 0 and row_names(table) == [*names, "seqkd", "kd", "on-policy", "promptkd"]
