"""The metrics of a text against its references."""

import random
import re

import pytest
from chats import case, encode, tokens
from helpers import GOLDEN
from rouge_score.rouge_scorer import RougeScorer

import common


def test_golden_rouge_and_exact_match():
    given = GOLDEN["metrics"]["instruction"]
    scores = list(map(common.score_text, given["predictions"], given["references"]))
    for name, expected in given["values"].items():
        assert sum(score[name] for score in scores) / 3 == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["rouge1", "rouge2", "rougeL"])
def test_english_text_and_under_paper_scoring_any_text_scores_as_in_rouge_score(kind):
    rng, theirs = random.Random(0), RougeScorer([kind], use_stemmer=True)
    words = ["Running", "runs", "café", "naïve,", "it's", "3.14", "the", "cats", "cat", "🙂", "x_y", "flies\n", "今"]
    for _ in range(200):
        prediction, reference = (" ".join(rng.choices(words, k=rng.randint(4, 9))) for _ in range(2))
        assert (
            common.rouge(prediction, reference, kind, paper=True) == theirs.score(reference, prediction)[kind].fmeasure
        )
        prediction, reference = (re.sub("[éï今]", "", text) for text in (prediction, reference))
        assert common.rouge(prediction, reference, kind) == theirs.score(reference, prediction)[kind].fmeasure


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("今天天气很好", "今天天气很好", 1),
        ("今天很好。", "今天天气很好", 0.8),
        ("Tôi bán cá", "Tối bàn cờ", 0),
        ("Cafe\u0301 noir", "café noir", 1),
        ("Привет, мир", "привет большой мир", 0.8),
        ("नमस्ते दुनिया", "नमस्ते दोस्त", 0.5),
    ],
)
def test_other_scripts(prediction, reference, expected):
    assert common.rouge(prediction, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "references", "task", "accuracy", "f1"),
    [
        ("a b", ["a c d"], "CB", 0, 40),
        ("Yes", ["yes"], "", 100, 100),
        ("b\na", ["a★b"], "MultiRC", 100, 100),
        ("a", ["a★b"], "MultiRC", 0, 200 / 3),
        ("b", ["a★b"], "ReCoRD", 100, 100),
        ("a x", ["a★b"], "ReCoRD", 0, 100 / 3),
        ("b", ["a★b"], "other", 0, 0),
    ],
)
def test_accuracy_and_f1(prediction, references, task, accuracy, f1):
    scores = common.score_text(prediction, references, task)
    assert (scores["accuracy"], scores["f1"]) == pytest.approx((accuracy, f1))


def test_response_split_and_groups(tiny):
    model = common.Model(tiny(), common.Args())
    fields = [{"response_split": "c", "category": "x"}, {"category": "y"}, {"category": "y"}]
    examples = [
        common.Example([3], [], references=[text], row=row)
        for text, row in zip(["a c d", "a", ""], fields, strict=True)
    ]
    examples[2].references = []
    predictions = [common.predict(example, [5, 4, 5, 6, 0], model, 0) for example in examples]  # c b c d
    assert [prediction.shown["prediction"] for prediction in predictions] == ["d", "c b c d", "c b c d"]
    means = common.mean_scores(predictions)
    assert [means[f"accuracy{group}"] for group in ("", "/category/x", "/category/y")] == [50, 100, 0]
    assert means["length"] == 4


@pytest.mark.parametrize(
    ("prediction", "reference", "matches", "in_papers"),
    [
        ("314", "3.14", False, True),
        ("-5", "5", False, True),
        ("-$5", "$5", False, True),
        (".5", "5", False, True),
        ("1/2", "12", False, True),
        ("1,5", "15", False, True),
        ("<", ">", False, True),
        ("−5", "-5", True, False),
        ("It is  3.14.", "it is 3.14", True, True),
        ("$1,000", "$1000", True, True),
        ("Co-op!", "coop", True, True),
        ("(1, 2]", "[1, 2)", False, True),
    ],
)
def test_exact_match_keeps_what_a_number_needs(prediction, reference, matches, in_papers):
    assert common.score_text(prediction, [reference])["exact_match"] == 100 * matches
    assert common.score_text(prediction, [reference], paper=True)["exact_match"] == 100 * in_papers


@pytest.mark.parametrize("paper", [False, True])
def test_predictions_follow_paper_scoring(tiny, paper):
    model = common.Model(tiny(spell={}), common.Args(paper_scoring=paper))
    example = common.Example([3], [], references=["3.14"])
    assert common.predict(example, model.tokenizer.encode("314"), model, 0).scores["exact_match"] == 100 * paper


@pytest.mark.parametrize(
    ("name", "said", "right"),
    [
        ("thinks", "<think>\nOther words.\n</think>\n\n5<|end|>", True),
        ("opens", "Other words.\n</think>\n\n5<|end|>", True),
        ("channels", "<|aside|>Other words.<|end|><|assistant|><|final|>5<|done|>", True),
        ("plain", "5<|end|>", True),
        ("thinks", "<think>\nTwo and three make five.\n</think>\n\n6<|end|>", False),
        ("thinks", "<think>\n5", False),
        ("opens", "5", False),
    ],
)
def test_reasoning_is_not_scored_as_the_answer(name, said, right):
    model = tokens(name)
    answer = model.tokenizer.encode(said)
    example = encode(model, case("reasoning_content"))
    example.limit = len(answer)
    scores = common.predict(example, answer, model, 0).scores
    assert scores["rougeL"] == scores["exact_match"] == 100 * right


@pytest.mark.parametrize(("limit", "context"), [(3, 99), (99, 5)])
def test_hit_limit_counts_the_answers_that_the_limit_or_the_context_ended(limit, context):
    model = tokens(context=context)
    example = common.Example([5, 6], [], limit=limit)
    predictions = [common.predict(example, answer, model, 0) for answer in ([7, 7, 7], [7, 7, 0], [7, 0], [0])]
    assert [prediction.scores["hit_limit"] for prediction in predictions] == [1, 0, 0, 0]
    assert common.mean_scores(predictions)["hit_limit"] == 0.25
