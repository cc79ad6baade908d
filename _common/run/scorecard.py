"""How a run ends: the teacher, the untrained student and the trained one side by side, on the same rows."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ..data.tasks import normalise
from ..distributed import say
from ..evaluation.metrics import rouge, said
from ..types import Row, Scores

_ROWS = ["macro_f1", "no_class", "no_value", "loss", "divergence", "top1_agreement", "acceptance"]
COSTS = ["parameters", "answers_per_second", "tokens_per_second"]


def scorecard(models: dict[str, Scores], answers: dict[str, list[Row]], metric: str) -> Scores:
    """The figures, under names like `teacher/accuracy`. `answers` has each model's predictions."""
    trained = models["trained"]
    names = dict.fromkeys([metric, *(name for name in trained if name.startswith("pass@")), *_ROWS, *COSTS])
    card = {f"{model}/{name}": scores[name] for name in names for model, scores in models.items() if name in scores}
    card |= {name: trained[name] for name in ("count", "majority") if name in trained}
    pairs = list(zip(answers["trained"], answers.get("teacher", []), strict=False))
    if pairs and len(answers["trained"]) == len(answers["teacher"]):
        if metric == "rougeL":
            card["rougeL_with_teacher"] = 100 * fmean(rouge(said(ours), said(theirs)) for ours, theirs in pairs)
        else:
            card["agreement"] = 100 * fmean(normalise(said(ours)) == normalise(said(theirs)) for ours, theirs in pairs)
    if "majority" in trained:
        wrong = Counter((row["references"][0], said(row)) for row in answers["trained"] if row.get("accuracy") == 0)
        card |= {f"confusion/{right[:40]!r} for {ours[:40]!r}": count for (right, ours), count in wrong.most_common(3)}
    return card


def show_scorecard(card: Scores, split: str, models: Sequence[str]) -> None:
    names = dict.fromkeys(key.partition("/")[2] for key in card if key.rpartition("/")[0] in models)
    columns = [[f"{split} ({card['count']:,} rows)" if "count" in card else split, *names]]
    for model in models:
        columns.append([model, *(_cell(card.get(f"{model}/{name}")) for name in names)])
    widths = [max(map(len, column)) for column in columns]
    for label, *cells in zip(*columns, strict=True):
        say("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    if "agreement" in card:
        say(f"The student gives its teacher's answer to {card['agreement']:.1f}% of the rows.")
    if "rougeL_with_teacher" in card:
        say(f"Against its teacher's answers, the student's ROUGE-L is {card['rougeL_with_teacher']:.1f}.")
    if "majority" in card:
        say(f"Always answering the commonest class would have accuracy {card['majority']:.1f}.")
    for key, count in card.items():
        if key.startswith("confusion/"):
            say(f"  It took {key.removeprefix('confusion/')} in {count:,} of the rows.")


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value / 1e6:,.1f}M" if value >= 1e6 else f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def show_before_and_after(befores: Sequence[Row], afters: Sequence[Row]) -> None:
    """The answers to three rows, which tell what a metric can't."""
    pairs = [pair for pair in zip(befores, afters, strict=False) if "prediction" in pair[0]]
    pairs = [pair for pair in pairs if pair[0].get("seed") == pairs[0][0].get("seed")]
    if pairs:
        say("Three rows, before and after training:")
    for before, after in pairs[:: max(1, len(pairs) // 3)][:3]:
        say(f"  ...{before.get('prompt', '')[-100:]!r}")
        say(f"  before: {before['prediction'][:100]!r}\n  after:  {after['prediction'][:100]!r}")
