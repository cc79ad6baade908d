"""A saved model carries the prompt format that it learnt, as a chat template."""

import pytest
import transformers as tf
from chats import TEMPLATES, case, chat, encode, tokenizer, tokens, word_start_tokenizer
from helpers import write_rows
from tokenizers import processors

import common


def user(content, **fields):
    return {"role": "user", "content": content} | fields


SYSTEM = {"role": "system", "content": "S"}
EARLIER = chat("a", "b")["messages"]
ALPACA = {"instruction": "i", "output": "o"}
PROBLEM = {"question": "q", "answer": "So.\n#### 5"}

# A row, the flags, and the conversation that a user of the saved model writes for it.
FORMATS = [
    (ALPACA, {}, [user("i")]),
    (ALPACA, {"template": "alpaca"}, [user("i")]),
    (ALPACA | {"input": "x"}, {}, [user("i", input="x")]),
    (ALPACA | {"system": "S"}, {}, [SYSTEM, user("i")]),
    (ALPACA | {"system": "S", "input": "x", "history": [["a", "b"]]}, {}, [SYSTEM, *EARLIER, user("i", input="x")]),
    (ALPACA, {"template": "chat"}, [user("i")]),
    (ALPACA, {"template": "cot"}, [user("i")]),
    (PROBLEM, {}, [user("q")]),
    (PROBLEM | {"system": "S", "history": [["a", "b"]]}, {}, [SYSTEM, *EARLIER, user("q")]),
    (chat("a", "b", "c", "d", system="S"), {}, [SYSTEM, *EARLIER, user("c")]),
    ({"q": "x", "output": "o"}, {"template": r""" Say "{q}" {{% raw %}} {{{{\t'\n"""}, [user("x")]),
    (
        {"q": "x", "c": {"t": ["u", "v"]}, "output": "o"},
        {"template": "{q}: {c[t][1]}?"},
        [{"role": "user", "q": "x", "c": {"t": ["u", "v"]}}],
    ),
]


def like_llama_2():
    words = word_start_tokenizer()
    words.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return words


def train_on(folder, row, words=None, **flags):
    """The row's example, and the tokenizer as it would be saved."""
    model = tokens(words, train=(write_rows(folder / "a.jsonl", [row]),), **flags)
    example = common.load_data(model.args, common.Encoder(model, model.args), folder).train[0]
    model.tokenizer.chat_template = model.learnt_template
    model.tokenizer.save_pretrained(folder / "saved")
    return example, tf.AutoTokenizer.from_pretrained(folder / "saved")


@pytest.mark.parametrize(
    ("make", "seq2seq"),
    [(tokenizer, False), (like_llama_2, False), (lambda: tokenizer(start=True, end=True), True)],
    ids=["gpt2", "llama 2", "bart"],
)
@pytest.mark.parametrize(("row", "flags", "turns"), FORMATS)
def test_transformers_and_a_later_run_give_the_ids_that_were_learnt(tmp_path, row, flags, turns, make, seq2seq):
    example, saved = train_on(tmp_path, row, make(), seq2seq=seq2seq, **flags)
    assert saved.apply_chat_template(turns, add_generation_prompt=True, return_dict=False) == example.prompt
    again = encode(tokens(saved, seq2seq=seq2seq, **flags), row)
    assert (again.prompt + again.cue, again.answer) == (example.prompt, example.answer)


@pytest.mark.parametrize("row", [ALPACA, PROBLEM])
def test_a_saved_format_serves_a_conversation(tmp_path, row):
    _, saved = train_on(tmp_path, row)
    example = encode(tokens(saved), case("two_turns"))
    learnt = saved.decode(common.Batch([example]).labels)
    assert learnt.replace("</s>", "") == "Blue.Red." and learnt.endswith("</s>")


def test_a_model_keeps_its_own_template_unless_it_learnt_another(tmp_path):
    assert train_on(tmp_path, ALPACA, "plain")[1].chat_template == TEMPLATES["plain"]
    assert "### Instruction" in train_on(tmp_path, ALPACA, "plain", template="alpaca", raw=True)[1].chat_template


@pytest.mark.parametrize("row", [{"prompt": "p", "completion": "c"}, {"text": "abc"}])
def test_rows_that_are_read_as_they_stand_give_no_template(tmp_path, row):
    assert train_on(tmp_path, row)[1].chat_template is None
