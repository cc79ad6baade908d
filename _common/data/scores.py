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
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..aliases import Row, Scores
from ..ranks import gather
from .examples import Example
from .layouts import COT_MARKER, GROUP_FIELDS
from .tokens import Tokens

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"


def words(text: str) -> list[str]:
    """Split at spaces; but Chinese, Japanese, Thai and their like, which have none, by character."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def _any_script_words(text: str) -> list[str]:
    return words("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.lower()))


@cache
def _rouge_scorer(kind: str, latin: bool) -> Any:
    from rouge_score import rouge_scorer, tokenize, tokenizers  # slow to import, and not every run scores text

    stemmer = SimpleNamespace(stem=lru_cache(2**18)(tokenizers.porter.PorterStemmer().stem))  # most of ROUGE's time
    split = partial(tokenize.tokenize, stemmer=stemmer) if latin else _any_script_words
    return rouge_scorer.RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def rouge(prediction: str, reference: str, kind: str = "rougeL") -> float:
    """rouge-score's F-measure. Its own tokenizer keeps only a-z and digits, so other scripts get one of ours."""
    letters = [c.isascii() or "LATIN" in unicodedata.name(c, "") for c in reference if c.isalpha()]
    return _rouge_scorer(kind, 2 * sum(letters) >= len(letters)).score(reference, prediction)[kind].fmeasure


def _f1(prediction: str, reference: str) -> float:
    ours, theirs = Counter(words(prediction)), Counter(words(reference))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _normalise(text: str) -> str:
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def score_text(prediction: str, references: Sequence[str], task: str = "") -> Scores:
    """Scores from 0 to 100 against the best reference. BiLD's MultiRC and ReCoRD have rules of their own."""
    if task.lower() in ("multirc", "record"):
        references = [part for reference in references for part in reference.split("★")]
    references = [reference.strip() for reference in references]
    right, f1s = prediction in references, [_f1(prediction, reference) for reference in references]
    if task.lower() == "multirc":
        lines = {line.strip() for line in prediction.splitlines() if line.strip()}
        right, f1s = lines == set(references), [_f1(prediction, " ".join(references))]
    elif task.lower() == "record" and not right:
        f1s = [sum(f1s) / len(f1s)]
    return {
        "rougeL": 100.0 * max(rouge(prediction, reference) for reference in references),
        "exact_match": 100.0 * (_normalise(prediction) in map(_normalise, references)),
        "accuracy": 100.0 * right,
        "f1": 100.0 * max(f1s),
    }


class Prediction(NamedTuple):
    place: int
    shown: Row  # with the scores, its line in the predictions file
    scores: Scores


def predict(example: Example, answer: Sequence[int], model: Tokens, seed: int) -> Prediction:
    """Decode an answer, and score it if the example has references."""
    marker = example.row.get("response_split")
    text, *references = (t.rpartition(marker)[2] if marker else t for t in (model.decode(answer), *example.references))
    final = text.rpartition(COT_MARKER.strip())[2] if example.row.get("value") else text  # Reasoning isn't scored.
    scores = score_text(final.strip(), references, example.row.get("task_name", "")) if references else {}
    shown = {"prompt": example.text, "prediction": text.strip(), "references": references, "seed": seed}
    shown |= {"value": final.strip()} if example.row.get("value") else {}
    shown |= {name: example.row[name] for name in GROUP_FIELDS if name in example.row}
    return Prediction(example.place, shown, scores | {"length": sum(token not in model.stop_ids for token in answer)})


def gather_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Every rank's predictions, in the file's order."""
    return sorted(chain(*gather(predictions)), key=lambda prediction: prediction.place)


def mean_scores(predictions: Sequence[Prediction]) -> Scores:
    """Means over rows and seeds: overall, and per group under names like `rougeL/category/open_qa`."""
    values = defaultdict(list)
    for _, shown, scores in predictions:
        for group in ("", *(f"/{name}/{shown[name]}" for name in GROUP_FIELDS if name in shown)):
            for name, value in scores.items():
                values[name + group].append(value)
    return {name: math.fsum(numbers) / len(numbers) for name, numbers in sorted(values.items())}
