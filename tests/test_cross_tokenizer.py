import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    SMALL,
    byte_tokenizer,
    dense_logits,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    write_rows,
)
from teachers import GOLDEN, assert_golden, assert_ranks_change_nothing, assert_resumes_exactly

import common
import kd
from examples.forks import cross_tokenizer
from examples.forks.cross_tokenizer import Bridge, align, kl_from_target, longer_matches, target

BPM = GOLDEN["bpm"]
OURS, THEIRS = ([(text or "").encode() for text in BPM[f"{role}_vocabulary"]] for role in ("student", "teacher"))
OUR_MERGES = ("a Ġ", "Ġ c", "Ġc Ġ", "b Ġ", "aĠ bĠ")
THEIR_MERGES = ("Ġ a", "Ġ b", "Ġ c", "Ġa Ġb")
CHAT = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>{% endfor %}"
CHAT += "{% if add_generation_prompt %}[assistant]{% endif %}"


@pytest.fixture
def targets(monkeypatch):
    """τ for one answer, from the teacher's logits as a plain tensor."""
    monkeypatch.setattr(common, "per_position", lambda function, *tensors: function(*tensors))

    def find(t, ours, theirs, bridge):
        links = align(ours, theirs, 0, bridge)
        chain, moved = longer_matches(SimpleNamespace(at=t.__getitem__), links, bridge)
        places = torch.tensor([(*link.given, link.depth, bridge.ours.index(b"")) for link in links])
        return target(t[places[:, 0]], places[:, 1:], chain, moved, bridge)

    return find


@pytest.fixture
def given(tiny, tmp_path):
    rows = [row | {"completion": "a b c a b " + row["completion"]} for row in random_rows(5)]
    models = {
        "teacher": tiny("llama", 1, spell={"merges": THEIR_MERGES}),
        "student": tiny(spell={"merges": OUR_MERGES}),
    }
    flags = {"train": write_rows(tmp_path / "rows.jsonl", rows), "steps": 3, "lr": 3e-3, "dropout": 0}
    return models | flags | {"max_new_tokens": 24}


def test_golden_targets_and_loss(targets):
    s, t = torch.tensor(BPM["student_logits"], requires_grad=True), torch.tensor(BPM["teacher_logits"])
    tau = targets(t, BPM["student_ids"], BPM["teacher_ids"], Bridge(OURS, THEIRS, [9]))
    torch.testing.assert_close(tau, torch.tensor(BPM["targets"]))
    assert_golden("bpm", kl_from_target(tau, s).mean(), s)


def test_with_one_vocabulary_in_any_order_it_is_forward_kl(targets):
    s, t = torch.tensor(BPM["student_logits"], requires_grad=True), torch.tensor(BPM["teacher_logits"])[:, :10]
    order = random.Random(0).sample(range(10), 10)
    bridge = Bridge(OURS, [OURS[i] for i in order], [order.index(9)])
    tau = targets(t[:, order], BPM["student_ids"], list(map(order.index, BPM["student_ids"])), bridge)
    ours, plain = kl_from_target(tau, s).mean(), kd.kl(t, s).mean()
    assert ours.item() == pytest.approx(BPM["equal_tokenizers"])
    torch.testing.assert_close(torch.autograd.grad(ours, s), torch.autograd.grad(plain, s))


def test_where_no_token_is_left_out_the_residual_is_dropped():
    s = torch.tensor([[0.0, 1.0]])
    torch.testing.assert_close(kl_from_target(torch.tensor([[0.25, 0.25, 0.5]]), s), kd.kl(torch.zeros(1, 2), s))


def dense_target(p, ours, theirs, our_bytes, their_bytes, end, their_ends):
    """By the paper's three rules, a token at a time."""
    words = [their_bytes[token] for token in theirs]
    text = b"".join(words)
    owner = [j for j, word in enumerate(words) for _ in word] + [len(words) - 1]
    start = [len(b"".join(words[:j])) for j in range(len(words) + 1)]

    def head(rest):
        fitting = [i for i, token in enumerate(our_bytes) if token and rest.startswith(token)]
        return max(fitting, key=lambda i: len(our_bytes[i]), default=len(our_bytes))

    def pi(j, begins):
        return sum(p[j, w] for w, token in enumerate(their_bytes) if token.startswith(begins))

    tau = torch.zeros(len(ours), len(our_bytes) + 1, dtype=torch.float64)
    for n, token in enumerate(ours):
        here = sum(len(our_bytes[earlier]) for earlier in ours[:n])
        j = owner[here]
        rho = text[start[j] : here]
        given = pi(j, rho)
        for w, word in enumerate(their_bytes):
            if word.startswith(rho):
                tau[n, end if w in their_ends else head(word[len(rho) :])] += p[j, w] / given
        if here + len(our_bytes[token]) > start[j + 1]:
            longer = [c for c in our_bytes if text.startswith(c, here) and here + len(c) > start[j + 1]]
            before = head(text[here : start[j + 1]])
            for c in sorted(longer, key=len):
                h = owner[here + len(c) - 1]
                moved = pi(h, text[start[h] : here + len(c)]) / given
                for i in range(j, h):
                    moved = moved * p[i, theirs[i]]
                tau[n, before] -= moved
                before = our_bytes.index(c)
                tau[n, before] += moved
    return tau


