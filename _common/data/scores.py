"""Scores of answers against their references."""

from __future__ import annotations

import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..aliases import Row, Scores
from ..ranks import gather
from .examples import Example
from .layouts import COT_MARKER, GROUP_FIELDS
from .tokens import Tokens

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"

_PUNCTUATION = f"[{re.escape(string.punctuation)}]"
_THOUSANDS_COMMA = r"(?<=\d),(?=\d{3}(?!\d))"
_PART_OF_A_NUMBER = "|".join(
    [
        rf"(?<=\d){_PUNCTUATION}(?=\d)",  # 3.14, 1/2, 9:30
        r"(?<![\w.])\.(?=\d)",  # .5
        r"(?<![\w-])-(?=[$€£¥₹]?\.?\d)",  # -5, but not covid-19
    ]
)


def words(text: str) -> list[str]:
    """Split at spaces; but Chinese, Japanese, Thai and their like, which have none, by character."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def _any_script_words(text: str) -> list[str]:
    characters = list(text.lower())
    for place, character in enumerate(characters):
        if unicodedata.category(character)[0] not in "LMN":  # letters, their marks, and numbers
            characters[place] = " "
    return words("".join(characters))


def _is_mostly_latin(text: str) -> bool:
    letters = list(filter(str.isalpha, text))
    latin = sum(letter.isascii() or "LATIN" in unicodedata.name(letter, "") for letter in letters)
    return 2 * latin >= len(letters)


@cache
def _rouge_scorer(kind: str, latin: bool) -> Any:
    from rouge_score import rouge_scorer, tokenize, tokenizers  # slow to import, and not every run scores text

    split: Any = _any_script_words
    if latin:
        stem = lru_cache(2**18)(tokenizers.porter.PorterStemmer().stem)  # Stemming is most of ROUGE's time.
        split = partial(tokenize.tokenize, stemmer=SimpleNamespace(stem=stem))
    return rouge_scorer.RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def rouge(prediction: str, reference: str, kind: str = "rougeL") -> float:
    """rouge-score's F-measure. Its own tokenizer keeps only a-z and digits, so other scripts get one of ours."""
    scorer = _rouge_scorer(kind, _is_mostly_latin(reference))
    return scorer.score(reference, prediction)[kind].fmeasure


def _f1(prediction: str, reference: str) -> float:
    ours = Counter(words(prediction))
    theirs = Counter(words(reference))
    shared = (ours & theirs).total()
    return 2 * shared / max(1, ours.total() + theirs.total())


def _normalise(text: str, paper: bool) -> str:
    """Lower case, single spaces, and no punctuation but that which a number needs. The papers delete that too."""
    if paper:
        bare = re.sub(_PUNCTUATION, "", text)
    else:
        text = re.sub(_THOUSANDS_COMMA, "", text.replace("−", "-"))
        bare = re.sub(f"({_PART_OF_A_NUMBER})|{_PUNCTUATION}", r"\1", text)
        bare = bare.strip() or text  # The answers < and > are not the same.
    return " ".join(bare.lower().split())


def _accuracy_and_f1(prediction: str, references: list[str], task: str) -> tuple[bool, float]:
    """BiLD's MultiRC and ReCoRD have rules of their own."""
    if task == "multirc":
        lines = set(map(str.strip, prediction.splitlines())) - {""}
        return lines == set(references), _f1(prediction, " ".join(references))
    right = prediction in references
    f1s = [_f1(prediction, reference) for reference in references]
    if task == "record" and not right:
        return right, sum(f1s) / len(f1s)
    return right, max(f1s)


def score_text(prediction: str, references: Sequence[str], task: str = "", paper: bool = False) -> Scores:
    """Scores from 0 to 100 against the best reference. With `paper`, `exact_match` is Super-NaturalInstructions'."""
    task = task.lower()
    if task in ("multirc", "record"):
        references = "★".join(references).split("★")
    references = list(map(str.strip, references))
    right, f1 = _accuracy_and_f1(prediction, references, task)
    normalise = partial(_normalise, paper=paper)
    matches = normalise(prediction) in map(normalise, references)
    rouge_l = max(rouge(prediction, reference) for reference in references)
    return {"rougeL": 100.0 * rouge_l, "exact_match": 100.0 * matches, "accuracy": 100.0 * right, "f1": 100.0 * f1}


class Prediction(NamedTuple):
    place: int
    shown: Row  # with the scores, its line in the predictions file
    scores: Scores


def _after(marker: str | None, text: str) -> str:
    """What follows the last marker, or else the whole text."""
    if not marker:
        return text
    return text.rpartition(marker)[2]


def predict(example: Example, answer: Sequence[int], model: Tokens, seed: int) -> Prediction:
    """Decode an answer, and score it if the example has references."""
    marker = example.row.get("response_split")
    text = _after(marker, model.decode(answer))
    references = [_after(marker, reference) for reference in example.references]
    shown = {"prompt": example.text, "prediction": text.strip(), "references": references, "seed": seed}
    if example.row.get("value"):  # Reasoning isn't scored.
        text = _after(COT_MARKER.strip(), text)
        shown["value"] = text.strip()
    for name in GROUP_FIELDS:
        if name in example.row:
            shown[name] = example.row[name]

    scores: Scores = {}
    if references:
        task = example.row.get("task_name", "")
        scores = score_text(text.strip(), references, task, model.args.paper_scoring)
    scores["length"] = sum(token not in model.stop_ids for token in answer)
    return Prediction(example.place, shown, scores)


def gather_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Every rank's predictions, in the file's order."""
    return sorted(chain(*gather(predictions)), key=attrgetter("place"))


def mean_scores(predictions: Sequence[Prediction]) -> Scores:
    """Means over rows and seeds: overall, and per group under names like `rougeL/category/open_qa`."""
    values = defaultdict(list)
    for _, shown, scores in predictions:
        groups = [f"/{field}/{shown[field]}" for field in GROUP_FIELDS if field in shown]
        for group in ("", *groups):
            for name, value in scores.items():
                values[name + group].append(value)
    return {name: math.fsum(values[name]) / len(values[name]) for name in sorted(values)}
