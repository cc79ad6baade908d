"""The file of the teacher's answers."""

import pytest
from chats import case, chat, tokens, with_loss
from helpers import read_lines, write_rows

import common
from _common.data.batch import marked_text
from _common.data.seqkd import answered_by


def distil(folder, rows, said, teacher="plain", student="plain", **flags):
    """The student's examples as text, where the teacher always writes `said`, or else calls it."""
    teacher, student = tokens(teacher, **flags), tokens(student, **flags)
    args = student.args
    encode = common.Encoder(student, args, needs_answer=False, needs_prompt=True)
    train = common.load_split("train", [write_rows(folder / "rows.jsonl", rows)], encode, args, folder / "scratch")

    def write(model, prompts):
        return [model.tokenizer.encode(said(prompt) if callable(said) else said) for prompt in prompts]

    split = answered_by(teacher, student, train, write, folder, folder / "scratch", args)
    return [marked_text(split[i], student.tokenizer).replace("\\n", "\n") for i in range(len(split))]


def test_the_teacher_reads_its_own_template_and_only_its_reply_is_learnt(tmp_path):
    row = case("two_turns") | {"level": 3}
    (text,) = distil(tmp_path, [row], lambda prompt: prompt.text[10:18] + "<|end|>", teacher="system")
    assert with_loss(text) == ["Be good.<|end|>"]
    assert read_lines(tmp_path / "seqkd.jsonl")[0]["level"] == 3


@pytest.mark.parametrize(
    ("teacher", "student", "said", "learnt"),
    [
        ("thinks", "thinks", "<think>\nSo\n</think>\n\n5<|end|>", "<think>\nSo\n</think>\n\n5<|end|>"),
        ("opens", "thinks", "So\n</think>\n\n5<|end|>", "<think>\nSo\n</think>\n\n5<|end|>"),
        ("opens", "opens", "So", "So"),
        ("opens", "thinks", "So", "<think>\nSo"),
        ("channels", "channels", *["<|aside|>So<|end|><|assistant|><|final|>5<|done|>"] * 2),
        ("channels", "field", "<|aside|>So<|end|><|assistant|><|final|>5<|done|>", "<think>So</think>5<|end|>"),
        ("channels", "plain", "<|final|>5<|done|>", "5<|end|>"),
    ],
)
@pytest.mark.parametrize("row", [chat("q"), {"instruction": "q"}])
def test_reasoning_reaches_the_student_in_its_own_form(tmp_path, row, teacher, student, said, learnt):
    (text,) = distil(tmp_path, [row], said, teacher, student)
    assert with_loss(text) == [learnt]


def test_the_flags_shape_a_prompt_once(tmp_path):
    rows = [{"q": "a", "label": 1}]
    assert distil(tmp_path, rows, "no<|end|>", template="Q: {q}", labels=("no", "yes"), system="S") == [
        "<|system|>S<|end|><|user|>Q: a<|end|><|assistant|>⟦no<|end|>⟧"
    ]


ROWS = [{"prompt": str(i)} for i in range(5)]


def test_it_goes_on_after_the_last_whole_line_and_never_writes_twice(tmp_path):
    asked = []

    def say(prompt):
        asked.append(prompt.place)
        if asked == [0, 1, 2, 3, 4]:
            raise KeyboardInterrupt
        return f"r{prompt.text}</s>"

    with pytest.raises(KeyboardInterrupt):
        distil(tmp_path, ROWS, say, raw=True, eval_batch_size=1)
    with open(tmp_path / "seqkd.jsonl.partial", "a") as file:
        file.write('{"prompt": "4", "out')
    for _ in range(2):
        assert distil(tmp_path, ROWS, say, raw=True) == [f"{i}⟦r{i}</s>⟧" for i in range(5)]
    assert asked == [0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("change", ["cut", "edited", "cut, with no hash"])
def test_a_changed_file_is_refused_and_left_as_it_is(tmp_path, change):
    distil(tmp_path, ROWS, "yes</s>")
    path = tmp_path / "seqkd.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    text = "".join(lines).replace("yes", "no", 1) if change == "edited" else "".join(lines[:-1])
    path.write_text(text)
    if change == "cut, with no hash":
        (tmp_path / "seqkd.json").unlink()
    with pytest.raises(common.Mistake, match="seqkd.jsonl has been truncated or edited"):
        distil(tmp_path, ROWS, "yes</s>")
    assert path.read_text() == text


def test_a_whole_file_needs_no_hash(tmp_path):
    before = distil(tmp_path, ROWS, "yes</s>")
    (tmp_path / "seqkd.json").unlink()
    assert distil(tmp_path, ROWS, "no</s>") == before


def test_the_teacher_gets_its_whole_prompt_though_its_template_makes_it_longer(tmp_path):
    def say(prompt):
        return f"{len(prompt.prompt)}<|end|>"

    (text,) = distil(tmp_path, [chat("Hi")], say, teacher="system", max_prompt_length=5)
    assert with_loss(text) == ["15<|end|>"]


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        ({"prompt": "p", "label": False}, {"target": "{label}"}),
        ({"prompt": "p", "completion": "bad", "label": False}, {"false_label": "drop"}),
        ({"prompt": "p", "mine": "\ud800"}, {}),
        ({"question": "q", "solution": "So.", "answer": "5"}, {}),
    ],
)
def test_no_column_keeps_the_teachers_answer_from_being_learnt(tmp_path, row, flags):
    (text,) = distil(tmp_path, [row], "yes</s>", None, None, **flags)
    assert with_loss(text) == ["yes</s>"]