def spelt(text, vocabulary, rng):
    """Any way to spell it, as a sample may be."""
    ids = []
    while text:
        ids.append(rng.choice([i for i, token in enumerate(vocabulary) if token and text.startswith(token)]))
        text = text[len(vocabulary[ids[-1]]) :]
    return ids


@pytest.mark.parametrize("seed", range(25))
def test_any_two_spellings_give_a_distribution_by_the_papers_rules(targets, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ours, theirs = (
        [b"", *sorted({b"a", b"b", *(bytes(rng.choices(b"ab", k=rng.randint(2, 5))) for _ in range(12))})] for _ in "st"
    )
    text = bytes(rng.choices(b"ab", k=rng.randint(1, 16)))
    our_ids, their_ids = spelt(text, ours, rng) + [0] * (seed % 2), spelt(text, theirs, rng) + [0]
    t, bridge = 2 * torch.randn(len(their_ids), len(theirs)), Bridge(ours, theirs, [0])
    tau = targets(t, our_ids, their_ids, bridge)
    torch.testing.assert_close(tau.sum(-1), torch.ones(len(tau)))
    torch.testing.assert_close(
        tau, dense_target(t.double().softmax(-1), our_ids, their_ids, ours, theirs, 0, [0]).float()
    )

    certain = targets(50 * torch.eye(len(theirs))[their_ids], our_ids, their_ids, bridge)
    assert (certain.amax(-1) > 0.9999).all()
    for n, token in enumerate(our_ids):
        rest = b"".join(ours[later] for later in our_ids[n:])
        assert certain[n].argmax() == token or bridge.head(rest) != token


def test_a_tokens_bytes_spell_the_text_even_within_a_character(tiny):
    model = common.Model(tiny(spell={"chat_template": CHAT, "merges": ("Ã ©",)}), common.Args(**SMALL))
    model.tokenizer.add_tokens(["</think>", "é é"])
    text = "".join(map(chr, range(300))) + "今🙂</think>é é"
    spellings = model.token_bytes()
    assert b"".join(spellings[token] for token in model.tokenizer.encode(text)) == text.encode()
    assert spellings[:3] == [b""] * 3


def test_a_step_against_dense_float64_with_each_model_in_its_own_template(tiny, given, tmp_path):
    turns = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}, {"role": "user", "content": "a"}]
    answers = ["a b c  a bé", "c c b a"]
    rows = [{"messages": [*turns, {"role": "assistant", "content": answer}]} for answer in answers]
    spell = (
        {"merges": THEIR_MERGES, "chat_template": CHAT},
        {"merges": OUR_MERGES, "chat_template": CHAT.replace("[", "(")},
    )
    given |= {"teacher": tiny("llama", 1, spell=spell[0]), "student": tiny(spell=spell[1]), "max_prompt_length": 80}
    out = run(
        cross_tokenizer, tmp_path / "run", **given | {"train": write_rows(tmp_path / "chats.jsonl", rows)}, on_policy=0
    )

    p, q = reference(given["teacher"]), reference(given["student"])
    theirs, ours = (common.Model(given[role], common.Args(**SMALL)).token_bytes() for role in ("teacher", "student"))
    losses = []
    for answer in answers:
        told, asked = (
            common.Example(
                words.apply_chat_template(turns, add_generation_prompt=True)["input_ids"], [*words.encode(answer), 2]
            )
            for words in (byte_tokenizer(**own) for own in spell)
        )
        t = dense_logits(p, [told]).softmax(-1).detach()
        taus = dense_target(t, asked.answer, told.answer, ours, theirs, 2, [0, 2])
        for token, tau, s in zip(asked.answer, taus, dense_logits(q, [asked]).softmax(-1), strict=True):
            cells = torch.cat([s, s[tau[:-1] == 0].sum()[None]])
            if ours[token] != b" ":
                losses.append((tau[tau > 0] * (tau[tau > 0] / cells[tau > 0]).log()).sum())
    loss = torch.stack(losses).mean()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(q.parameters(), 1)
    first = metrics(out)[0]
    assert (first["tokens"], first["skipped"]) == (len(losses), 0)
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.slow
def test_with_one_tokenizer_a_run_on_references_is_kds(tiny, given, tmp_path):
    given |= {"teacher": tiny("llama", 1, spell={"merges": OUR_MERGES})}
    ours = run(cross_tokenizer, tmp_path / "ours", on_policy=0, keep_blanks=True, **given)
    theirs = run(kd, tmp_path / "kd", **given)
    for name in ("loss", "grad_norm"):
        assert metrics(ours, name) == pytest.approx(metrics(theirs, name), rel=1e-3)


