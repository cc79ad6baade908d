import csv
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import (
    GOLDEN,
    SMALL,
    VOCABULARY,
    assert_golden,
    dense_logits,
    examples_of,
    metrics,
    ranking_rows,
    read_lines,
    reference,
    results,
    run,
    write_rows,
)
from teachers import interrupt

import common
import rank_ft
from examples import report

FLAGS = {"template": "{query} m {document} l", "relevant_token": "k"}


def test_golden():
    scores = torch.tensor(GOLDEN["inputs"]["rank_scores"], requires_grad=True)
    assert_golden("rank", rank_ft.pair_loss(scores[:, 0], scores[:, 1], 1).mean(), {"rank_scores": scores})


@pytest.mark.parametrize("seed", range(20))
def test_scores_equal_trec_evals(seed):
    pytrec_eval, rng = pytest.importorskip("pytrec_eval"), random.Random(seed)
    labels = [rng.choice([0, 0, 0, 1, 2, 3]) for _ in range(rng.randint(4, 30))]
    scores = [rng.random() for _ in labels[3:]]
    evaluator = pytrec_eval.RelevanceEvaluator(
        {"q": {str(i): x for i, x in enumerate(labels)}}, {"map", "recip_rank", "ndcg_cut"}
    )
    theirs = evaluator.evaluate({"q": {str(i): score for i, score in enumerate(scores, 3)}})["q"]
    expected = {"mrr": 100 * theirs["recip_rank"], "map": 100 * theirs["map"], "ndcg@10": 100 * theirs["ndcg_cut_10"]}
    assert rank_ft.query_scores(labels[3:], scores, unranked=labels[:3]) == pytest.approx(expected)


def test_scores_that_are_not_numbers_earn_nothing():
    assert rank_ft.query_scores([1, 0, 0], [float("nan") for _ in range(3)])["mrr"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("labels", [[1, 0, 0], [0, 0, 1]])
def test_ties_earn_nothing(labels):
    scores = rank_ft.ranking_scores([[{"label": label, "score": 0.5} for label in labels]], 1)
    assert [scores[name] for name in ("pair_accuracy", "mrr", "map", "ndcg@10")] == pytest.approx(
        [0, 100 / 3, 100 / 3, 50]
    )


def test_a_long_input_loses_the_end_of_its_document(tiny):
    args = rank_ft.Args(model=tiny("t5"), **SMALL | FLAGS | {"max_prompt_length": 8})
    model, notes = common.Model(args.model, args, seq2seq=True), Counter()
    encode = rank_ft.CandidateEncoder(model, args)
    (example,) = encode({"query": "a b", "document": "c d e f g h", "label": "1"}, True, notes)
    assert model.tokenizer.decode(example.prompt) == "a b m c d e l </s>" and notes.total() == 1
    with pytest.raises(common.Mistake, match="fill the 8 tokens"):
        encode({"query": "a a a a a a", "document": "c"}, False, notes)


def test_pairs_stay_within_a_query_and_follow_the_grades():
    judged = [("a", 2), ("b", 1), ("a", 1), ("a", 0), ("b", 0), ("a", 0), ("c", 1), ("c", 1)]

    class Candidates(list):
        order = np.arange(len(judged))

    rows = [{"query": q, "document": str(i), "label": y} for i, (q, y) in enumerate(judged)]
    pairs = rank_ft.Pairs(Candidates(common.Example([1], [1], row=row, place=i) for i, row in enumerate(rows)))
    drawn = {(x.place, y.place) for step in range(1, 40) for x, y in pairs.step_share(step, rank_ft.Args(model=""))}
    assert drawn == {(0, 2), (0, 3), (0, 5), (2, 3), (2, 5), (1, 4)}


def score(model, query, document):
    ids = [3 + "abcdefghijklm".index(word) for word in f"{query} m {document} l".split()]
    return model(input_ids=torch.tensor([[*ids, 0]]), decoder_input_ids=torch.tensor([[1]])).logits[0, 0, 13]


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_step_against_a_dense_reference(tiny, tmp_path, family):
    data = [row | {"neg": row["neg"][0]} for row in ranking_rows(4)]
    given = {
        "train": write_rows(tmp_path / "rows.jsonl", data),
        "micro_batch_size": 3,
        "dropout": 0,
        "rank_temperature": 2,
    }
    (record,) = metrics(run(rank_ft, tmp_path / "run", model=tiny(family), steps=1, **given, **FLAGS))
    model = reference(tiny(family))
    scores = torch.stack(
        [torch.stack([score(model, row["query"], row[side]) for side in ("pos", "neg")]) for row in data]
    )
    loss = torch.nn.functional.cross_entropy(scores / 2, torch.zeros(4, dtype=torch.long))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert (record["loss"], record["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-4)


@pytest.mark.slow
def test_it_learns_and_then_reranks_candidates_without_labels(tiny, tmp_path):
    data = [{"query": query, "pos": f"{query} a", "neg": [f"{query} b", "b"]} for query in "cdefg"]
    train = write_rows(tmp_path / "judged.jsonl", data)
    new = write_rows(tmp_path / "new.jsonl", [{"query": "c", "document": text} for text in ("c b", "c a")])
    out = run(
        rank_ft,
        tmp_path / "run",
        model=tiny("flan"),
        train=train,
        test=[train, new],
        steps=30,
        lr=0.01,
        dropout=0,
        **FLAGS,
    )
    assert results(out)["judged"]["ndcg@10"] == results(out)["judged"]["pair_accuracy"] == 100
    assert results(out)["new"] == {"count": 2, "queries": 1}
    model = reference(out / "final")
    for line in read_lines(out / "predictions/new.jsonl"):
        assert line["score"] == pytest.approx(score(model, line["query"], line["document"]).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"query": "a", "document": "b", "label": 1}, {}, "no pair to learn from"),
        ({"query": "a", "document": "b", "label": "good"}, {}, "line 1: the label or score 'good' is not a number"),
        ({"q": "a", "d": "b"}, {}, "--columns"),
        ({"query": "a", "pos": "b", "neg": "c"}, {"relevant_token": "a b"}, "--relevant-token"),
        ({"query": "a", "pos": "b", "neg": "c"}, {"template": "{query}"}, "--template"),
    ],
)
def test_refusals(tiny, tmp_path, row, flags, message):
    with pytest.raises(common.Mistake, match=message):
        run(rank_ft, tmp_path / "run", model=tiny("t5"), train=write_rows(tmp_path / "a.jsonl", [row]), **FLAGS | flags)


