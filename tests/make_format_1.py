"""Records what the first release (commit fc8f867) stored and offered, by running that release's own code.

    python tests/make_format_1.py CHECKOUT_OF_FC8F867

It writes tests/released/ and, in tests/format-1/, models/, runs/, data/ and the JSON files beside expected.json.
Run it only to pin more, never to make a test pass. The rows are model-written.
"""

import ast
import hashlib
import inspect
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

CHECKOUT = Path(sys.argv[1]).resolve()
if not hashlib.sha256((CHECKOUT / "common.py").read_bytes()).hexdigest().startswith("7f1e62eee7d387c6"):
    sys.exit(f"{CHECKOUT} is not a checkout of fc8f867")
sys.path[:0] = [str(CHECKOUT), str(CHECKOUT / "tests")]
sys.dont_write_bytecode = True

import helpers  # noqa: E402
import pins  # noqa: E402
import processes  # noqa: E402
import torch  # noqa: E402
from format_1_cases import CHAT_TEMPLATE, DATA, LAYOUTS, RUNS, TUNINGS  # noqa: E402

import common  # noqa: E402


def write(name, entries):
    """One entry a line, so that a diff shows what was added."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    Path(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make_inputs():
    sizes = {"hidden_size": 8, "num_attention_heads": 2}
    helpers.save_tiny("models/gpt2", "gpt2", 0, spell={"start": True}, **sizes)
    chat = {"start": True, "chat_template": CHAT_TEMPLATE}
    helpers.save_tiny("models/llama", "llama", 1, spell=chat, intermediate_size=12, num_key_value_heads=1, **sizes)
    helpers.save_tiny("models/t5", "t5", 2, spell={"start": True}, d_model=8, d_kv=4, d_ff=12, num_heads=2)
    Path("data").mkdir()
    for name, rows in DATA.items():
        helpers.write_rows(Path("data", f"{name}.jsonl"), rows)


def _rank(script, words, env, stop):
    os.environ.update(env)
    if stop:
        processes.signal_in_step(2, signal.SIGTERM)
    sys.argv[1:] = words
    common.launch(pins.module(script).main, pins.module(script).Args)


def launch(script, words, stop=False):
    """Run in processes of their own: two under FSDP, else one."""
    envs = [{}]
    if "fsdp" in words:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(processes.free_port())}
        envs = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_rank, args=(script, words, env, stop)) for env in envs]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == (128 + signal.SIGTERM if stop else 0)


def make_runs(scratch):
    """Each run is stopped after step 2 of 4. The losses to expect come from a twin that is never stopped."""
    entries = {}
    for name, (script, flags) in RUNS.items():
        words = helpers.argv(**flags)
        before = set(Path().glob("runs/*"))
        launch(script, words, stop=True)
        (out,) = set(Path().glob("runs/*")) - before
        launch(script, [*words, "--out", str(scratch / name)])
        entries[name] = {"script": script, "words": words, "out": str(out), "losses": pins.losses(scratch / name)}
    write("runs", entries)


def make_finished():
    flags = RUNS["sft-chat"][1] | {"model": "models/gpt2", "tune": "lora", "eval_every": 0, "save_every": 0}
    words = helpers.argv(**flags, out="runs/finished")
    pins.run(pins.module("sft"), words)
    # The release names a local base model by its absolute path, which would hold on one machine only.
    for path in Path("runs").rglob("adapter_config.json"):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    entries = {"words": words}
    for folder in ("models/gpt2", "runs/finished/final"):
        entries[folder] = pins.loss_on_fixed_ids(pins.load(folder, trained=False))
    write("finished", entries)


def make_layouts(scratch):
    entries = {}
    for name, (script, flags, rows) in LAYOUTS.items():
        os.chdir(tempfile.mkdtemp(dir=scratch))
        Path("models").symlink_to(pins.STORED / "models")
        helpers.write_rows(Path("rows.jsonl"), rows)
        words = helpers.argv(**flags, out="run")
        pins.run(pins.module(script), words)
        config = json.loads(Path("run/config.json").read_text())
        entries[name] = {"words": words, "rows": rows, "config": config, "losses": pins.losses("run")}
    os.chdir(pins.STORED)
    write("layouts", entries)


def make_weights():
    entries = {}
    for family in ("gpt2", "llama", "t5"):
        for tuning in TUNINGS + ["prompt --tune-decoder-size 2"] * (family == "t5"):
            words = ["--tune", *tuning.split()]
            shapes, loss = pins.named_weights(f"models/{family}", words)
            entries[f"{family} {tuning}"] = {"family": family, "words": words, "loss": loss, "shapes": shapes}
    write("weights", entries)


def describe(value):
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception)):
        tuple_fields = {"tuple": list(value._fields)} if hasattr(value, "_fields") else {}
        return {"parameters": pins.parameters(value)} | tuple_fields
    if get_origin(value) is Literal:
        return {"choices": list(get_args(value))}
    return {}


def defined_names(body):
    """What a module's or a class's own statements define, which leaves out imports."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id, node
        elif isinstance(node, ast.Assign):
            yield from ((target.id, node) for target in node.targets if isinstance(target, ast.Name))


def members(definition):
    """A class's methods and fields, and what its methods set on `self`."""
    yield from (name for name, _ in defined_names(definition.body))
    for node in ast.walk(definition):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def make_interface():
    names = {}
    for owner in ["common", *pins.SCRIPTS, *pins.TOOLS]:
        module = pins.module(owner)
        assert Path(module.__file__).is_relative_to(CHECKOUT)
        for name, node in defined_names(ast.parse(inspect.getsource(module)).body):
            if name.startswith("_"):
                continue
            value = getattr(module, name)
            is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
            names[f"{owner}.{name}"] = describe(value) if is_definition or get_origin(value) is Literal else {}
            if isinstance(value, str):
                names[f"{owner}.{name}"] = {"text": value}
            for member in members(node) if isinstance(node, ast.ClassDef) else ():
                if member.endswith("__") or not member.startswith("_"):
                    names[f"{owner}.{name}.{member}"] = describe(getattr(value, member, None))
    write("names", names)

    flags = {}
    for program in pins.SCRIPTS + pins.TOOLS:
        flags |= {f"{program} {option}": about for option, about in pins.flags(program).items()}
    write("flags", flags)


def copy_scripts():
    pins.RELEASED.mkdir(exist_ok=True)
    hashes = {}
    for script in pins.SCRIPTS:
        copy = shutil.copyfile(CHECKOUT / f"{script}.py", pins.RELEASED / f"{script}.py")
        hashes[script] = hashlib.sha256(copy.read_bytes()).hexdigest()
    write("scripts", hashes)


def main():
    torch.set_num_threads(1)
    os.chdir(pins.STORED)  # Paths are stored as they are typed, so all of them are relative to here.
    for folder in ("models", "runs", "data"):
        shutil.rmtree(folder, ignore_errors=True)
    make_inputs()
    with tempfile.TemporaryDirectory() as scratch:
        make_runs(Path(scratch))
        make_layouts(Path(scratch))
    make_finished()
    make_weights()
    make_interface()
    copy_scripts()


if __name__ == "__main__":
    main()
