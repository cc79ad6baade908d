"""The measurements that make_format_1.py takes of the first release, and that the tests take again of today's code."""

import argparse
import importlib
import importlib.util
import inspect
import json
import sys
import zlib
from dataclasses import MISSING
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import common

STORED = Path(__file__).parent / "format-1"
RELEASED = Path(__file__).parent / "released"
SCRIPTS = ["promptkd", "kd", "sft", "seq2seq_ft", "rank_ft"]
TOOLS = ["report", "prepare"]


def stored(name):
    return json.loads((STORED / f"{name}.json").read_text("utf-8"))


def module(name):
    """common, a script or a tool, from the checkout that `common` comes from."""
    return importlib.import_module(f"examples.{name}" if name in TOOLS else name)


def fork(script):
    """A released script over today's common.py, as a user's copy of it is."""
    name = f"released_{script}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, RELEASED / f"{script}.py")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def run(script, words):
    script.main(common.parse_flags(script.Args, words))


def records(out):
    lines = Path(out, "metrics.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def losses(out):
    """What a run logged that follows from its tokens and its weights alone."""
    found = {}
    for record in records(out):
        for name in ("loss", "grad_norm", "tokens", "count"):
            if name in record:
                found[f"{record['split']} {record['step']} {name}"] = record[name]
    return found


def load(folder, words=(), trained=True):
    args = common.parse_flags(common.Args, ["--dtype", "fp32", *words])
    model = common.Model(str(folder), args, trained=trained, seq2seq=Path(folder).name == "t5")
    model.load()
    return model


@torch.no_grad()
def loss_on_fixed_ids(model):
    """No text is read, so this stays the same however rows come to be encoded."""
    batch = common.Batch([common.Example([5, 9, 4, 7], [8, 3, 6, 0])])
    sums = common.chunked(_cross_entropy, model(batch), batch.labels)
    return sums["loss"].item()


def _cross_entropy(logits, labels):
    return {"loss": F.cross_entropy(logits, labels, reduction="none")}


@torch.no_grad()
def named_weights(folder, words):
    """The trained weights' shapes, and a loss that changes if a name passes to another weight of the same shape."""
    model = load(folder, words)
    shapes = {}
    for name, weight in model.weights.items():
        shapes[name] = list(weight.shape)
        angles = torch.arange(weight.numel(), dtype=torch.float64) ** 2 + zlib.crc32(name.encode())
        weight.copy_(angles.sin().view_as(weight) / 2)
    return shapes, loss_on_fixed_ids(model)


def parameters(function):
    """Each parameter as [name, kind, default], where a required one has the default None."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        found.append([name, parameter.kind.name, default])
    return found


class _ParserFound(BaseException):
    """Carries a program's parser out of it, before it does any work."""


def _hand_over(parser, *_):
    raise _ParserFound(parser)


def flags(name):
    """What a script's or a tool's command line takes."""
    program = module(name)
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", _hand_over):
        try:
            if name in TOOLS:
                program.main([])
            else:
                common.parse_flags(program.Args, [])
        except _ParserFound as found:
            return _flags_of(found.args[0], "")
    raise AssertionError(f"{name} parsed no command line")


def _flags_of(parser, command):
    found = {}
    positionals = 0
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                found |= _flags_of(subparser, f"{name} ")
            continue
        positionals += not action.option_strings
        for option in action.option_strings or [f"argument {positionals}"]:
            found[command + option] = {
                "default": None if action.required or action.default is MISSING else repr(action.default),
                "nargs": action.nargs,
                "choices": action.choices and list(action.choices),
            }
    return found
