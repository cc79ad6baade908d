"""One set of stop tokens, what an answer decodes to, and the hash of what shapes a row."""

import pytest
import torch
import transformers as tf
from chats import CASES, TEMPLATES, case, encode, save_model, tokenizer, tokens
from helpers import read_lines, reference, run

import common
import sft


def test_the_stop_tokens_are_the_tokenizers_the_templates_and_the_generation_configs():
    model = tokens("plain", ends=["<|wait|>", "<|done|>"])
    assert set(model.tokenizer.convert_ids_to_tokens(model.stop_ids)) == {"</s>", "<|end|>", "<|wait|>", "<|done|>"}


def test_markers_that_are_text_survive():
    model = tokens(tokenizer(TEMPLATES["tools"], start=True))
    text = "<think>so</think><call>add</call>"
    assert model.decode(model.tokenizer.encode(text + "<|end|>")) == text


def test_the_hash_changes_with_all_that_the_model_would_read():
    models = [
        tokens("plain"),
        tokens("system"),
        tokens("thinks"),
        tokens("thinks", chat_variables=("enable_thinking=false",)),
        tokens("dated", template_date="2024-01-01"),
        tokens("dated", template_date="2024-01-02"),
        tokens("plain", ends=["<|done|>"]),
        tokens(tokenizer(TEMPLATES["plain"], merges=[("a", "b")])),
        tokens(tokenizer(TEMPLATES["plain"], start=True)),
    ]
    hashes = [model.fingerprint_of_tokens() for model in models]
    assert len(set(hashes)) == len(models)
    assert tokens("plain", template_date="2024-01-02", seed=1).fingerprint_of_tokens() == hashes[0]


def test_a_run_whose_template_was_edited_is_refused(tmp_path):
    folder = save_model(tmp_path / "model", tokenizer(TEMPLATES["plain"]))
    flags = {"model": folder, "train": CASES / "one_turn.jsonl", "steps": 1, "eval_every": 0, "max_prompt_length": 40}
    out = run(sft, tmp_path / "run", **flags)
    (out / "results.json").unlink()
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATES["system"])
    with pytest.raises(common.Mistake, match="has changed"):
        run(sft, out, **flags)


@pytest.mark.parametrize(
    ("name", "file", "end"), [("opens", "think_in_content", "<|end|>"), ("open-ended", "one_turn", "<|user|>")]
)
def test_a_model_that_has_learnt_a_reply_writes_it_and_stops(tmp_path, name, file, end):
    folder = save_model(tmp_path / "model", tokenizer(TEMPLATES[name]))
    rows = CASES / f"{file}.jsonl"
    budgets = {"max_prompt_length": 40, "max_new_tokens": 48, "eval_every": 0, "save_every": 0, "temperature": 0}
    out = run(sft, tmp_path / "run", model=folder, train=rows, test=rows, steps=40, lr=1e-2, **budgets)
    (prediction,) = read_lines(out / "predictions" / f"{file}.jsonl")
    assert prediction["prediction"] == case(file)["messages"][-1]["content"]
    assert prediction["accuracy"] == 100

    words = tf.AutoTokenizer.from_pretrained(out / "final")
    turns = case(file)["messages"][:1]
    inputs = words.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    written = reference(out / "final").generate(**inputs, max_new_tokens=48, do_sample=False)
    assert words.decode(written[0, -1]) == end


def test_sampling_starts_from_the_generation_prompt(tmp_path):
    folder = save_model(tmp_path, tokenizer(TEMPLATES["forgets"]))
    model = common.Model(folder, common.Args(dtype="fp32"))
    model.load()
    with model.decoder([encode(model, case("one_turn"), training=False)], 1) as decoder:
        logits = decoder.next_logits(None)
    turns = case("one_turn")["messages"][:1]
    inputs = model.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    expected = tf.AutoModelForCausalLM.from_pretrained(folder)(inputs["input_ids"]).logits[:, -1]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


def test_a_student_takes_its_teachers_template_only_if_it_has_none_and_can_spell_it():
    teacher = tokens("system")
    for words, expected in ((None, TEMPLATES["system"]), ("plain", TEMPLATES["plain"]), (tokenizer(markers=()), None)):
        student = tokens(words)
        student.adopt(teacher.template_for(student), teacher.stop_ids)
        assert student.tokenizer.chat_template == student.learnt_template == expected
        assert all(token < len(student.tokenizer) for token in student.stop_ids)
