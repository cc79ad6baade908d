"""The metrics of a text against its references: ROUGE, exact match and F1."""

import math
import re
import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..data.batch import Example
from ..data.chat_template import END_THINK, THINK
from ..data.layouts import COT_MARKER, GROUP_FIELDS
from ..data.messages import without
from ..data.tokenizer import Tokens
from ..distributed import gather
from ..types import Row, Scores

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


def _normalise(text: str, paper: bool) -> str:
    """Lower case, single spaces, and no punctuation but that which a number needs. The papers delete that too."""
    if paper:
        bare = re.sub(_PUNCTUATION, "", text)
    else:
        text = re.sub(_THOUSANDS_COMMA, "", text.replace("−", "-"))
        bare = re.sub(f"({_PART_OF_A_NUMBER})|{_PUNCTUATION}", r"\1", text)
        bare = bare.strip() or text  # The answers < and > are not the same.
    return " ".join(bare.lower().split())


def score_text(prediction: str, references: Sequence[str], task: str = "", paper: bool = False) -> Scores:
    """Metrics from 0 to 100 against the best reference. With `paper`, by Super-NaturalInstructions' rules."""
    task = task.lower()
    if task in ("multirc", "record"):  # BiLD evaluates these two by rules of their own.
        references = "★".join(references).split("★")
    references = list(map(str.strip, references))
    right = prediction in references
    f1s = [_f1(prediction, reference) for reference in references]
    f1 = sum(f1s) / len(f1s) if task == "record" and not right else max(f1s)
    if task == "multirc":
        lines = set(map(str.strip, prediction.splitlines())) - {""}
        right, f1 = lines == set(references), _f1(prediction, " ".join(references))
    matches = _normalise(prediction, paper) in [_normalise(reference, paper) for reference in references]
    rouge_l = max(rouge(prediction, reference, paper=paper) for reference in references)
    return {"rougeL": 100.0 * rouge_l, "exact_match": 100.0 * matches, "accuracy": 100.0 * right, "f1": 100.0 * f1}


class Prediction(NamedTuple):
    place: int
    shown: Row  # its line in the predictions file, apart from the metrics
    scores: Scores


def _after(marker: str | None, text: str) -> str:
    """What follows the last marker, or else the whole text."""
    if not marker:
        return text
    return text.rpartition(marker)[2]


def without_reasoning(text: str) -> str:
    """What follows the reasoning between <think> and </think>. If that never ends, there is no answer."""
    if END_THINK not in text and text.lstrip().startswith(THINK):
        return ""
    return _after(END_THINK, text)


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

    scores: Scores = {}
    if references:
        text, *references = (without_reasoning(model.template.turn_of(t)["content"]) for t in (text, *references))
        if example.row.get("value"):
            text = _after(COT_MARKER.strip(), text)
        scores = score_text(text.strip(), references, example.row.get("task_name", ""), model.args.paper_scoring)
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
