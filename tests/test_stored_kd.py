import fcntl
import json
import weakref

import numpy as np
import pytest
import torch
from helpers import VOCABULARY, metrics, random_rows, results, run, weights, write_rows
from processes import finish, snapshot
from teachers import GOLDEN, assert_golden, golden_logits, interrupt
from torch.testing import assert_close

import common
import kd
from examples import report
from examples.forks import stored_kd

LOSSES = ["forward_kl", "reverse_kl", "jsd", "tv", "skew_kl", "skew_reverse_kl"]


def bucketed(t, s, k, **flags):
    args = stored_kd.Args(student="", store="", **flags)
    kept = stored_kd.scores_to_store(t, k, args.kd_temperature)
    return stored_kd.divergence(torch.cat([kept["top"], kept["tail"][:, None]], 1), kept["ids"], s, args)


@pytest.fixture
def given(tiny, rows, tmp_path):
    models = {"teacher": tiny("llama", 1), "student": tiny(), "store": tmp_path / "store", "store_top_k": 4}
    return models | {"train": rows, "dev": rows, "steps": 3, "dropout": 0, "best_metric": "divergence"}


@pytest.mark.parametrize("name", [name for name in GOLDEN if name.startswith("stored") and "loss" in GOLDEN[name]])
def test_golden_losses(name):
    (s, t, labels), params = golden_logits(), GOLDEN[name]["params"]
    flags = {"loss": GOLDEN[name]["loss"], "kd_temperature": params["T"], "beta": params.get("beta", 0.5)}
    assert_golden(name, bucketed(t[labels >= 0], s[labels >= 0], params["k"], **flags).mean(), s)


def test_golden_scores():
    kept = stored_kd.scores_to_store(golden_logits()[1].flatten(0, 1), 4, 1)
    ids, log_p = (torch.tensor(values).flatten(0, 1) for values in GOLDEN["stored_scores"].values())
    assert_close((kept["ids"], kept["top"], kept["tail"]), (ids, log_p[:, :-1], log_p[:, -1]))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lower_bound_that_grows_with_k_to_the_dense_loss(loss):
    torch.manual_seed(0)
    t, s = 3 * torch.randn(2, 40, 12)
    dense = kd.divergence(t, s.requires_grad_(), None, kd.Args(teacher="", student="", loss=loss, kd_temperature=2))
    values = torch.stack([torch.zeros(40)] + [bucketed(t, s, k, loss=loss, kd_temperature=2) for k in range(1, 12)])
    assert (values.diff(dim=0) > -1e-5).all()
    assert_close(values[-1], dense)
    assert_close(torch.autograd.grad(values[-1].sum(), s), torch.autograd.grad(dense.sum(), s))
    assert bucketed(t, t, 3, loss=loss, kd_temperature=2).abs().max() < 1e-5
    assert_close(bucketed(t, s, 5, loss="topk_kl"), kd.top_k_kl(t, s, 5))
    assert bucketed(torch.tensor([[0, -1e6, -torch.inf]]), torch.tensor([[-900.0, 0, 0]]), 2, loss=loss).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize(("teacher", "student"), [("llama", "gpt2"), ("t5", "flan")])
def test_with_all_but_one_token_a_run_equals_a_live_teachers(tiny, given, tmp_path, teacher, student):
    given |= {"teacher": tiny(teacher, 1, vocab_size=20), "student": tiny(student), "store_top_k": 15}
    given |= {"kd_ratio": 0.7, "kd_temperature": 2, "micro_batch_size": 3, "test": given["train"]}
    stored = run(stored_kd, tmp_path / "stored", **given)
    live = run(kd, tmp_path / "live", **given | {"store": None, "store_top_k": None})
    for name, split in (("loss", "train"), ("grad_norm", "train"), ("divergence", "dev")):
        assert metrics(stored, name, split) == pytest.approx(metrics(live, name, split), rel=2e-3)
    assert results(stored)["rows"]["loss"] == pytest.approx(results(live)["rows"]["loss"], rel=1e-3)


def test_earlier_replies_are_scored_in_the_teachers_own_template(tiny, given, tmp_path):
    turns = "{% for m in messages %}X{{ m.role }}:{{ m.content }}<eot>{% endfor %}"
    template = turns + "{% if add_generation_prompt %}Xassistant:{% endif %}"
    given["teacher"] = tiny("llama", 1, spell={"chat_template": template})
    given["student"] = tiny(spell={"chat_template": template.replace("X", "##")})
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}, {"messages": chat[2:]}])
    given |= {"train": rows, "dev": rows, "steps": 1, "max_prompt_length": 99}
    stored = run(stored_kd, tmp_path / "stored", **given | {"store_top_k": 258})
    live = run(kd, tmp_path / "live", **given | {"store": None, "store_top_k": None})
    assert metrics(stored, "loss") == pytest.approx(metrics(live, "loss"), rel=2e-3)


@pytest.mark.slow
def test_the_teacher_is_gone_before_the_student_loads_and_never_needed_again(given, tmp_path, monkeypatch):
    load, loaded = common.Model.load, []

    def watch(model, *rest):
        assert all(weight() is None for weight in loaded)
        load(model, *rest)
        loaded.extend([] if model.trained else map(weakref.ref, model.weights.values()))

    monkeypatch.setattr(common.Model, "load", watch)
    first = run(stored_kd, tmp_path / "first", **given)
    tokens = sum(len(row["completion"].split()) + 1 for row in random_rows(11))
    assert loaded and (given["store"] / "scores.bin").stat().st_size == 2 * tokens * (6 * 4 + 4)  # train and dev
    given |= {"teacher": None, "save_every": 1}
    interrupt(stored_kd, tmp_path / "second", 3, **given)
    assert_close(weights(run(stored_kd, tmp_path / "second", **given)), weights(first), rtol=0, atol=0)


