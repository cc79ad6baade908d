"""A prompt and its answer decode to the whole text, with one start and one end token."""

import random

import pytest
import transformers as tf
from chats import TEMPLATES, case, chat, encode, shown, tokenizer, tokens, word_start_tokenizer

import common

RENDERED = "<s><|user|>a<|end|><|assistant|>"


@pytest.mark.parametrize(
    "row",
    [
        chat("a", "b"),
        {"prompt": RENDERED, "completion": "b<|end|>"},
        {"prompt": RENDERED, "completion": "b<|end|>\n"},
        {"prompt": RENDERED, "completion": "b"},
        {"prompt": RENDERED.removeprefix("<s>"), "completion": "b"},
    ],
)
def test_one_start_and_one_end_token_however_the_row_was_rendered(row):
    model = tokens(tokenizer(TEMPLATES["start"], start=True))
    assert shown(model, row) == RENDERED + "⟦b<|end|>⟧"
    assert encode(model, row).references == ["b"]


def test_rendered_text_gets_no_second_start_or_end_token():
    model = tokens(tokenizer(TEMPLATES["start"], start=True))
    assert shown(model, {"text": RENDERED + "b<|end|>\n"}) == "<s>⟦<|user|>a<|end|><|assistant|>b<|end|>⟧"


def test_a_tokenizer_that_ends_every_text_does_not_end_the_prompt():
    model = tokens(tokenizer(start=True, end=True))
    assert shown(model, {"prompt": "p", "completion": "c"}) == "<s>p⟦c</s>⟧"
    assert shown(model, {"text": "pc"}) == "<s>⟦pc</s>⟧"
    assert shown(model, chat("a", "b", "c", "d")).startswith("<s><|user|>\na\n<|assistant|>\n⟦b</s>⟧\n<|user|>")


def test_an_end_token_that_is_also_the_unknown_token_ends_a_reply_once():
    words = tokenizer()
    words.unk_token = words.eos_token
    model = tokens(words)
    assert shown(model, chat("a", "b")).endswith("<|assistant|>\n⟦b</s>⟧")
    assert shown(model, {"prompt": "a", "completion": "b</s>"}) == "a⟦b</s>⟧"


def test_a_tokenizer_written_in_python_gives_no_offsets_and_the_same_marks():
    words = tf.ByT5Tokenizer(extra_ids=0, chat_template=TEMPLATES["plain"].replace("<|end|>", "</s>"))
    model = tokens(words)
    assert not model.tokenizer.is_fast
    expected = "<|user|>a</s><|assistant|>⟦é</s>⟧<|user|>c</s><|assistant|>⟦d</s>⟧"
    assert shown(model, chat("a", "é", "c", "d")) == expected


def test_an_answer_gets_no_word_start_mark():
    model = tokens(word_start_tokenizer())
    example = encode(model, case("answer_after_newline"))
    assert example.prompt + example.answer[:-1] == model.tokenizer.encode("Name a colour.\nBlue.")
    assert model.tokenizer.convert_ids_to_tokens(example.answer[0]) == "B"


def test_a_space_that_the_template_puts_before_a_reply_joins_its_first_word():
    model = tokens(word_start_tokenizer(TEMPLATES["moves system"]))
    example = encode(model, chat("a", "Blue", "c", "Black"))
    pieces = model.tokenizer.convert_ids_to_tokens(common.Batch([example]).labels)
    assert pieces == ["▁B", *"lue", "<|end|>", "▁B", *"lack", "<|end|>"]


@pytest.mark.parametrize("kind", ["bytes", "word starts"])
def test_any_prompt_keeps_its_ids_and_decodes_with_its_answer_to_the_whole_text(kind):
    merges = [("a", "b"), ("Ċ", "Ċ"), ("Ġ", "B"), ("Ċ", "B")]
    model = tokens(tokenizer(merges=merges) if kind == "bytes" else word_start_tokenizer())
    words = model.tokenizer
    rng = random.Random(0)
    straddled = 0
    for _ in range(200):
        prompt = "x" + "".join(rng.choices("abB \n", k=rng.choice([4, 150])))
        answer = "".join(rng.choices("abB \n", k=4)) + "."
        example = encode(model, {"prompt": prompt, "completion": answer})
        whole = words.encode(prompt + answer)
        assert example.prompt == words.encode(prompt)
        assert words.decode(example.prompt + example.answer[:-1]) == prompt + answer
        if whole[: len(example.prompt)] == example.prompt:
            assert example.prompt + example.answer[:-1] == whole
        else:
            straddled += 1
    assert straddled > 10


def test_a_tokenizer_that_was_left_cutting_its_texts():
    model = tokens()
    model.tokenizer("abcdef", truncation=True, max_length=2)
    assert shown(model, {"prompt": "abcd", "completion": "efgh"}) == "abcd⟦efgh</s>⟧"


LETTERS = ["<s>", "<pad>", "</s>", "<unk>", *"▁Ġacehlst"]
VOCABULARY = {piece: i for i, piece in enumerate(LETTERS)}
LANGUAGES = {"src_lang": "eng_Latn", "tgt_lang": "fra_Latn"}


@pytest.mark.parametrize(
    ("make", "first", "last"),
    [
        (lambda: tf.BartTokenizer(vocab=dict(VOCABULARY), merges=[]), ["<s>"], ["</s>"]),
        (lambda: tf.NllbTokenizer(vocab=dict(VOCABULARY), merges=[], **LANGUAGES), ["fra_Latn"], ["</s>"]),
        (
            lambda: tf.MBartTokenizer(vocab=[(piece, 0.0) for piece in LETTERS], src_lang="en_XX", tgt_lang="fr_XX"),
            [],
            ["</s>", "fr_XX"],
        ),
        (lambda: tokenizer(end=True), [], ["</s>"]),
    ],
    ids=["bart", "nllb", "mbart", "t5"],
)
def test_an_encoder_decoders_target_is_the_tokenizers_own(make, first, last):
    model = tokens(make(), seq2seq=True)
    words = model.tokenizer
    example = encode(model, case("pair"))
    assert example.prompt == words("the cat sat").input_ids
    assert example.answer == words(text_target="le chat").input_ids
    assert words.convert_ids_to_tokens(model.forced_ids) == first
    assert words.convert_ids_to_tokens(example.answer[: len(first)] + example.answer[-len(last) :]) == first + last
    assert model.decode(example.answer) == "le chat"
    assert encode(model, {"source": "the cat sat", "target": "le chat</s>"}).answer == example.answer


def test_an_encoder_decoder_reads_a_conversation_and_learns_its_last_reply():
    model = tokens(tokenizer(end=True), seq2seq=True)
    expected = "<|user|>\na\n<|assistant|>\nb</s>\n<|user|>\nc\n<|assistant|>\n</s>⟦d</s>⟧"
    assert shown(model, chat("a", "b", "c", "d")) == expected
