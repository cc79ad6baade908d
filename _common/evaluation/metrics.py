"""The metrics of a text against its references: ROUGE, exact match and F1; and those of a whole split."""

import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..data.batch import Example
from ..data.chat_template import END_THINK
from ..data.layouts import COT_MARKER, GROUP_FIELDS
from ..data.messages import without
from ..data.tasks import as_json, normalise, without_reasoning, words
from ..data.tokenizer import Tokens
from ..distributed import gather
from ..types import Row, Scores


def _any_script_words(text: str) -> list[str]:
    """A word is a run of letters, combining marks and digits, in any script."""
    text = unicodedata.normalize("NFC", text.lower())
    return words("".join(character if unicodedata.category(character)[0] in "LMN" else " " for character in text))


@cache
def _rouge_scorer(kind: str, paper: bool) -> Any:
    from rouge_score import rouge_scorer, tokenize, tokenizers  # slow to import, and not every run evaluates text

    stem = lru_cache(2**18)(tokenizers.porter.PorterStemmer().stem)  # Stemming is most of ROUGE's time.

    def split(text: str) -> list[str]:
        if paper or text.isascii():
            return tokenize.tokenize(text, SimpleNamespace(stem=stem))
        return [stem(word) if len(word) > 3 and word.isascii() else word for word in _any_script_words(text)]

    return rouge_scorer.RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=split))


def rouge(prediction: str, reference: str, kind: str = "rougeL", paper: bool = False) -> float:
    """rouge-score's F-measure. Its own tokenizer drops every letter but a to z, which only `paper` does here."""
    return _rouge_scorer(kind, paper).score(reference, prediction)[kind].fmeasure


def _f1(prediction: str, reference: str) -> float:
    ours = Counter(words(prediction))
    theirs = Counter(words(reference))
    shared = (ours & theirs).total()
    return 2 * shared / max(1, ours.total() + theirs.total())


def _as_in_the_papers(text: str) -> str:
    return " ".join(re.sub(f"[{re.escape(string.punctuation)}]", "", text).lower().split())


def score_text(prediction: str, references: Sequence[str], task: str = "", paper: bool = False) -> Scores:
    """Metrics from 0 to 100 against the best reference. With `paper`, by Super-NaturalInstructions' rules."""
    task = task.lower()
    if task in ("multirc", "record"):  # BiLD evaluates these two by rules of their own.
        references = "★".join(references).split("★")
    references = list(map(str.strip, references))
    tidy: Callable[[str], str] = _as_in_the_papers if paper else normalise
    matches = tidy(prediction) in map(tidy, references)
    tidy = str if paper or task in ("multirc", "record") else tidy
    right = tidy(prediction) in map(tidy, references)
    f1s = [_f1(tidy(prediction), tidy(reference)) for reference in references]
    f1 = sum(f1s) / len(f1s) if task == "record" and not right else max(f1s)
    if task == "multirc":
        lines = set(map(str.strip, prediction.splitlines())) - {""}
        right, f1 = lines == set(references), _f1(prediction, " ".join(references))
    rouge_l = max(rouge(prediction, reference, paper=paper) for reference in references)
    return {"rougeL": 100.0 * rouge_l, "exact_match": 100.0 * matches, "accuracy": 100.0 * right, "f1": 100.0 * f1}


