"""The lab's files of rows. They are split by prompt, so that no model is evaluated on a prompt that it has seen."""

import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

import common

Answers = dict[str, list[str]]  # every reference of each prompt

_DEV_PROMPTS = 100
_TEST_PROMPTS = 200


def read_answers(files: Sequence[str]) -> Answers:
    """From rows of `prompt` and `completion`, or of E2E's `mr` and `ref`."""
    answers: Answers = {}
    renaming = common.DataArgs(columns=("prompt=mr", "completion=ref"))
    for where, row in common.read_rows(files, renaming):
        prompt = row.get("prompt", "")
        completion = row.get("completion", "")
        references = completion if isinstance(completion, list) else [completion]
        if not references or not all(isinstance(text, str) and text.strip() for text in [prompt, *references]):
            raise common.Mistake(f"{where}: the lab needs text in `prompt` and `completion`, or in `mr` and `ref`")
        answers.setdefault(prompt.strip(), []).extend(references)
    return answers


def _hold_out(prompts: list[str], answers: Answers, most: int) -> Answers:
    """Take a fifth of the prompts off the list, but no more than `most`."""
    taken = [prompts.pop() for _ in range(min(most, len(prompts) // 5))]
    if not taken:
        raise common.Mistake("--train has too few different prompts to hold a fifth of them out")
    return {prompt: answers[prompt] for prompt in taken}


def _with_stray_words(pairs: list[tuple[str, str]], rng: random.Random) -> list[tuple[str, str]]:
    """A few words before half of the prompts. A teacher that has never seen any is thrown by PromptKD's soft prompt."""
    words = [word for _, answer in pairs for word in answer.split()]
    changed = []
    for prompt, answer in pairs:
        count = rng.choice([0, rng.randint(1, 8)])
        stray = rng.choices(words, k=count)
        changed.append((" ".join([*stray, prompt]), answer))
    return changed


def _write(path: Path, pairs: Iterable[tuple[str, str | list[str]]], middle: str = "") -> None:
    """Given a `middle` prompt, each row says in which half of the alphabetical order it is."""
    text = ""
    for prompt, answer in pairs:
        row = {"prompt": prompt + "\n", "completion": answer}
        if middle:
            row["half"] = "first" if prompt < middle else "second"
        text += json.dumps(row) + "\n"
    if path.exists() and path.read_text(encoding="utf-8") != text:
        raise common.Mistake(f"{path} holds other rows than these. Choose another --out")
    path.write_text(text, encoding="utf-8")


def write_rows(folder: Path, train: Answers, test: Answers, most: int | None = None) -> list[tuple[str, str]]:
    """Write the files, and return the training rows, at `most` so many a prompt. `test` is held out if empty."""
    rng = random.Random(0)
    prompts = sorted(train.keys() - test.keys())
    rng.shuffle(prompts)
    test = test or _hold_out(prompts, train, _TEST_PROMPTS)
    dev = _hold_out(prompts, train, _DEV_PROMPTS)
    pairs = [(prompt, answer) for prompt in prompts for answer in train[prompt][:most]]
    rng.shuffle(pairs)

    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / "all.jsonl", pairs)
    _write(folder / "stray.jsonl", _with_stray_words(pairs, rng))
    _write(folder / "dev.jsonl", dev.items())
    _write(folder / "test.jsonl", test.items())
    middle = sorted(prompts)[len(prompts) // 2]
    _write(folder / "first.jsonl", [pair for pair in pairs if pair[0] < middle])
    _write(folder / "second.jsonl", [pair for pair in pairs if pair[0] >= middle])
    _write(folder / "halves.jsonl", [(prompt, train[prompt]) for prompt, _ in pairs], middle)
    return pairs
