"""Reading rows and loading splits with a tokenizer of bytes, in which a text's length is its count of tokens."""

from chats import tokens

import common


def read(path, split="train", **flags):
    return [row for _, row in common.read_rows([str(path)], common.DataArgs(**flags), split)]


def load_data(folder, kind=common.Encoder, **flags):
    """`flags` may hold what `chats.tokens` takes."""
    model = tokens(**flags)
    return common.load_data(model.args, kind(model, model.args), folder / "scratch", "arithmetic.jsonl")


def numbered_rows(count, start=0):
    return [{"prompt": str(i), "output": "o"} for i in range(start, start + count)]


def examples(split):
    return [split[i] for i in range(len(split))]


def texts(split):
    return [example.text for example in examples(split)]
