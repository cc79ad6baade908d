"""A template's variables, date and stop tokens; and every template that trl ships."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from chats import CASES, case, encode, shown, tokenizer, tokens
from jinja2 import TemplateError

import common

TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NEEDS_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
REFUSES_RESULTS = ("cohere", "cohere2", "gemma", "gemma3", "mistral", "mistral_v2", "mistral_v3")
ARGUMENTS_AS_TEXT = ("deepseekv3", "deepseekv3_v2", "deepseekv3_v4", "deepseekv3_v5", "deepseekv3_v6")
MARKER = re.compile(r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


@pytest.mark.parametrize("value", ["false", "False"])
def test_a_variable_reaches_the_template(value):
    model = tokens("thinks", chat_variables=(f"enable_thinking={value}",))
    assert shown(model, case("one_turn")).endswith("<|assistant|><think>\n\n</think>\n\n⟦Blue.<|end|>⟧")


def test_the_date_is_the_runs():
    assert shown(tokens("dated", template_date="2024-02-09"), case("one_turn")).startswith("09 Feb 2024<|user|>")


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        (None, set()),
        ("plain", {"<|end|>"}),
        ("two closers", {"<|end|>"}),
        ("channels", {"<|done|>", "<|wait|>"}),  # <|end|> also ends reasoning.
        ("open-ended", {"<|user|>", "<|tool|>"}),
        ("no markers", set()),
    ],
)
def test_the_stop_tokens_of_a_template(name, ends):
    model = tokens(name)
    assert set(model.tokenizer.convert_ids_to_tokens(model.stop_ids)) == ends | {"</s>"}


def trl_tokens(name, **flags):
    """With the template's markers as special tokens, and a token that can straddle a prompt's end."""
    source = (TRL / f"{name}.jinja").read_text("utf-8")
    markers = {*MARKER.findall(source), "<|user|>", "<|assistant|>"}
    return tokens(tokenizer(source, sorted(markers), [("Ċ", "Ċ")]), **flags)


@pytest.mark.parametrize(
    ("name", "row", "ending"),
    [
        ("qwen3", "reasoning_content", "assistant\n⟦<think>\nTwo and three make five.\n</think>\n\n5<|im_end|>⟧"),
        ("qwen3_thinking_2507", "think_in_content", "\n<think>\n⟦Two and three make five.\n</think>\n\n5<|im_end|>⟧"),
        ("qwen3_thinking_2507", "one_turn", "assistant\n<think>\n⟦\n</think>\n\nBlue.<|im_end|>⟧"),
        ("gptoss", "two_turns", "Blue.<|end|>⟧<|start|>user<|message|>Another.<|end|><|start|>assistant⟦<|channel|>"),
        ("glm4moe", "two_turns", "Blue.<|user|>⟧\nAnother.<|assistant|>⟦\n<think></think>\nRed.<|user|>⟧"),
    ],
)
def test_real_templates(name, row, ending):
    assert ending in shown(trl_tokens(name), case(row))


def test_real_templates_print_the_runs_date():
    assert "09 Feb 2024" in shown(trl_tokens("llama3_2", template_date="2024-02-09"), case("one_turn"))
    assert "2024-02-09" in shown(trl_tokens("gptoss", template_date="2024-02-09"), case("one_turn"))


def own_text(model, turns, **options):
    return model.tokenizer.apply_chat_template(turns, tokenize=False, **options)


def assert_own_text(model, example, row):
    """Up to the stop token: some templates go on after it, and some leave it to the next turn."""
    words = model.tokenizer
    options = {"tools": row.get("tools")}
    prompt = own_text(model, row["messages"][:-1], add_generation_prompt=True, **options)
    assert example.prompt + example.cue == words.encode(prompt)
    whole = own_text(model, row["messages"], **options)
    trained = words.decode(example.prompt + example.answer)
    assert whole.startswith(trained) or whole.rstrip() == words.decode(example.prompt + example.answer[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in TRL.glob("*.jinja")))
def test_every_template_of_trl(name):
    model = trl_tokens(name)
    if name.removesuffix("_training") in NEEDS_PARTS:
        with pytest.raises(common.Mistake, match=f"chat template of {model.name}"):
            encode(model, case("one_turn"))
        return

    def learnt(example):
        assert [token in model.stop_ids for token in example.answer].index(True) == len(example.answer) - 1
        return model.tokenizer.decode(common.Batch([example]).labels)

    for file in ("one_turn", "two_turns"):
        example = encode(model, case(file))
        assert_own_text(model, example, case(file))
        assert model.decode(example.answer).strip() == case(file)["messages"][-1]["content"]
    assert re.findall("colour|Blue|Another|Red", learnt(example)) == ["Blue", "Red"]
    assert re.findall("[56]|again", learnt(encode(model, case("loss_false")))) == ["5"]

    example = encode(model, case("think_in_content"))
    assert "Two and three make five." in learnt(example)
    trained = model.tokenizer.decode(example.prompt + example.answer).partition("2 + 3")[2]
    assert trained.count("<think>") == 1

    row = json.loads((CASES / "tool_calls.jsonl").read_text())
    row["messages"][1]["tool_calls"][0]["id"] = "abcdefghi"
    row["messages"][2] |= {"name": "add", "tool_call_id": "abcdefghi", "content": "RESULT"}
    example = encode(model, row)
    assert "Add two numbers." in example.text and "RESULT" in example.text
    assert re.findall("add|RESULT|It is|What", learnt(example))[-2:] == ["add", "It is"]
    if name.removesuffix("_training") in REFUSES_RESULTS:
        with pytest.raises(TemplateError, match="role"):
            own_text(model, row["messages"], tools=row["tools"])
        return
    if name in ARGUMENTS_AS_TEXT:
        row["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"a": 2, "b": 3}'
    whole = own_text(model, row["messages"], tools=row["tools"])
    if "Add two numbers." in whole and re.search(r"2 \+ 3.*add.*RESULT", whole, re.DOTALL):
        assert_own_text(model, example, row)


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_a_rows_own_variables_hold_for_that_row_alone(spell):
    row = case("thinking_by_row")
    model, flagged = tokens("thinks"), tokens("thinks", chat_variables=("enable_thinking=false",))
    example = encode(model, row | {"chat_template_kwargs": spell(row["chat_template_kwargs"])})
    assert example.text.endswith("</think>\n\n") and example.text == encode(flagged, {"messages": row["messages"]}).text
    assert encode(model, {"messages": row["messages"]}).text.endswith("<|assistant|>")
    assert encode(flagged, row | {"chat_template_kwargs": {"enable_thinking": True}}).text.endswith("<|assistant|>")
