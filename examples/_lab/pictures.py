"""What the students' distributions and answers look like."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from .running import score

_TEMPERATURES = (0, 0.5, 0.75, 1)
_TOKENS_SHOWN = 8
_FAR = 20
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = {"teacher": "#555555", "sft": "#009E73", "kd": "#0072B2", "reverse-kl": "#D55E00", "on-policy": "#CC79A7"}
_MARKERS = {"teacher": "o", "sft": "s", "kd": "^", "reverse-kl": "v", "on-policy": "D"}
_LOSSES = {"teacher": "teacher", "kd": "student by forward KL", "reverse-kl": "student by reverse KL"}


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


def _draw_one_position(axes: Any, probs: dict[str, Tensor], tokenizer: Any) -> None:
    top = probs["teacher"].topk(_TOKENS_SHOWN).indices
    for place, (name, p) in enumerate(probs.items()):
        heights = [*p[top].tolist(), 1 - p[top].sum().item()]
        places = torch.arange(len(heights)) + 0.27 * (place - 1)
        axes.bar(places, heights, width=0.27, color=_COLOURS[name], label=_LOSSES[name])
    words = [tokenizer.decode(token).strip() or "(blank)" for token in top]
    axes.set_xticks(range(len(words) + 1), [*words, "all others"], rotation=40, ha="right", parse_math=False)
    axes.set_ylabel("probability")
    axes.legend(frameon=False)


def _draw_mistakes(axes: Any, probs: dict[str, Tensor]) -> None:
    """Each KL punishes one way of being wrong: a token that one model gives over 20 times what the other does."""
    p = probs["teacher"]
    for place, name in enumerate(("kd", "reverse-kl")):
        q = probs[name]
        missed = (p * (p > _FAR * q)).sum(-1).mean()
        invented = (q * (q > _FAR * p)).sum(-1).mean()
        places = torch.arange(2) + 0.35 * (place - 0.5)
        axes.bar(places, [missed, invented], width=0.35, color=_COLOURS[name])
    axes.set_xticks([0, 1], ["the teacher's, that\nthe student misses", "the student's, that\nthe teacher rules out"])
    axes.set(ylabel="mean probability", title="All positions")


def _typical_choice(probs: dict[str, Tensor]) -> int:
    """Of the positions where the teacher has a choice and both students know it best, that of the median gap."""
    p = probs["teacher"]
    unsure = int((p.amax(-1) < 0.6).sum())
    choices = p.amax(-1).argsort()[: max(1, unsure)]
    top = p[choices].topk(_TOKENS_SHOWN).indices
    known = torch.minimum(*(probs[name][choices].gather(1, top).sum(-1) for name in ("kd", "reverse-kl")))
    choices = choices[known >= known.median()]
    gaps = probs["reverse-kl"][choices].amax(-1) - probs["kd"][choices].amax(-1)
    return int(choices[gaps.median(0).indices])


def cover_or_seek(runs: dict[str, Path], test: Path, path: Path) -> None:
    """The teacher beside a student of each KL: where it has a choice of the next token, and on average."""
    tokenizer: Any = AutoTokenizer.from_pretrained(runs["teacher"] / "final")
    texts = []
    for row in map(json.loads, test.read_bytes().splitlines()):
        prompt = tokenizer.encode(row["prompt"])
        whole = tokenizer.encode(row["prompt"] + row["completion"][0])  # On its own, the answer would get a space.
        texts.append((prompt, whole[len(prompt) :]))
    probs = {name: _distributions(runs[name], texts) for name in _LOSSES}
    before = [answer[:length] for _, answer in texts for length in range(len(answer))]
    position = _typical_choice(probs)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_one_position(left, {name: p[position] for name, p in probs.items()}, tokenizer)
    context = tokenizer.decode(before[position][-8:]).strip()
    left.set_title(f"After “{context}”" if context else "An answer's first token", parse_math=False)
    _draw_mistakes(right, probs)
    _save(figure, path)


def quality_and_diversity(runs: dict[str, Path], test: Path, metric: str, path: Path) -> None:
    """A line for each model, as the temperature rises. A better model lies higher; a sharper one only further left."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name in filter(runs.__contains__, _COLOURS):
        points = [score(runs[name], test, temperature) for temperature in _TEMPERATURES]
        quality = [point.means[metric] for point in points]
        diversity = [0.0] + [fmean(point.by_prompt("diversity")) for point in points[1:]]
        axes.plot(diversity, quality, color=_COLOURS[name], marker=_MARKERS[name], label=name)
    temperatures = ", ".join(map(str, _TEMPERATURES))
    axes.set_title(f"From left to right, temperatures of {temperatures}")
    axes.set_xlabel("diversity: 100 − ROUGE-L between two answers to one prompt")
    axes.set_ylabel(f"quality: {metric} on the test prompts")
    axes.legend(frameon=False)
    _save(figure, path)
