"""opd.py against kd.py, a dense float64 reference, and a stand-in for vLLM."""

import json
import os
import shutil
import signal
from collections import Counter

import pytest
import torch
from chats import CASES, TEMPLATES, case, save_model, tokenizer
from helpers import (
    END,
    SMALL,
    VOCABULARY,
    WORDS,
    dense_adamw,
    dense_kl,
    dense_logits,
    labels_of,
    metrics,
    random_rows,
    read_lines,
    reference,
    results,
    run,
    weights,
    with_one_stop,
    write_rows,
)
from processes import TIMES, assert_identical, finish, snapshot, spawn
from served import StandIn
from teachers import interrupt
from torch.testing import assert_close

import common
import kd
from examples import report
from examples.forks import opd

# A random student's answer is now and then one of its references. The last row has none.
ROWS = [
    {"prompt": row["prompt"], "completion": WORDS[: 7 * (i < 5)], "domain": "xy"[i % 3 > 0]}
    for i, row in enumerate(random_rows(6))
]
REWARD = {"reward_weight": 2, "answer": "text", "max_new_tokens": 1, "batch_size": 8}


@pytest.fixture
def given(tiny, tmp_path):
    flags = {"teacher": tiny("llama", 1), "student": tiny(), "train": write_rows(tmp_path / "rows.jsonl", ROWS)}
    return flags | {"steps": 3, "lr": 3e-3, "schedule": "constant", "eval_every": 0, "save_every": 0}