def test_rows_of_one_query_that_grade_a_document_differently_are_not_pooled(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"query": "a", "pos": p, "neg": n} for p, n in ("bc", "cd")])
    out = run(rank_ft, tmp_path / "run", model=tiny("t5"), test=path, steps=0, **FLAGS)
    b, c, d = (score(reference(tiny("t5")), "a", document).item() for document in "bcd")
    assert results(out)["a"]["pair_accuracy"] == 50 * (b > c) + 50 * (c > d)


@pytest.mark.parametrize("sides", ["bc", "cb"])
def test_a_repeated_row_is_ranked_apart_from_its_twin(tiny, tmp_path, sides):
    row = {"query": "a", "pos": sides[0], "neg": sides[1]}
    files = [write_rows(tmp_path / f"{name}.jsonl", [row] * n) for name, n in (("once", 1), ("thrice", 3))]
    scores = results(run(rank_ft, tmp_path / "run", model=tiny("t5"), test=files, steps=0, **FLAGS))
    assert scores["thrice"] == pytest.approx(scores["once"] | {"count": 6, "queries": 3}, rel=1e-4)


def test_a_table_with_both_layouts_reads_as_its_rows_do_without_their_empty_cells(tiny, tmp_path):
    data = [{"query": "a", "pos": p, "neg": n} for p, n in ("bc", "cd")]
    data += [{"query": "e", "document": document, "label": label} for document, label in (("f", 1), ("g", 0))]
    (tmp_path / "table.csv").write_text("query,pos,neg,document,label\na,b,c,,\na,c,d,,\ne,,,f,1\ne, ,,g,0\n")
    files = [write_rows(tmp_path / "clean.jsonl", data), tmp_path / "table.csv"]
    scores = results(run(rank_ft, tmp_path / "run", model=tiny("t5"), test=files, steps=0, **FLAGS))
    assert scores["table"] == scores["clean"] and (scores["table"]["count"], scores["table"]["queries"]) == (6, 3)


def test_a_row_without_documents_is_counted(tiny, tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [*ranking_rows(1), {"query": "b", "pos": [], "neg": []}])
    run(rank_ft, tmp_path / "run", model=tiny("t5"), test=path, steps=0, **FLAGS)
    assert "1 kept, 1 dropped for having no document" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"query": "a", "document_id": "x", "document": d, "label": n} for n, d in enumerate("bc")],
            "row 2 repeats a document",
        ),
        ([{"query": "a", "document": "b", "label": label} for label in (1, 0)], "row 2 repeats a document"),
        ([{"query": "a", "pos": ["b"], "neg": ["c", "b"]}], "line 1: a document stands in both"),
    ],
)
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_document_is_judged_once_for_its_query(tiny, tmp_path, rows, message, split):
    with pytest.raises(common.Mistake, match=message):
        run(rank_ft, tmp_path / "run", model=tiny("t5"), **FLAGS | {split: write_rows(tmp_path / "a.jsonl", rows)})


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_list_in_a_tables_cell_is_a_list(tiny, tmp_path, spell):
    row = {"query": "a", "pos": ["b c"], "neg": ["d", "e f", "g", "d"]}
    with open(tmp_path / "table.csv", "w") as file:
        csv.writer(file).writerows([list(row), ["a", spell(row["pos"]), spell(row["neg"])]])
    tests = [tmp_path / "table.csv", write_rows(tmp_path / "lines.jsonl", [row])]
    scores = results(run(rank_ft, tmp_path / "run", model=tiny("t5"), test=tests, **FLAGS))
    assert scores["table"] == scores["lines"] and scores["table"]["count"] == 4