def _same_json(ours: Any, theirs: Any) -> bool:
    """Python's own equality takes true for 1."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_same_json(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same_json, ours, theirs))
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)


class Prediction(NamedTuple):
    place: int
    shown: Row  # its line in the predictions file, apart from the metrics
    scores: Scores


def _after(marker: str | None, text: str) -> str:
    """What follows the last marker, or else the whole text."""
    if not marker:
        return text
    return text.rpartition(marker)[2]


def predict(example: Example, answer: Sequence[int], model: Tokens, seed: int) -> Prediction:
    """Decode an answer, and compute its metrics if the example has references."""
    hit_limit = len(answer) >= model.sampling_limit(example) and answer[-1] not in model.stop_ids
    text = model.decode(answer)
    if hit_limit and example.text.endswith(model.template.opened_reasoning) and END_THINK not in text:
        text = model.template.opened_reasoning + text  # The prompt has opened reasoning that never ended.
    marker = example.row.get("response_split")
    text = _after(marker, text).strip()
    references = [_after(marker, reference) for reference in example.references]
    shown = {"prompt": example.text, "prediction": text, "references": references, "seed": seed}
    shown |= {name: str(example.row[name]).strip() for name in GROUP_FIELDS if name in example.row}
    if example.columns:
        shown["columns"] = example.columns

    scores: Scores = {}
    if references:
        text, *references = (without_reasoning(model.template.turn_of(t)["content"]) for t in (text, *references))
        if example.row.get("value"):
            text = _after(COT_MARKER.strip(), text)
        scores = score_text(text.strip(), references, example.row.get("task_name", ""), model.args.paper_scoring)
        if example.kind == "json" and not model.args.paper_scoring:
            found = as_json(text)
            is_equal = found is not None and any(_same_json(found, as_json(one)) for one in references)
            scores["accuracy"] = scores["exact_match"] = 100.0 * is_equal
    scores["length"] = sum(token not in model.stop_ids for token in answer)
    scores["hit_limit"] = int(hit_limit)
    return Prediction(example.place, shown, scores)


def gather_predictions(predictions: Sequence[Prediction]) -> list[Prediction]:
    """Every rank's predictions, in the file's order."""
    return sorted(chain(*gather(predictions)), key=attrgetter("place"))


def mean_scores(predictions: Sequence[Prediction]) -> Scores:
    """Means over rows and seeds: overall, and per group under names like `rougeL/category/open_qa`."""
    values = defaultdict(list)
    are_programs = 2 * sum("not_run" in prediction.shown for prediction in predictions) > len(predictions)
    for _, shown, scores in predictions:
        if are_programs:  # The accuracy of the few other answers would be taken for that of the whole split.
            scores = without(scores, "accuracy", "no_value")
        elif "not_run" in shown:
            scores = scores | {"accuracy": 0.0, "no_value": 1}
        groups = [f"/{field}/{shown[field]}" for field in GROUP_FIELDS if field in shown]
        for group in ("", *groups):
            for name, value in scores.items():
                values[name + group].append(value)
    return {name: math.fsum(values[name]) / len(values[name]) for name in sorted(values)}


def pass_at_k(predictions: Sequence[Prediction]) -> Scores:
    """The share of the rows that any of the k seeds gets right."""
    by_row = defaultdict(list)
    for place, _, scores in predictions:
        if "accuracy" in scores:
            by_row[place].append(scores["accuracy"])
    k = max(map(len, by_row.values()), default=0)
    return {f"pass@{k}": fmean(map(max, by_row.values()))} if k > 1 else {}


def class_scores(predictions: Sequence[Prediction], classes: Iterable[str]) -> Scores:
    """Macro-F1 over the references' classes, the commonest one's share, and the share of answers that are no class."""
    pairs = []
    for _, shown, scores in predictions:
        if "accuracy" in scores:
            right = normalise(without_reasoning(shown["references"][0]))
            pairs.append((right, right if scores["accuracy"] else normalise(said(shown))))
    if not pairs:
        return {}
    true, predicted = map(Counter, zip(*pairs, strict=True))
    hits = Counter(right for right, ours in pairs if right == ours)
    known = {*true, *map(normalise, classes)}
    return {
        "macro_f1": 100 * fmean(2 * hits[name] / (true[name] + predicted[name]) for name in true),
        "majority": 100 * max(true.values()) / len(pairs),
        "no_class": 100 * fmean(ours not in known for _, ours in pairs),
    }


def said(shown: Row) -> str:
    """A prediction's answer: its final value if it has one, and never its reasoning."""
    return shown.get("value") or without_reasoning(shown.get("prediction", ""))