@pytest.fixture
def serve(monkeypatch):
    servers = []
    monkeypatch.setattr(opd, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    yield lambda *args, **options: servers.append(StandIn(*args, **options)) or servers[-1]
    for server in servers:
        server.close()


@pytest.fixture
def sampled(monkeypatch):
    """The examples of each call of `sample`, with their answers."""
    calls, sample = [], opd.sample

    def watch(model, examples, key, args):
        answers = sample(model, examples, key, args)
        calls.append(list(map(common.Example.with_answer, examples, answers)))
        return answers

    monkeypatch.setattr(opd, "sample", watch)
    return calls


def two(x, y):
    return {"teacher": [f"x={x}", f"y={y}"], "teacher_column": "domain"}


def dense_log_prob(model, example):
    return dense_logits(model, [example]).log_softmax(-1).gather(1, labels_of([example])[:, None])[:, 0]


# --- The objective ---


def test_one_teacher_in_memory_is_on_policy_reverse_kl_whatever_the_sampling_flags(given, tmp_path):
    given |= {"steps": 2}
    ours = run(opd, tmp_path / "opd", temperature=0.5, top_k=2, top_p=0.5, repetition_penalty=2, **given)
    theirs = run(kd, tmp_path / "kd", loss="reverse_kl", on_policy=1, dropout=0, **given)
    for name in ("loss", "grad_norm", "tokens", "hit_limit"):
        assert metrics(ours, name) == pytest.approx(metrics(theirs, name), rel=1e-5)
    assert metrics(ours, "kl") == metrics(ours, "loss") and "reward" not in metrics(ours)[0]


@pytest.mark.parametrize("stop_ids", [[0], [0, 3]])
def test_over_the_students_tokens_the_sampled_term_has_the_value_and_gradient_of_the_kl(stop_ids):
    torch.manual_seed(0)
    s, t = torch.randn(1, 5, dtype=torch.float64, requires_grad=True), torch.randn(1, 5, dtype=torch.float64)
    p = t[0].softmax(-1)
    p[stop_ids] = p[stop_ids].sum()
    every = opd.objective(s.expand(5, 5), p.log(), torch.arange(5), torch.zeros(5), stop_ids=torch.tensor(stop_ids))
    mean = (s[0].softmax(-1).detach() * every["loss"]).sum()
    exact = dense_kl(with_one_stop(s, stop_ids), with_one_stop(t, stop_ids))[0]
    assert_close(mean, exact)
    assert_close(torch.autograd.grad(mean, s), torch.autograd.grad(exact, s))


@pytest.mark.parametrize("length", [1, 5])
def test_a_local_and_a_served_teacher_and_a_reward_against_a_dense_float64_reference(
    given, tiny, serve, sampled, tmp_path, monkeypatch, length
):
    def by_hand(example):
        if length > 1:  # as a fork would have it
            return float(len(example.answer) > 3)
        return float(VOCABULARY[example.answer[0]] in example.references) if example.references else None

    if length > 1:
        monkeypatch.setattr(opd, "reward", lambda example, *_: by_hand(example))
    folders = {"x": tiny("llama", 1), "y": tiny("gpt2", 2)}
    given |= two(folders["x"], serve(folders["y"]).address) | REWARD | {"max_new_tokens": length}
    out = run(opd, tmp_path / "run", micro_batch_size=3, **given)
    assert len({example.text for step in sampled for example in step}) == 6  # Three steps are an epoch.
    assert max(record.get("mixed_groups", 0) for record in metrics(out)) > 0

    p, q = {name: reference(folder).requires_grad_(False) for name, folder in folders.items()}, reference(tiny())
    optimizer = dense_adamw(q.parameters(), 3e-3)
    for record, examples in zip(metrics(out), sampled, strict=True):
        surrogate, loss, kls, rewards, mixed = 0, 0, {"x": [], "y": []}, {"x": [], "y": []}, []
        for example in examples:
            name = example.columns["domain"]
            group = [by_hand(other) for other in examples if other.text == example.text]
            assert len(group) == 4
            advantage = 0 if None in group else by_hand(example) - sum(group) / 4
            log_q = dense_log_prob(q, example)
            if name == "x":
                kl = term = dense_kl(dense_logits(q, [example]), dense_logits(p[name], [example]))
            else:
                kl = log_q - dense_log_prob(p[name], example)
                term = kl.detach() * log_q
            surrogate += (term - 2 * advantage * log_q).sum()
            loss += (kl - 2 * advantage).sum().item()
            kls[name] += kl.tolist()
            rewards[name] += [] if None in group else [by_hand(example)]
            mixed.append(len(set(group)) > 1)
        tokens = len(labels_of(examples))
        optimizer.zero_grad()
        (surrogate / tokens).backward()
        expected = {"loss": loss / tokens, "grad_norm": torch.nn.utils.clip_grad_norm_(q.parameters(), 1).item()}
        optimizer.step()
        for metric, found in (("kl", kls), ("reward", rewards)):
            parts = {metric: found["x"] + found["y"]} | {f"{metric}/teacher/{name}": found[name] for name in found}
            expected |= {name: sum(values) / len(values) for name, values in parts.items() if values}
        expected["mixed_groups"] = sum(mixed) / 8
        assert {name: record[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("row", "flags", "answer", "expected"),
    [
        ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, {}, "It is not 5, but \\boxed{4}.", 1),
        ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, {}, "4 and 1 make 5.", 0),
        ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, {}, "<think>Perhaps 4", 0),
        ({"question": "2 + 2?", "answer": "Add.\n#### 4"}, {}, "def solution(): return 5", 0),
        ({"prompt": "Which?", "completion": "B"}, {"answer": "choice"}, "The answer is (b).", 1),
        ({"prompt": "Which?", "completion": "B"}, {}, "B", None),
        ({"prompt": "Which?"}, {"answer": "number"}, "4", None),
    ],
)
def test_the_reward_is_for_the_right_value(tiny, row, flags, answer, expected):
    args = opd.Args(teacher=("t",), student="", **flags)
    student = common.Model(tiny(spell={}), args)
    (example,) = common.Encoder(student, args, needs_answer=False)(row, True, Counter())
    assert opd.reward(example.with_answer([*student.tokenizer.encode(answer), END]), student, args) == expected


@pytest.mark.slow
def test_the_reward_alone_teaches_a_student_that_is_its_own_teacher(given, tmp_path):
    given |= REWARD | {"teacher": given["student"], "batch_size": 24, "steps": 12, "reward_weight": 20, "lr": 0.01}
    rewards = metrics(run(opd, tmp_path / "run", **given), "reward")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.25


# --- Several teachers ---


def test_evaluation_is_given_for_each_teacher_and_report_reads_the_run(given, tiny, tmp_path, capsys):
    given |= two(tiny("llama", 1), tiny("gpt2", 2)) | {"dev": given["train"], "eval_every": 1, "steps": 1}
    test = write_rows(tmp_path / "test.jsonl", [{"prompt": "m m m m m m m m", "completion": "a"}])  # It names none.
    out = run(opd, tmp_path / "run", test=test, **given)
    predictions = read_lines(out / "predictions/dev.jsonl")
    for name in "xy":
        lengths = [line["length"] for line, row in zip(predictions, ROWS, strict=True) if row["domain"] == name]
        assert results(out)["dev"][f"length/teacher/{name}"] == pytest.approx(sum(lengths) / len(lengths))
    assert metrics(out, "loss", "dev/teacher x") != metrics(out, "loss", "dev/teacher y")
    report.main([str(out)])
    assert "\n| run |" in capsys.readouterr().out