# --- A teacher's scores, and decoders ---

SCORED = [{"query": "a", "document": "b c", "score": 2.5}, {"query": "a", "document": "d", "score": -1}]
ONE_STEP = FLAGS | {"steps": 1, "dropout": 0, "eval_every": 0}


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize(
    "rows", [SCORED, [{"query": "a", "pos": ["b c"], "neg": ["d"], "pos_scores": [2.5], "neg_scores": [-1]}]]
)
def test_the_margin_of_a_teachers_scores_against_the_models_own_forward_pass(tiny, tmp_path, family, rows):
    def score(document):
        example = examples_of([{"prompt": f"a m {document} l", "completion": ""}], seq2seq=family == "t5")
        logits = dense_logits(reference(tiny(family)), example)[0]
        return (logits[VOCABULARY.index("k")] - logits[VOCABULARY.index("j")] * (family == "llama")).item()

    flags = ONE_STEP | {"irrelevant_token": "j" if family == "llama" else None}
    out = run(rank_ft, tmp_path / "run", model=tiny(family), train=write_rows(tmp_path / "a.jsonl", rows), **flags)
    assert metrics(out, "loss") == pytest.approx([(score("b c") - score("d") - 3.5) ** 2], rel=1e-4)


def test_its_own_predictions_teach_but_a_score_beside_a_label_is_the_users_to_explain(tiny, tmp_path):
    test = write_rows(tmp_path / "a.jsonl", [row | {"label": n} for n, row in enumerate(SCORED)])
    with pytest.raises(common.Mistake, match="--train-on labels, or --train-on scores"):
        run(rank_ft, tmp_path / "refused", model=tiny("t5"), train=test, **ONE_STEP)
    scored = run(rank_ft, tmp_path / "teacher", model=tiny("t5"), test=test, **FLAGS) / "predictions/a.jsonl"
    out = run(rank_ft, tmp_path / "student", model=tiny("t5"), train=scored, **ONE_STEP)
    assert metrics(out, "loss") == pytest.approx([0], abs=1e-8)  # It is its own teacher.


def test_a_repeated_document_counts_once_unless_its_labels_conflict(tiny, tmp_path, capsys):
    rows = [{"query": "a", "document": text, "label": label} for text, label in (("b", 1), ("c", 0), ("b", 1))]
    run(rank_ft, tmp_path / "run", model=tiny("t5"), train=write_rows(tmp_path / "a.jsonl", rows), **ONE_STEP)
    assert "1 pairs an epoch" in capsys.readouterr().out
    rows[2]["label"] = 0
    with pytest.raises(common.Mistake, match="row 3 repeats a document"):
        run(rank_ft, tmp_path / "other", model=tiny("t5"), train=write_rows(tmp_path / "b.jsonl", rows), **ONE_STEP)


def test_there_is_no_mrr_or_map_without_an_irrelevant_document(tiny, tmp_path):
    rows = [{"query": "a", "document": text, "label": label} for text, label in (("b", 0.9), ("c", 0.01))]
    rows += [row | {"query": "b"} for row in rows] + [row | {"query": "c", "label": n} for n, row in enumerate(rows)]
    out = run(rank_ft, tmp_path / "run", model=tiny("t5"), test=write_rows(tmp_path / "a.jsonl", rows), **FLAGS)
    assert "pair_accuracy" in results(out)["a"] and not {"mrr", "map"} & results(out)["a"].keys()


def test_a_resumed_run_refuses_other_scores(tiny, tmp_path):
    flags = ONE_STEP | {"model": tiny("t5"), "train": write_rows(tmp_path / "a.jsonl", SCORED), "steps": 2}
    interrupt(rank_ft, tmp_path / "run", 2, **flags)
    write_rows(tmp_path / "a.jsonl", [SCORED[0] | {"score": 9}, SCORED[1]])
    with pytest.raises(common.Mistake, match="the data of --train has changed"):
        run(rank_ft, tmp_path / "run", **flags)


def test_report_compares_lists_that_share_a_query(tiny, tmp_path, capsys):
    test = write_rows(tmp_path / "a.jsonl", [{"query": "a", "pos": p, "neg": n} for p, n in ("bc", "de", "fg")])
    runs = [run(rank_ft, tmp_path / f"run{seed}", model=tiny("t5", seed), test=test, **FLAGS) for seed in (0, 1)]
    report.main([*map(str, runs), "--baseline", "run0"])
    assert "ndcg@10 (3 queries)" in capsys.readouterr().out
