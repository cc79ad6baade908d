"""Every public name and flag of the first release (fc8f867) is still there. More may be added, if it is optional."""

import dataclasses
from typing import get_args

import pins
import pytest

import common

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def signature_breaks(before, now):
    """How a call that fitted the parameters `before` could fail, or mean something else, with those of `now`."""
    positional = [parameter for parameter in before if parameter[1] in _POSITIONAL]
    if now[: len(positional)] != positional:
        yield f"began with {positional}, now with {now[: len(positional)]}"
    for parameter in before[len(positional) :]:
        if parameter not in now:
            yield f"lost or changed {parameter}"
    for name, kind, default in now:
        is_required = default is None and not kind.startswith("VAR_")
        if is_required and [name, kind, default] not in before:
            yield f"now requires {name}"


def breaks(value, about):
    if "parameters" in about:
        yield from signature_breaks(about["parameters"], pins.parameters(value))
    if "tuple" in about and list(getattr(value, "_fields", ())) != about["tuple"]:
        yield f"no longer unpacks as {about['tuple']}"  # One field more would break `a, b = value`.
    if "choices" in about and not set(about["choices"]) <= set(get_args(value)):
        yield f"lost one of {about['choices']}"
    if "text" in about and value != about["text"]:
        yield f"was {about['text']!r}"


@pytest.fixture(scope="module")
def attributes(tmp_path_factory):
    """What the objects have whose attributes don't show on their classes."""
    model = pins.load(pins.STORED / "models/gpt2")
    examples = [common.Example([3, 4], [5])]
    run = common.Run("sft", common.Args(out=str(tmp_path_factory.mktemp("run"))))
    with model.decoder(examples, 1) as decoder:
        return {"Model": dir(model), "Batch": dir(common.Batch(examples)), "Run": dir(run), "Decoder": dir(decoder)}


@pytest.mark.parametrize("owner", ["common", *pins.SCRIPTS, *pins.TOOLS])
def test_public_names_keep_their_signatures(owner, attributes):
    names = {path: about for path, about in pins.stored("names").items() if path.startswith(f"{owner}.")}
    assert names
    problems = []
    for path, about in names.items():
        *parents, name = path.split(".")[1:]
        holder = pins.module(owner)
        on_instances = []
        for parent in parents:
            holder = getattr(holder, parent, None)
            on_instances += attributes.get(parent, [])
            if dataclasses.is_dataclass(holder):
                on_instances += [field.name for field in dataclasses.fields(holder)]
        if hasattr(holder, name):
            problems += [f"{path} {problem}" for problem in breaks(getattr(holder, name), about)]
        elif about or name not in on_instances:
            problems.append(f"{path} is gone")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("program", pins.SCRIPTS + pins.TOOLS)
def test_flags_keep_their_defaults_and_choices(program):
    before = {key: about for key, about in pins.stored("flags").items() if key.startswith(f"{program} ")}
    now = {f"{program} {option}": about for option, about in pins.flags(program).items()}
    assert before and not before.keys() - now.keys()
    for key, about in before.items():
        assert (now[key]["default"], now[key]["nargs"]) == (about["default"], about["nargs"]), key
        if now[key]["choices"]:
            assert about["choices"] and set(about["choices"]) <= set(now[key]["choices"]), key
    for key in now.keys() - before.keys():
        command = key.partition(" -")[0].partition(" argument")[0]
        is_new_command = f"{command} --help" not in before
        assert is_new_command or now[key]["default"] is not None, f"{key} is new and required"


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        (lambda a, b=1, d=3, *, e=4, c=2: None, True),
        (lambda a, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_optional_additions_pass_the_check(now, fits):
    before = pins.parameters(lambda a, b=1, *, c=2: None)
    assert any(signature_breaks(before, pins.parameters(now))) != fits