def test_teachers_and_a_student_whose_vocabularies_are_padded_differently(given, tiny, serve, sampled, tmp_path):
    given |= {"student": tiny(vocab_size=40), "steps": 1, "batch_size": 6}
    out = run(opd, tmp_path / "run", **given | two(tiny("llama", 1, vocab_size=40), serve(tiny("gpt2", 2)).address))
    examples = [example for example in sampled[0] if example.columns["domain"] == "x"]
    s, t = (dense_logits(reference(x), examples)[:, :16] for x in (given["student"], tiny("llama", 1, vocab_size=40)))
    assert metrics(out, "kl/teacher/x") == pytest.approx([dense_kl(s, t).mean().item()], rel=1e-4)


def test_a_resumed_run_refuses_rows_that_have_changed_teachers(given, tiny, tmp_path):
    given |= two(tiny("llama", 1), tiny("gpt2", 2)) | {"steps": 1, "batch_size": 1, "max_new_tokens": 1}
    run(opd, tmp_path / "run", **given)
    write_rows(tmp_path / "rows.jsonl", [ROWS[0] | {"domain": "y"}, *ROWS[1:]])
    with pytest.raises(common.Mistake, match="data of --train has changed"):
        run(opd, tmp_path / "run", **given)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher": ["T", "T"]}, "each as NAME=TEACHER"),
        ({"teacher": ["x=T", "y=T"]}, "--teacher-column"),
        ({"teacher": ["x=T", "x=T"], "teacher_column": "domain"}, "its own NAME"),
        ({"teacher": ["x=T"], "teacher_column": "domain"}, r"row 2 of --train has 'y' in 'domain'.* \['x'\]"),
        ({"teacher": ["x=T"], "teacher_column": "field"}, "row 1 of --train has '' in 'field'"),
        ({"teacher": ["x=T", "y=T", "z=T"], "teacher_column": "domain"}, "no row of --train has 'z'"),
        ({"reward_weight": 1}, "needs rows with a gold value"),
        ({"reward_weight": 1, "group_size": 1}, "2 or more"),
        ({"reward_weight": 1, "batch_size": 6}, "multiple of --group-size 4"),
        ({"served_tokenizer": "T"}, "NAME that its server has"),
        ({"dropout": 0.1}, "no dropout"),
        ({"best_metric": "divergence"}, "no divergence"),
    ],
)
def test_what_would_train_wrongly_is_refused_before_training(given, tmp_path, flags, message):
    flags = json.loads(json.dumps(flags).replace('T"', given["teacher"] + '"'))
    with pytest.raises(common.Mistake, match=message):
        run(opd, tmp_path / "run", **given | flags)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_check_counts_the_groups(given, tmp_path, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(opd, tmp_path / "run", check=True, **given | REWARD | {"steps": None, "epochs": 2})
    printed = capsys.readouterr().out
    assert "6 prompts, each in a group of 4" in printed and "6 steps. An epoch is 3 steps, over 24 examples" in printed


# --- A served teacher ---


def test_a_server_reads_its_own_template_and_its_own_stop_token(serve, tmp_path, monkeypatch):
    ours, theirs = tokenizer(TEMPLATES["plain"]), tokenizer(TEMPLATES["system"])
    student, teacher = save_model(tmp_path / "student", ours), save_model(tmp_path / "teacher", theirs, seed=1)
    server, stops = serve(teacher), ours.encode("</s><|end|>")
    monkeypatch.setattr(opd, "sample", lambda *_: [ours.encode("Blue.</s>")])  # as a base model ends its answer
    flags = {"train": CASES / "one_turn.jsonl", "steps": 1, "eval_every": 0, "max_prompt_length": 40}
    out = run(opd, tmp_path / "run", student=student, teacher=server.address + "/v1/", **flags)

    turns, answer = case("one_turn")["messages"][:1], ours.encode("Blue.<|end|>")
    asked, read = (
        common.Example(words.apply_chat_template(turns, add_generation_prompt=True, return_dict=False), answer)
        for words in (ours, theirs)
    )
    assert (
        server.asked()[-1] == [read.prompt + answer[:-1] + [stop] for stop in sorted(stops)]
        and read.prompt != asked.prompt
    )
    log_q = dense_log_prob(reference(student), asked)
    log_q[-1] = dense_logits(reference(student), [asked])[-1].softmax(-1)[stops].sum().log()
    log_p = dense_log_prob(reference(teacher), read)
    log_p[-1] = dense_logits(reference(teacher), [read])[-1].softmax(-1)[stops].sum().log()
    expected = (log_q - log_p).mean().item()
    assert metrics(out, "kl") == pytest.approx([expected], rel=1e-4)


@pytest.mark.parametrize(
    ("words", "size"),
    [("--teacher t", 16), ("--teacher http://localhost:1", 128), ("--teacher http://localhost:1 --batch-size 16", 16)],
)
def test_a_served_teacher_gets_a_large_batch_by_default(words, size):
    assert common.parse_flags(opd.Args, [*words.split(), "--student", "s"]).batch_size == size


def test_a_served_teacher_needs_only_its_tokenizer_here_and_may_be_quantised(given, serve, tmp_path):
    folder = shutil.copytree(given["teacher"], tmp_path / "awq", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (folder / "config.json").write_text(json.dumps(config))
    server = serve(given["teacher"], root=str(tmp_path / "on the server alone"))
    given |= {"teacher": server.address, "steps": 1}
    with pytest.raises(common.Mistake, match="give --served-tokenizer"):
        run(opd, tmp_path / "run", **given)
    assert metrics(run(opd, tmp_path / "run", served_tokenizer=folder, **given), "step") == [1]
    assert len(server.asked()[-1]) == SMALL["batch_size"]  # in one request


def test_a_server_that_does_not_fit_is_refused_by_check(given, tiny, serve, tmp_path):
    def refused(server, message):
        with pytest.raises(common.Mistake, match=message):
            run(opd, tmp_path / "run", check=True, **given | {"teacher": server.address})
        assert not server.asked()

    shuffled = tiny(tokenizer={"vocabulary": [*VOCABULARY[:3], *WORDS[::-1]]})
    refused(serve(shuffled), "must share a tokenizer, but 'a' is id 3 to the student and 15")
    refused(serve(shuffled, root=given["teacher"]), "has another tokenizer")
    longest = max(len(row["prompt"].split()) for row in ROWS) + SMALL["max_new_tokens"]
    refused(serve(given["teacher"], context=longest), f"may need {longest + 1} tokens.* --max-model-len")
    server = serve(given["teacher"])
    server.cards.append({"id": "adapter", "root": "lora"})
    refused(server, "must serve one model")


def test_passing_errors_leave_no_trace(given, serve, tmp_path):
    given |= {"steps": 2}
    calm = run(opd, tmp_path / "calm", **given | {"teacher": serve(given["teacher"]).address})
    server = serve(given["teacher"], faults=[None, 503, "drop", 429, None, 408])
    out = run(opd, tmp_path / "run", **given | {"teacher": server.address})
    assert not server.faults and metrics(out, "loss") == metrics(calm, "loss")
    assert_close(weights(out), weights(calm), rtol=0, atol=0)


def with_last(entry):
    def spoil(reply):
        entries = reply["choices"][0]["prompt_logprobs"]
        entries[-1:] = entry(*entries[-1])

    return spoil


@pytest.mark.parametrize(
    ("fault", "tries", "message"),
    [
        (500, 4, "HTTP 500"),
        ("hang", 4, "--server-timeout"),
        (400, 1, "HTTP 400 .*refused"),
        (307, 1, "HTTP 307"),
        (lambda _: b"<html>", 1, "JSONDecodeError"),
        (lambda reply: {"choices": reply["choices"][1:]}, 1, "shorter"),
        (lambda _: {"choices": [{"index": 0}, {"index": 1}]}, 1, "prompt_logprobs"),
        (with_last(lambda token: []), 1, "shorter"),
        (with_last(lambda token: [{"99": {"logprob": -1.0}}]), 1, "KeyError"),
        (with_last(lambda token: [{token: {"logprob": 7.5}}]), 1, "--logprobs-mode"),
        (with_last(lambda token: [{token: {"logprob": float("nan")}}]), 1, "not log-probabilities"),
        (with_last(lambda token: [{token: {"logprob": -9999.0}}]), 1, "not log-probabilities"),
    ],
)
def test_a_wrong_short_slow_or_failing_reply_is_never_used(tiny, serve, capsys, fault, tries, message):
    stand_in = serve(tiny(), faults=[fault] * 9)
    server = opd.Server(stand_in.address, 30, "VLLM_API_KEY")
    server.timeout = 0.05 if fault == "hang" else 30
    with pytest.raises(opd.ServerError, match=message):
        server.log_probs([([3, 4], [5, 6]), ([7], [8, END])])
    assert capsys.readouterr().err.count("Trying again") == tries - 1
    assert "/elsewhere" not in dict(stand_in.requests)  # where a redirect points


def test_a_run_that_loses_its_server_saves_and_resumes_at_another_address(given, tiny, serve, tmp_path, capsys):
    def start(folder, server):
        return run(opd, tmp_path / folder, **given | {"teacher": server.address})

    given |= {"dev": given["train"], "eval_every": 2, "steps": 2, "micro_batch_size": 1}
    whole = start("whole", serve(given["teacher"]))
    failing = serve(given["teacher"], faults=[None] * 3 + ["drop"] * 4)  # in step 2
    with pytest.raises(SystemExit, match="1"):
        start("cut", failing)
    assert "the same command resumes the run at step 2" in capsys.readouterr().err
    failing.close()
    with pytest.raises(common.Mistake, match="ConnectionRefusedError"):
        start("cut", failing)
    with pytest.raises(common.Mistake, match="--teacher was"):
        start("cut", serve(tiny("gpt2", 2)))
    assert_identical(start("cut", serve(given["teacher"])), whole)
    assert "after step 1" in capsys.readouterr().out


def test_the_key_is_sent_but_never_shown_and_no_proxy_gets_the_rows(given, serve, tmp_path, monkeypatch, capsys):
    server, proxy = serve(given["teacher"], key="hush", faults=[None, None, None, 400]), serve(given["teacher"])
    monkeypatch.setenv("http_proxy", proxy.address)
    monkeypatch.setenv("no_proxy", "")
    given |= {"teacher": server.address}
    with pytest.raises(common.Mistake, match="HTTP 401 .*VLLM_API_KEY"):
        run(opd, tmp_path / "run", **given)
    for key, address in (("hu\nsh", server.address), ("", server.address.replace("//", "//me:hush@"))):
        monkeypatch.setenv("VLLM_API_KEY", key)
        with pytest.raises(common.Mistake, match="^a server's key goes in VLLM_API_KEY, [^:]*$"):
            opd.Server(address, 30, "VLLM_API_KEY")
    monkeypatch.setenv("VLLM_API_KEY", "hush\n")
    with pytest.raises(SystemExit):
        run(opd, tmp_path / "run", **given)
    printed = "".join(capsys.readouterr())
    assert "Bearer [key]" in printed and "hush" not in printed and not proxy.requests
    stored = b"".join(snapshot(tmp_path / "run").values())
    assert metrics(tmp_path / "run", "step") == [1] and b"hush" not in stored and server.address.encode() not in stored


def test_a_key_goes_only_to_its_own_server_and_never_in_clear_text(given, tiny, serve, tmp_path, monkeypatch):
    x, y = serve(tiny("llama", 1), key="one"), serve(tiny("gpt2", 2))
    monkeypatch.setenv("VLLM_API_KEY", "shared")
    monkeypatch.setenv("VLLM_API_KEY_X", "one")
    run(opd, tmp_path / "run", **given | two(x.address, y.address) | {"steps": 1})
    assert (x.keys, y.keys) == ({"Bearer one"}, {None})
    monkeypatch.setattr(opd, "HTTPConnection", None)  # so that nothing could be sent
    for address in ("http://teacher.invalid:8000", "http://localhost.invalid", "http://127.0.0.1.invalid"):
        with pytest.raises(common.Mistake, match="in clear text"):
            opd.Server(address, 30, "VLLM_API_KEY")


def test_a_stop_token_that_the_student_lacks_counts_as_in_memory(given, tiny, serve, tmp_path, monkeypatch):
    teacher = tiny("llama", 1, tokenizer={"vocabulary": [*VOCABULARY, "<end>"], "eos": "<end>"}, eos_token_id=16)
    monkeypatch.setattr(opd, "sample", lambda _, examples, *__: [[END] for _ in examples])
    given |= {"steps": 1, "batch_size": 1, "no_shuffle": True}
    out = run(opd, tmp_path / "run", **given | {"teacher": serve(teacher).address})
    ended = [common.Example([VOCABULARY.index(word) for word in ROWS[0]["prompt"].split()], [END])]
    p, q = (dense_logits(reference(folder), ended)[0].softmax(-1) for folder in (teacher, tiny()))
    assert metrics(out, "kl") == pytest.approx([(q[END] / (p[END] + p[16])).log().item()], rel=1e-4)


def test_other_weights_under_the_same_name_are_refused_and_a_finished_run_needs_no_server(
    given, tiny, serve, tmp_path, capsys
):
    first, other = serve(given["teacher"]), serve(tiny("llama", 2), root=given["teacher"])
    given |= {"teacher": first.address, "save_every": 1}
    interrupt(opd, tmp_path / "run", 2, **given)
    with pytest.raises(common.Mistake, match="serves other weights"):
        run(opd, tmp_path / "run", **given | {"teacher": other.address})
    assert metrics(run(opd, tmp_path / "run", **given), "step") == [1, 2, 3]
    first.close()
    run(opd, tmp_path / "run", **given)
    assert "is finished" in capsys.readouterr().out


def test_two_servers_may_give_one_name_to_different_weights(given, tiny, serve, tmp_path):
    x, y = (serve(tiny("llama", seed), root=given["teacher"]) for seed in (1, 2))
    assert metrics(run(opd, tmp_path / "run", **given | two(x.address, y.address) | {"steps": 1}), "step") == [1]


def test_a_step_is_one_round_of_requests_in_slices(given, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(opd, "ROWS_IN_A_REQUEST", 4)
    server = serve(given["teacher"])
    run(
        opd, tmp_path / "run", **given | {"teacher": server.address, "steps": 1, "batch_size": 6, "micro_batch_size": 1}
    )
    assert list(map(len, server.asked()[2:])) == [4, 2]
    assert {body["prompt_logprobs"] for _, body in server.requests if "max_tokens" in body} == {1}


def test_a_signal_does_not_wait_for_a_server(given, serve, tmp_path):
    def hang_after_a_signal(_):
        os.kill(os.getpid(), signal.SIGTERM)
        waited.append(server.closed.wait(60))

    waited = []
    server = serve(given["teacher"], faults=[None] * 3 + [hang_after_a_signal])
    with pytest.raises(SystemExit, match="143"):
        run(opd, tmp_path / "run", **given | {"teacher": server.address})
    assert (tmp_path / "run/checkpoints/step-1").exists() and not waited


def test_a_teachers_column_may_be_spelt_as_in_the_file(given, tiny, tmp_path):
    given |= two(tiny("llama", 1), tiny("gpt2", 2)) | {"teacher_column": "Domain", "steps": 1, "batch_size": 6}
    assert {"kl/teacher/x", "kl/teacher/y"} <= metrics(run(opd, tmp_path / "run", **given))[0].keys()


def test_a_student_that_cannot_learn_to_stop_from_a_server_is_refused(given, tiny, serve, tmp_path):
    def with_stop_logit(name, logit):
        model, folder = reference(tiny("phi"), torch.float32), shutil.copytree(tiny("phi"), tmp_path / name)
        model.lm_head.bias.data[END] = logit
        model.save_pretrained(folder)
        return str(folder)

    given |= {"teacher": serve(with_stop_logit("teacher", 10)).address, "student": with_stop_logit("student", -20)}
    with pytest.raises(common.Mistake, match="can't learn to stop"):
        run(opd, tmp_path / "run", **given)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_change_nothing_and_all_save_when_the_server_fails(given, tiny, serve, tmp_path, parallel):
    """A step has two prompts, so each group lies on several ranks, and some steps have no row for one teacher."""
    server = serve(tiny("gpt2", 2))
    given |= two(tiny("llama", 1), server.address) | REWARD | {"dev": given["train"], "eval_every": 3}
    given |= {"no_shuffle": True}
    write_rows(tmp_path / "rows.jsonl", [ROWS[i] for i in (0, 1, 2, 4, 3)])
    one = run(opd, tmp_path / "one", **given)
    assert "kl/teacher/x" not in metrics(one)[1] and "kl/teacher/y" not in metrics(one)[2]

    server.faults = [None] * 3 + [404]  # in step 2
    given |= {"parallel": parallel, "micro_batch_size": 2}
    ended = spawn(opd.__name__, tmp_path / "more", 2, (no_wait_for_rank_zero,), **given)
    assert ended.statuses == [1, 1] and "resumes the run at step 2" in ended.err, ended.err
    finish(opd.__name__, tmp_path / "more", 3, **given)
    for split in ("train", "dev"):
        for found, expected in zip(metrics(tmp_path / "more", split=split), metrics(one, split=split), strict=True):
            names = expected.keys() - {*TIMES, "split"}
            assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], 2e-3, 1e-5)


def no_wait_for_rank_zero():
    """The other ranks wait for torchrun to end them, and there is no torchrun here."""
    opd.time.sleep = lambda _: None
