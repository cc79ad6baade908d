"""What the students' distributions and answers look like."""

import json
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .running import score

_TEMPERATURES = (0, 0.5, 0.75, 1)
_FAR = 20
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#555555", "#009E73", "#0072B2", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9"]
_LOSSES = {"kd": "student by forward KL", "reverse-kl": "student by reverse KL"}


def _save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


@torch.no_grad()
def _distributions(trained: Path, texts: list[tuple[list[int], list[int]]]) -> Tensor:
    """The next token's distribution at each position of each answer, [N, V]."""
    model = AutoModelForCausalLM.from_pretrained(trained / "final")
    found = []
    for prompt, answer in texts:
        logits = model(torch.tensor([prompt + answer])).logits[0]
        found.append(logits[len(prompt) - 1 : -1].softmax(-1))
    return torch.cat(found)


def cover_or_seek(runs: dict[str, Path], test: Path, path: Path) -> None:
    """Each KL punishes one way of being wrong: a token that one model gives over 20 times what the other does."""
    tokenizer: Any = AutoTokenizer.from_pretrained(runs["teacher"] / "final")
    texts = []
    for row in map(json.loads, test.read_bytes().splitlines()):
        prompt = tokenizer.encode(row["prompt"])
        whole = tokenizer.encode(row["prompt"] + row["completion"][0])  # On its own, the answer would get a space.
        texts.append((prompt, whole[len(prompt) :]))
    p = _distributions(runs["teacher"], texts)

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for place, (name, label) in enumerate(_LOSSES.items()):
        q = _distributions(runs[name], texts)
        missed = (p * (p > _FAR * q)).sum(-1).mean()
        invented = (q * (q > _FAR * p)).sum(-1).mean()
        places = torch.arange(2) + 0.35 * (place - 0.5)
        axes.bar(places, [missed, invented], width=0.35, color=_COLOURS[2 + place], label=label)
    axes.set_xticks(
        [0, 1], ["the teacher's tokens that\nthe student misses", "the student's tokens that\nthe teacher rules out"]
    )
    axes.set_ylabel("mean probability")
    axes.legend(frameon=False)
    _save(figure, path)


def quality_and_diversity(runs: dict[str, Path], test: Path, metric: str, path: Path) -> None:
    """A line for each model, as the temperature rises. A better model lies higher; a sharper one only further left."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, colour, marker in zip(runs, cycle(_COLOURS), cycle("os^vDPX*")):
        points = [score(runs[name], test, temperature) for temperature in _TEMPERATURES]
        quality = [point.means[metric] for point in points]
        diversity = [0.0] + [fmean(point.by_prompt("diversity")) for point in points[1:]]
        axes.plot(diversity, quality, color=colour, marker=marker, label=name)
    temperatures = ", ".join(map(str, _TEMPERATURES))
    axes.set_title(f"From left to right, temperatures of {temperatures}")
    axes.set_xlabel("diversity: 100 − ROUGE-L between two answers to one prompt")
    axes.set_ylabel(f"quality: {metric} on the test prompts")
    axes.legend(frameon=False)
    _save(figure, path)
