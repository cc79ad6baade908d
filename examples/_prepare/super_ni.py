"""Super-NaturalInstructions (Wang et al., arXiv 2204.07705): which instances a split holds, and their prompts."""

import argparse
import bisect
import random
import string
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .lengths import WORDS, Fits
from .reading import InputError, at, get, get_texts, read_json, read_lines
from .writing import encode


class _Shown(NamedTuple):
    """What a prompt shows of its task, before the instance."""

    definition: bool = True
    positives: int = 0
    negatives: int = 0
    explanations: bool = False


class _Instance(NamedTuple):
    number: int
    input: str
    references: list[str]


_MIXED = [  # Tk-Instruct's five encodings
    _Shown(),
    _Shown(definition=False, positives=2),
    _Shown(positives=2),
    _Shown(positives=2, negatives=2),
    _Shown(positives=2, explanations=True),
]


# --- Prompts ---


def _sentence(text: str) -> str:
    text = text.strip()
    if text.endswith(tuple(string.punctuation)):
        return text
    return text + "."


def _example(kind: str, number: int, example: Any, explain: bool) -> str:
    text = f" {kind} Example {number} -\n"
    text += f"Input: {_sentence(get(example, 'input'))}\n"
    text += f" Output: {_sentence(get(example, 'output'))}\n"
    if explain:
        text += f" Explanation: {_sentence(get(example, 'explanation'))}\n"
    return text + "\n"


def _longest_start(text: str, fits: Fits) -> str:
    """As many of the text's first words as fit."""
    ends = [word.end() for word in WORDS.finditer(text)]

    def too_long(end: int) -> bool:
        return not fits(text[:end])

    kept = bisect.bisect_left(ends, True, key=too_long)
    if not kept:
        return ""
    return text[: ends[kept - 1]]


def _source(task: Any, title: str, instance: str, shown: _Shown, fits: Fits) -> str:
    """The prompt for one instance. To fit, examples go first, then the definition's end; the instance stays whole."""
    definition = ""
    if shown.definition:
        definition = get_texts(task, "Definition")[0]
    ending = f"Now complete the following example -\nInput: {_sentence(instance)}\nOutput: "

    def source(definition: str, examples: str = "") -> str:
        if definition:
            definition = f"Definition: {_sentence(definition)}\n\n"
        return title + definition + examples + ending

    def fits_alone(definition: str) -> bool:
        return fits(source(definition))

    if not fits_alone(definition):
        return source(_longest_start(definition, fits_alone))
    examples = ""
    counts = {"Positive": shown.positives, "Negative": shown.negatives}
    for kind, count in counts.items():
        if not count:
            continue
        offered = get(task, f"{kind} Examples", list)
        for number, example in enumerate(offered[:count], 1):
            more = examples + _example(kind, number, example, shown.explanations)
            if not fits(source(definition, more)):
                break
            examples = more
    return source(definition, examples)


# --- Splits ---


def _instances(path: Path, task: Any, split: str, args: argparse.Namespace) -> list[_Instance]:
    """The task's instances that belong to the split."""
    instances = []
    for number, instance in enumerate(get(task, "Instances", list), 1):
        with at(f"{path}, instance {number}"):
            text = get(instance, "input")
            references = get_texts(instance, "output")
        instances.append(_Instance(number, text, references))
    if split in ("unseen", "dev"):
        return instances[: args.eval_instances]
    random.Random(f"{args.seed} {path.stem}").shuffle(instances)
    trained = instances[: args.train_instances]
    if split == "train":
        return trained
    trained_inputs = {instance.input for instance in trained}  # by text, since a task may repeat an input
    others = [instance for instance in instances if instance.input not in trained_inputs]
    return others[: args.eval_instances]


def super_ni(paths: list[Path], split: str, args: argparse.Namespace, fits: Fits) -> Iterator[bytes]:
    """Super-NaturalInstructions: train, seen, unseen and dev files from task files and split lists."""
    shown = _Shown(args.definition, args.positives, args.negatives, args.explanations)
    too_long = 0
    for path in paths:
        task = read_json(path)
        title = f"{path.stem}. " if args.task_name else ""
        with at(str(path)):
            category = get_texts(task, "Categories")[0]
            about = {"task_name": path.stem, "category": category.lower().replace(" ", "_")}
            for instance in _instances(path, task, split, args):
                # Each instance has its own random numbers, so no limit or encoding changes its reference.
                rng = random.Random(f"{args.seed} {path.stem} {instance.number}")
                target: str | list[str] = instance.references
                if split == "train":
                    target = rng.choice(instance.references)
                if args.mixed:
                    shown = rng.choice(_MIXED)
                source = _source(task, title, instance.input, shown, fits)
                too_long += not fits(source)
                yield encode({"source": source, "target": target} | about)
    if too_long:
        print(f"{split}: {too_long} instances exceed the length limit by themselves; kept whole.")


def _listed_tasks(folder: Path, listing: Path, training: Container[Path] = ()) -> list[Path]:
    paths = []
    for place, name in read_lines(listing):
        path = folder / f"{name}.json"
        if not path.is_file():
            raise InputError(f"{place}: there is no task file {path}")
        if path in training:
            raise InputError(f"{place}: {path.stem} is also a training task; keep it in one list")
        if path not in paths:
            paths.append(path)
    return paths


def tasks_by_split(folder: Path, lists: Path) -> dict[str, list[Path]]:
    """The task files in `folder` that each split draws on, according to the text files in `lists`."""
    train = _listed_tasks(folder, lists / "train_tasks.txt")
    unseen = _listed_tasks(folder, lists / "test_tasks.txt", train)
    splits = {"train": train, "seen": train, "unseen": unseen}
    if (lists / "dev_tasks.txt").exists():
        splits["dev"] = _listed_tasks(folder, lists / "dev_tasks.txt", train)
    return splits