@pytest.mark.parametrize("share", [0, 0.3, 0.8, 1])
def test_writing_goes_on_from_any_byte(given, tmp_path, share):
    given |= {"only_store": True, "eval_batch_size": 1}
    run(stored_kd, tmp_path / "run", **given)
    path = given["store"] / "scores.bin"
    whole = path.read_bytes()
    path.rename(path.with_suffix(".partial")).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(common.Mistake, match="only in part; give --teacher"):
        run(stored_kd, tmp_path / "run", **given | {"teacher": None})
    with pytest.raises(common.Mistake, match="begun on other rows"):
        run(stored_kd, tmp_path / "other", train_limit=5, **given)
    with (given["store"] / ".lock").open("w") as lock, pytest.raises(common.Mistake, match="another process"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(stored_kd, tmp_path / "run", **given)
    run(stored_kd, tmp_path / "run", **given)
    assert path.read_bytes() == whole and not (tmp_path / "run/final").exists()


def test_a_store_refuses_what_it_was_not_made_for(tiny, given, tmp_path):
    def refuses(message, **flags):
        with pytest.raises(common.Mistake, match=message):
            run(stored_kd, tmp_path / "refused", **given | flags)

    run(stored_kd, tmp_path / "run", only_store=True, **given)
    before, edited = snapshot(given["store"]), random_rows(11)
    edited[6]["completion"] += " a"
    refuses(
        "lacks 1 of the 11 training examples, such as that of row 7",
        train=write_rows(tmp_path / "e.jsonl", edited),
        dev=None,
        eval_every=0,
    )
    refuses("lacks", max_new_tokens=2)
    refuses("--kd-temperature 1.0, not 2.0", kd_temperature=2)
    refuses("--store-top-k 4, not 5", store_top_k=5)
    refuses("under the tokenizer's 16", store_top_k=16)
    refuses("made for the teacher", teacher=tiny("llama", 2))
    swapped = tiny(tokenizer={"vocabulary": [*VOCABULARY[:3], *VOCABULARY[:2:-1]]})
    refuses("made for the tokenizer", teacher=None, student=swapped)
    refuses("invalid choice", loss="bild")
    refuses("holds other files", store=tiny())
    assert snapshot(given["store"]) == before
    (given["store"] / "scores.bin").write_bytes(b"cut")
    refuses("is damaged")
    (given["store"] / "store.json").write_text(json.dumps({"format_version": 3}))
    refuses("format version 3; upgrade")


def test_check_sizes_the_store_and_writes_nothing(given, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(stored_kd, tmp_path / "run", check=True, **given)
    assert "The store would take" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]


@pytest.mark.slow
def test_seeds_share_a_row_of_the_report_whichever_wrote_the_store(given, tmp_path, capsys):
    run(stored_kd, tmp_path / "stored-seed0", **given)
    run(stored_kd, tmp_path / "stored-seed1", seed=1, **given | {"teacher": None})
    capsys.readouterr()
    report.main([str(tmp_path / "stored-seed0"), str(tmp_path / "stored-seed1"), "--metric", "divergence"])
    said = capsys.readouterr()
    assert said.out.count("| stored ") == 1 and "stored-seed" not in said.out and "runs differ in --" not in said.err


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_write_and_train_as_one_does(given, tmp_path, parallel):
    one = run(stored_kd, tmp_path / "one", **given)
    flags = given | {"store": tmp_path / "both", "parallel": parallel, "eval_batch_size": 5}  # A rank is left idle.
    finish("examples.forks.stored_kd", tmp_path / "two", 2, **flags)
    assert np.array_equal(np.load(tmp_path / "both/index.npy"), np.load(given["store"] / "index.npy"))
    for name, split in (("loss", "train"), ("grad_norm", "train"), ("divergence", "dev")):
        assert metrics(tmp_path / "two", name, split) == pytest.approx(metrics(one, name, split), rel=1e-3)


def zero_the_second_half(content):
    return content[: len(content) // 2].ljust(len(content), b"\0")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("scores.bin", zero_the_second_half),
        ("scores.bin", lambda content: content[:3] + b"\x7f" + content[4:]),
        ("checksums.bin", lambda _: b""),
        ("index.npy", lambda _: b""),
        ("store.json", lambda content: content.replace(b"the tokenizer", b"other")),
        ("store.json", lambda content: content.replace(b"made_for", b"other")),
    ],
)
def test_a_damaged_store_is_refused(given, tmp_path, name, damage):
    run(stored_kd, tmp_path / "first", only_store=True, **given)
    (given["store"] / name).write_bytes(damage((given["store"] / name).read_bytes()))
    with pytest.raises(common.Mistake, match="is damaged|was made for"):
        run(stored_kd, tmp_path / "run", **given)


@pytest.mark.slow
def test_damaged_rows_of_a_begun_store_are_written_again(given, tmp_path):
    run(stored_kd, tmp_path / "first", only_store=True, **given)
    before = snapshot(given["store"])
    partial = (given["store"] / "scores.bin").rename(given["store"] / "scores.partial")
    partial.write_bytes(zero_the_second_half(partial.read_bytes()))
    run(stored_kd, tmp_path / "second", only_store=True, **given | {"eval_batch_size": 32})
    assert (given["store"] / "scores.bin").stat().st_size == len(before[given["store"] / "scores.bin"])
    losses = [
        metrics(run(stored_kd, tmp_path / f"from-{store.name}", **given | {"store": store}), "loss")
        for store in (given["store"], tmp_path / "fresh")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
