"""A prompt and its answer decode to the whole text, and stay whole up to the context or a given maximum length."""

import pickle
import random
from collections import Counter

import pytest
import transformers as tf
from chats import TEMPLATES, case, chat, encode, shown, tokenizer, tokens, with_loss, word_start_tokenizer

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
def test_one_start_and_one_stop_token_however_the_row_was_rendered(row):
    model = tokens(tokenizer(TEMPLATES["start"], start=True))
    assert shown(model, row) == RENDERED + "⟦b<|end|>⟧"
    assert encode(model, row).references == ["b"]


def test_rendered_text_gets_no_second_start_or_stop_token():
    model = tokens(tokenizer(TEMPLATES["start"], start=True))
    assert shown(model, {"text": RENDERED + "b<|end|>\n"}) == "<s>⟦<|user|>a<|end|><|assistant|>b<|end|>⟧"


def test_a_tokenizer_that_ends_every_text_does_not_end_the_prompt():
    model = tokens(tokenizer(start=True, end=True))
    assert shown(model, {"prompt": "p", "completion": "c"}) == "<s>p⟦c</s>⟧"
    assert shown(model, {"text": "pc"}) == "<s>⟦pc</s>⟧"
    assert shown(model, chat("a", "b", "c", "d")).startswith("<s><|user|>\na\n<|assistant|>\n⟦b</s>⟧\n<|user|>")


def test_a_stop_token_that_is_also_the_unknown_token_ends_a_reply_once():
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


# --- Lengths ---


def test_maximum_lengths_are_separate_and_counted():
    model = tokens(max_prompt_length=6, max_new_tokens=4)
    notes = Counter()
    assert shown(model, {"prompt": "abc", "output": "0123456"}, notes=notes) == "abc⟦0123⟧"
    assert shown(model, {"prompt": "abc", "output": "012"}, notes=notes) == "abc⟦012</s>⟧"
    assert shown(model, {"prompt": "abcdefgh A:", "output": "0"}, notes=notes) == ""
    assert shown(model, {"prompt": "abcdefgh A:", "output": "0"}, False, notes=notes) == "abc A:⟦0</s>⟧"
    assert shown(model, {"prompt": "abc", "output": " "}, notes=notes) == ""
    assert +notes == {
        "read field prompt → prompt": 5,
        "read field output → answer": 4,
        "with the answer truncated": 1,
        "dropped for a prompt that doesn't fit --max-prompt-length": 1,
        "with the prompt's middle removed to fit --max-prompt-length": 1,
        "dropped for having no answer to learn": 1,
        "answer tokens": 8 + 4 + 2 + 1,
        "answer tokens kept": 8,
    }


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize("most", [1, 2, 32, 150, 151])
def test_a_long_text_is_split_so_that_each_token_is_learnt_once(most, start):
    model = tokens(tokenizer(start=start), max_prompt_length=most, max_new_tokens=most)
    row = case("long_text")
    notes = Counter()
    pieces = common.Encoder(model, model.args)(row, True, notes)
    ids = [*model.tokenizer.encode(row["text"]), 0]
    assert common.Batch(pieces).labels.tolist() == ids[1:]
    assert all(len(piece.prompt + piece.answer) == 2 * most for piece in pieces[:-1])
    assert len(pieces[-1].prompt + pieces[-1].answer) <= 2 * most
    assert all(after.prompt[-1] == before.answer[-1] for before, after in zip(pieces, pieces[1:], strict=False))
    if start and most > 1:
        assert {piece.prompt[0] for piece in pieces} == {1}
    assert notes["answer tokens"] == notes["answer tokens kept"] == len(ids) - 1


@pytest.mark.parametrize("name", ["plain", "thinks", "forgets"])
@pytest.mark.parametrize("most", [25, 45, 46, 47, 48, 100])
def test_a_long_conversation_is_its_longest_beginning_that_fits(name, most):
    row = case("long_chat") | {"topic": "counting"}
    model = tokens(name, max_prompt_length=most)
    roomy = tokens(name)
    beginnings = [encode(roomy, row | {"messages": row["messages"][:end]}) for end in range(2, 13, 2)]
    expected = [one for one in beginnings if len(one.prompt + one.cue) <= most][-1]
    notes = Counter()
    assert encode(model, row, notes=notes) == expected
    assert notes["truncated at a turn to fit --max-prompt-length"] == 1
    assert notes["answer tokens kept"] == common.Batch([expected]).answer_tokens
    assert notes["answer tokens"] == common.Batch(beginnings[-1:]).answer_tokens


def test_truncation_never_makes_an_answer_of_a_turn_marked_as_wrong():
    row = chat("a", "b", "c", "wrong", "long " * 20, "d", tools="add(a, b)")
    row["messages"][3]["weight"] = 0
    assert with_loss(shown(tokens("plain", max_prompt_length=60), row)) == ["b<|end|>"]


def test_alpacas_history_is_truncated_too():
    row = case("alpaca_system_history") | {"instruction": "long " * 20}
    assert with_loss(shown(tokens("plain", max_prompt_length=60), row)) == ["Blue.<|end|>"]


def test_evaluation_keeps_the_last_question_of_a_long_conversation():
    example = encode(tokens("plain", max_prompt_length=60), case("long_chat"), training=False)
    assert len(example.prompt) == 60
    assert example.references == ["7."]


def test_an_encoder_can_be_sent_to_another_process():
    model = tokens("thinks")
    copy = pickle.loads(pickle.dumps(common.Encoder(model, model.args)))
    assert copy(case("two_turns"), True, Counter()) == [encode(model, case("two_turns"))]


def test_a_row_stays_whole_by_default():
    example = encode(tokens(), {"prompt": "p" * 9000, "output": "o" * 6000})
    assert (len(example.prompt), len(example.answer)) == (9000, 6001)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected", "lost"),
    [("abc", "0123", "abc⟦0123</s>⟧", 0), ("abc", "0123456", "abc⟦01234⟧", 3), ("abcdefgh", "01", "", 3)],
)
def test_only_the_context_truncates_and_what_it_costs_is_counted(prompt, answer, expected, lost):
    notes = Counter()
    assert shown(tokens(context=8), {"prompt": prompt, "output": answer}, notes=notes) == expected
    assert notes["answer tokens lost to the context"] == lost


def test_an_encoder_and_its_decoder_each_have_the_context():
    model = tokens(tokenizer(end=True), seq2seq=True, context=8)
    assert shown(model, {"prompt": "abcdefg", "output": "0123456"}) == "abcdefg</s>⟦0123456</s>⟧"


def test_the_pieces_of_a_long_text_do_not_each_copy_a_long_field():
    model = tokens(context=64)
    pieces = common.Encoder(model, model.args)({"text": "t" * 5000, "html": "h" * 5000, "id": "7"}, True, Counter())
    assert len(pieces) == 80 and all(piece.columns == {"id": "7"} for piece in pieces)


@pytest.mark.parametrize("training", [False, True])
def test_an_empty_text_is_dropped_and_counted(training):
    notes = Counter()
    assert shown(tokens(), {"text": " "}, training, notes) == "" and notes["dropped for having no answer to learn"] == 1
