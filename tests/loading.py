"""Reading rows and loading splits with a tokenizer of bytes, in which a text's length is its count of tokens."""

import common


def read(path, **flags):
    return [row for _, row in common.read_rows([str(path)], common.DataArgs(**flags))]


def load_data(tiny, tmp_path, kind=common.Encoder, spell=None, **flags):
    args = common.Args(**flags)
    encoder = kind(common.Model(tiny(spell=spell or {}), args), args)
    return common.load_data(args, encoder, tmp_path / "scratch", "arithmetic.jsonl")


def numbered_rows(count):
    return [{"prompt": str(i), "output": "o"} for i in range(count)]


def examples(split):
    return [split[i] for i in range(len(split))]


def texts(split):
    return [example.text for example in examples(split)]