def test_the_teachers_answers_need_no_references_and_train_as_if_they_were(given, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in random_rows(5)])
    given |= {"eval_every": 0, "temperature": 0}
    ours = run(cross_tokenizer, tmp_path / "ours", teacher_answers=True, **given | {"train": prompts})
    whole = {"train": str(ours / "seqkd.jsonl"), "max_new_tokens": 100}
    again = run(cross_tokenizer, tmp_path / "again", **given | whole)
    assert metrics(ours, "loss") == pytest.approx(metrics(again, "loss"), rel=1e-4)
    assert min(metrics(ours, "loss")) > 0


def test_answers_that_the_teacher_cant_read_are_skipped_and_counted(given, tmp_path, monkeypatch, capsys):
    words = byte_tokenizer(merges=OUR_MERGES)
    a, broken = words.encode("a"), words.encode("今")[:2]
    answers = defaultdict(lambda: [*broken, 0], {0: [*a, 0], 1: [1, *a, 0]})  # 1 is the start token.
    monkeypatch.setattr(cross_tokenizer, "sample", lambda _, examples, *rest: [answers[e.place] for e in examples])
    out = run(cross_tokenizer, tmp_path / "run", **given | {"steps": 1, "on_policy": 1})
    assert (metrics(out, "skipped"), metrics(out, "tokens")) == ([3], [2])
    assert "3 answers were skipped" in capsys.readouterr().err


def test_a_row_too_long_for_the_teacher_is_skipped(tiny, given, tmp_path):
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a b " * n, "completion": "c"} for n in (1, 14)])
    given |= {"teacher": tiny(seed=1, spell={}, max_position_embeddings=40), "train": rows, "dev": rows}
    out = run(cross_tokenizer, tmp_path / "run", on_policy=0, **given)
    assert metrics(out, "skipped") == metrics(out, "skipped", "dev") == [1, 1, 1]
    assert len(read_lines(out / "predictions/baselines/teacher.jsonl")) == 1


def test_each_kind_of_row_is_taught_its_own_end_token(tiny, tmp_path):
    """Taught by itself, a model's whole loss is in its two end tokens and its start token."""
    folder = tiny(spell={"chat_template": CHAT})
    plain = {"prompt": "a", "completion": "b", "raw": True}
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    flags = {"teacher": folder, "student": folder, "steps": 0, "max_prompt_length": 60}

    def divergence(name, rows):
        test = write_rows(tmp_path / f"{name}.jsonl", rows)
        return results(run(cross_tokenizer, tmp_path / name, test=test, **flags))[name]["divergence"]

    expected = []
    for prompt, end, other in (("a", 0, 2), ("[user]a<eot>[assistant]", 2, 0)):
        ids = byte_tokenizer().encode(prompt + "b")
        q = dense_logits(reference(folder), [common.Example(ids[:-1], [ids[-1], end])]).softmax(-1)
        ends = q[:, end] + q[:, other]
        expected += (ends * (ends / q[:, end]).log() + q[:, 1] * (q[:, 1] / (q[:, 1] + q[:, other])).log()).tolist()
    assert divergence("both", [plain, chat]) == pytest.approx(sum(expected) / 4, rel=1e-3)


@pytest.mark.slow
def test_it_resumes(given, tmp_path):
    given |= {"on_policy": 0.5, "top_k": 2, "dropout": 0.1, "dev": given["train"], "test": given["train"]}
    assert set(metrics(assert_resumes_exactly(cross_tokenizer, tmp_path, 3, **given), "on_policy")) == {0, 1}


def test_each_refusal_points_to_what_would_work(tiny, given, tmp_path):
    with pytest.raises(common.Mistake, match="not byte-level BPE.*--seqkd"):
        run(cross_tokenizer, tmp_path / "run", check=True, **given | {"teacher": tiny()})
    with pytest.raises(common.Mistake, match="cross_tokenizer.py"):
        run(kd, tmp_path / "run", **given)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_change_nothing(given, tmp_path, parallel):
    given |= {"on_policy": 0.5, "max_new_tokens": 6, "steps": 4, "dev": given["train"]}
    assert_ranks_change_nothing(cross_tokenizer, tmp_path, parallel, 2, **given)
