"""examples/prepare.py, on small model-written rows in each set's native layout."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from examples.prepare import main

SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "prepare.py"

SUM = '{"text": "三加四", "equation": "x=3+4"}'
SUM_ROW = '{"source": "三加四", "target": "3+4"}\n'
SUPER_NI = "super-ni tasks --splits splits --out out"
DEFINITION = "Definition: Name the opposite of the word.\n\n"
GOOD_1 = " Positive Example 1 -\nInput: hot.\n Output: cold.\n"
GOOD_2 = " Positive Example 2 -\nInput: up?\n Output: down!\n"
BAD_1 = " Negative Example 1 -\nInput: wet.\n Output: damp.\n"
ENDING = "Now complete the following example -\nInput: word0.\nOutput: "  # 12 words and marks


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def _put(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())


def _rows(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def _convert(command, *records, array=False):
    _put("in.jsonl", json.dumps(records, indent=1) if array else "\n".join(map(json.dumps, records)))
    main(f"{command} in.jsonl --out out.jsonl".split())
    return _rows("out.jsonl")


def _refusal(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert stop.value.code == 2
    assert not list(Path().rglob("*.tmp"))
    return capsys.readouterr().err.removeprefix("error: ").removesuffix("\n")


def _task(name, inputs=None, **changes):
    inputs = inputs or [f"word{n}" for n in range(60)]
    task = {
        "Definition": [" Name the opposite of the word ", "Not this one."],
        "Categories": ["Word Semantics", "Other"],
        "Positive Examples": [
            {"input": "hot", "output": "cold", "explanation": "Heat"},
            {"input": " up? ", "output": "down!", "explanation": "Height"},
            {"input": "big", "output": "small", "explanation": "Size"},
        ],
        "Negative Examples": [{"input": "wet", "output": "damp", "explanation": "Alike"}],
        "Instances": [{"id": str(n), "input": text, "output": ["one", "two"]} for n, text in enumerate(inputs)],
    }
    _put(f"tasks/{name}.json", json.dumps(task | changes))


@pytest.fixture
def tasks():
    for split in ("train", "test"):
        _task(f"{split}_task")
        _put(f"splits/{split}_tasks.txt", f"\ufeff{split}_task\r\n\r\n")


def _super_ni(flags, split="unseen"):
    main(f"{SUPER_NI} --overwrite {flags}".split())
    return _rows(f"out/{split}.jsonl")


# ---- The sets ----


def test_self_instruct():
    instances = [{"input": "cat", "output": "cats"}, {"input": "", "output": "Of what?"}]
    seed = {"instruction": "Give the plural.", "instances": instances}
    assert _convert("self-instruct", seed, seed | {"instances": instances[:1], "motivation_app": "Notes"}) == [
        {"instruction": "Give the plural.", "input": "cat", "output": "cats"},
        {"instruction": "Give the plural.", "input": "", "output": "Of what?"},
        {"instruction": "Give the plural.", "input": "cat", "output": "cats", "category": "Notes"},
    ]


def test_arc_in_both_layouts_answers_by_letter():
    hub = {"question": "What melts?", "choices": {"text": ["air", "ice"], "label": ["1", "2"]}, "answerKey": "2"}
    choices = [{"text": "air", "label": "A"}, {"text": "ice", "label": "B"}]
    native = {"question": {"stem": "What melts?", "choices": choices}, "answerKey": "B"}
    row = {"instruction": "Answer with the letter of the best option.", "input": "What melts?\nA. air\nB. ice"}
    assert _convert("arc", hub, native) == [row | {"output": "B"}] * 2


@pytest.mark.parametrize("labels", ["in-labels.lst", "other.lst"])
def test_piqa(labels):
    _put(labels, "1\r\n\r\n0\r\n")
    _put("in.jsonl", '{"goal": "Dry a cup.", "sol1": "Rinse it.", "sol2": "Wipe it."}\n' * 2)
    main(["piqa", "in.jsonl", "--out", "out.jsonl", *(["--labels", labels] if labels == "other.lst" else [])])
    text = "Dry a cup.\nA. Rinse it.\nB. Wipe it."
    assert [(row["input"], row["output"]) for row in _rows("out.jsonl")] == [(text, "B"), (text, "A")]


def test_c3_reads_every_part_of_the_passage():
    questions = [
        {"question": "喝什么？", "choice": ["水", "茶"], "answer": "茶"},
        {"question": "几人？", "choice": ["两人", "三人"], "answer": "两人"},
    ]
    assert _convert("c3", [["男：喝水吗？", "女：喝茶。"], questions, "1-1"], array=True) == [
        {"source": "问题：喝什么？选项：一、水；二、茶；文章：男：喝水吗？ 女：喝茶。", "target": "二"},
        {"source": "问题：几人？选项：一、两人；二、三人；文章：男：喝水吗？ 女：喝茶。", "target": "一"},
    ]


def test_ccpm():
    assert _convert("ccpm", {"translation": "月亮升起", "choices": ["月出", "日落"], "answer": 0}) == [
        {"source": "选项：一、月出；二、日落；文章：月亮升起", "target": "一"}
    ]


def test_math23k():
    records = [{"text": "题", "equation": equation} for equation in ("x=80*5%", "X = 1+2", "3+4")]
    assert [row["target"] for row in _convert("math23k", *records, array=True)] == ["80*5%", "1+2", "3+4"]


def test_adgen_omits_empty_groups():
    full = {"title": "裙", "tags": ["夏", "新"], "feature": [["色", "蓝"], ["料", "棉"]], "desc": "清爽"}
    assert _convert("adgen", full, {"title": "帽", "feature": [], "desc": "暖和"}) == [
        {"source": "裙；夏，新；色：蓝，料：棉；", "target": "清爽"},
        {"source": "帽；", "target": "暖和"},
    ]


def test_kdconv_native_takes_knowledge_from_the_reply():
    attrs = [
        {"name": "塔", "attrname": "票", "attrvalue": "五元"},
        {"name": "塔", "attrname": "高", "attrvalue": "九层"},
    ]
    turns = [{"message": "贵吗？"}, {"message": "五元。", "attrs": attrs}, {"message": "好。"}]
    assert _convert("kdconv", {"name": "塔", "messages": turns}, array=True) == [
        {"source": "历史：贵吗？ 图谱：塔，票，五元；塔，高，九层", "target": "五元。"},
        {"source": "历史：贵吗？ 五元。 图谱：", "target": "好。"},
    ]


def test_kdconv_lines():
    assert _convert("kdconv", {"history": "贵吗？", "kg": "票五元", "response": "不贵。"}) == [
        {"source": "历史：贵吗？ 图谱：票五元", "target": "不贵。"}
    ]


def test_sogou_log_drops_unusable_pairs(capsys):
    pair = {"query": "明日\u3000天气", "pos_doc": "天气\u3000预报", "neg_doc": "菜谱"}
    faults = [{"neg_doc": "天气 预报"}, {"query": "天\ufffd"}, {"query": "锟斤拷"}, {"neg_doc": "长" * 141}]
    assert _convert("sogou-log", pair, pair | {"neg_doc": "长" * 140}, *(pair | fault for fault in faults)) == [
        {"query": "明日 天气", "pos": "天气 预报", "neg": "菜谱"},
        {"query": "明日 天气", "pos": "天气 预报", "neg": "长" * 140},
    ]
    assert capsys.readouterr().out.endswith("out.jsonl: 2 rows written, 4 dropped\n")


def test_sogou_log_keeps_every_candidate():
    docs = [{"sogou_id": "a", "title": "长" * 200}, {"sogou_id": "b", "title": "预\u3000报", "label": 0}]
    assert _convert("sogou-log", {"query_id": 7, "query": "天气", "doc": docs}) == [
        {"query_id": 7, "query": "天气", "document_id": "a", "document": "长" * 200},
        {"query_id": 7, "query": "天气", "document_id": "b", "document": "预 报", "label": 0},
    ]


# ---- Super-NaturalInstructions ----


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ("", f"{DEFINITION}{GOOD_1}\n{GOOD_2}\n"),
        ("--task-name --positives 0", f"test_task. {DEFINITION}"),
        (
            "--no-definition --positives 1 --negatives 2 --explanations",
            f"{GOOD_1} Explanation: Heat.\n\n{BAD_1} Explanation: Alike.\n\n",
        ),
        ("--max-source-length 45", f"{DEFINITION}{GOOD_1}\n{GOOD_2}\n"),
        ("--max-source-length 44", f"{DEFINITION}{GOOD_1}\n"),
        ("--max-source-length 21", DEFINITION),
        ("--max-source-length 17", "Definition: Name the.\n\n"),
        ("--max-source-length 3", ""),
    ],
)
def test_super_ni_source(tasks, flags, start):
    assert _super_ni(f"--eval-instances 1 {flags}") == [
        {"source": start + ENDING, "target": ["one", "two"], "task_name": "test_task", "category": "word_semantics"}
    ]


def test_super_ni_stops_each_kind_at_its_first_long_example(tasks):
    examples = [{"input": "long " * 50, "output": "short"}, {"input": "hot", "output": "cold"}]
    _task("test_task", **{"Positive Examples": examples})
    assert _super_ni("--negatives 1 --max-source-length 60")[0]["source"] == f"{DEFINITION}{BAD_1}\n{ENDING}"


def test_super_ni_counts_instances_that_cannot_fit(tasks, capsys):
    _super_ni("--max-source-length 3 --eval-instances 2")
    assert (
        "unseen: 2 instances exceed the maximum length by themselves, and are not truncated.\n"
        in capsys.readouterr().out
    )


def test_super_ni_counts_with_the_tokenizer(tasks):
    transformers = pytest.importorskip("transformers")
    transformers.ByT5Tokenizer().save_pretrained("bytes")  # a token per byte, and the EOS token
    source = "Definition: Name the opposite.\n\n" + ENDING
    assert _super_ni(f"--tokenizer bytes --max-source-length {len(source) + 1}")[0]["source"] == source
    assert _super_ni(f"--tokenizer bytes --max-source-length {len(source)}")[0]["source"] != source


def test_super_ni_mixed_draws_five_encodings(tasks):
    good = f"{GOOD_1}\n{GOOD_2}\n"
    explained = f"{GOOD_1} Explanation: Heat.\n\n{GOOD_2} Explanation: Height.\n\n"
    starts = {row["source"].split("Now complete")[0] for row in _super_ni("--mixed")}
    assert starts == {DEFINITION, good, DEFINITION + good, f"{DEFINITION}{good}{BAD_1}\n", DEFINITION + explained}


def test_super_ni_splits(tasks):
    _task("train_task", inputs=[f"word{n % 30}" for n in range(60)])
    unseen = _super_ni("--train-instances 20 --eval-instances 5")
    train, seen = _rows("out/train.jsonl"), _rows("out/seen.jsonl")
    assert [row["source"].split("Input: ")[-1] for row in unseen] == [f"word{n}.\nOutput: " for n in range(5)]
    assert (len(train), len(seen)) == (20, 5)
    assert not {row["source"] for row in train} & {row["source"] for row in seen}
    assert {row["target"] for row in train} == {"one", "two"}
    assert all(row["target"] == ["one", "two"] and row["task_name"] == "train_task" for row in seen)
    assert not Path("out/dev.jsonl").exists()
    _task("dev_task")
    _put("splits/dev_tasks.txt", "dev_task")
    assert [row["task_name"] for row in _super_ni("--eval-instances 2", "dev")] == ["dev_task"] * 2


def test_super_ni_is_seeded(tasks):
    subprocess.run([sys.executable, SCRIPT, *SUPER_NI.split(), "--mixed"], check=True, capture_output=True)
    first = _rows("out/train.jsonl")
    assert _super_ni("--mixed", "train") == first
    assert [row["target"] for row in _super_ni("", "train")] == [row["target"] for row in first]
    assert _super_ni("--mixed --seed 1", "train") != first


def test_super_ni_refuses_bad_lists_and_writes_nothing(tasks, capsys):
    _task("test_task", Instances=[{"input": "a", "output": []}])
    message = "tasks/test_task.json: instance 1: 'output' should hold one or more strings, found []"
    assert _refusal(SUPER_NI, capsys) == message
    _put("splits/test_tasks.txt", "test_task\nabsent")
    assert _refusal(SUPER_NI, capsys) == "splits/test_tasks.txt, line 2: there is no task file tasks/absent.json"
    _put("splits/test_tasks.txt", "train_task")
    message = "splits/test_tasks.txt, line 1: train_task is also a training task; keep it in one list"
    assert _refusal(SUPER_NI, capsys) == message
    assert not Path("out").exists()


# ---- Files ----


def test_marks_line_ends_blank_lines_and_several_inputs():
    _put("a", f"\ufeff{SUM}\r\n\r\n" + SUM.replace("加", "\u2028") + "\r\n")
    _put("b", f"\ufeff\r\n[{SUM}]")
    main(["math23k", "a", "b", "--out", "new/out"])
    assert Path("new/out").read_bytes().decode() == SUM_ROW + SUM_ROW.replace("加", "\u2028") + SUM_ROW


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("math23k", "\n", "in holds no records"),
        ("math23k", f"{SUM}\n\n{{\n", "in, line 3: broken JSON at column 2"),
        ("math23k", f"[\n{SUM}\n{SUM}]", "in: broken JSON at line 3, column 1 (Expecting ',' delimiter)"),
        ("math23k", f'[{SUM}, {{"text": ""}}]', "in, record 2: 'equation' is missing or null; the fields are ['text']"),
        ("math23k", '{"text": 5}', "in, line 1: 'text' should be str, found 5"),
        ("math23k", "5", "in, line 1: expected an object with the field 'text', found 5"),
        ("math23k", r'{"text": "\ud83d", "equation": "1"}', "in, line 1: 'utf-8' codec can't encode"),
        ("ccpm", '{"translation": "", "choices": ["a"], "answer": -1}', "in, line 1: the answer -1 is not one of [0]"),
        ("c3", "[[]]", "in, record 1: expected [passage parts, questions, ...], found []"),
        ("adgen", '{"feature": ["ab"]}', "in, line 1: 'feature' should hold [key, value] pairs, found ['ab']"),
        ("piqa", SUM, "in-labels.lst, line 1: expected 0 or 1, found '2'"),
        ("piqa", f"{SUM}\n{SUM}", "in-labels.lst has 1 labels, but in has 2 records"),
    ],
)
def test_bad_input_is_named_and_the_old_output_survives(command, text, message, capsys):
    _put("in", text)
    _put("in-labels.lst", "2")
    _put("out", "old")
    assert _refusal(f"{command} in --out out --overwrite", capsys).startswith(message)
    assert Path("out").read_text() == "old"


def test_unreadable_input(capsys):
    assert _refusal("math23k in --out out", capsys) == "in: No such file or directory"
    Path("in").write_bytes(f"{SUM}\n".encode() + SUM.encode("gbk"))
    assert _refusal("math23k in --out out", capsys) == "in, line 2: not UTF-8 text; unpack or convert the file first"


def test_only_overwrite_replaces_an_output_and_nothing_replaces_an_input(capsys):
    _put("in", SUM)
    _put("out", "old")
    command = "math23k in --out out"
    assert _refusal(command, capsys) == "out exists with different content; add --overwrite or choose another --out"
    assert Path("out").read_text() == "old"
    main(f"{command} --overwrite".split())
    main(command.split())
    assert Path("out").read_bytes().decode() == SUM_ROW
    Path("link").symlink_to("in")
    assert _refusal("math23k link --out in --overwrite", capsys) == "in is an input; choose another --out"
    assert _refusal("math23k in --out . --overwrite", capsys) == ". is not a file; choose another --out"


TWICE = '{"text": "a", "equation": "1", "text": "b"}'
SAID_TWICE = "the key 'text' is given twice, as 'a' and 'b'; keep one"


def test_a_key_with_two_values_is_refused_by_every_reader(tasks, capsys):
    _put("in", f"{SUM}\n{TWICE}")
    assert _refusal("math23k in --out new", capsys) == f"in, line 2: {SAID_TWICE}"
    _put("in", f'[{{"unused": {TWICE}}}]')
    assert _refusal("math23k in --out new", capsys) == f"in: {SAID_TWICE}"
    _put("tasks/test_task.json", TWICE)
    assert _refusal(SUPER_NI, capsys) == f"tasks/test_task.json: {SAID_TWICE}"
    _put("in", TWICE.replace('"b"', '"a"'))  # One value twice leaves no doubt.
    main(["math23k", "in", "--out", "new"])
    assert _rows("new") == [{"source": "a", "target": "1"}]


@pytest.mark.parametrize("depth", [600, 100_000])
def test_deep_lists_are_never_taken_for_text(depth, capsys):
    deep = "[" * depth + "]" * depth
    for command, text in [
        ("math23k", f'{{"text": {deep}, "equation": "1"}}'),
        ("adgen", f'{{"title": "a", "feature": [["b", {deep}]], "desc": "c"}}'),
        ("c3", deep),
    ]:
        _put("in", text)
        message = _refusal(f"{command} in --out out", capsys)
        assert message.startswith("in") and message.endswith(("[[[", "nested too deeply")) and len(message) < 150


def test_a_standard_output_that_is_not_utf_8():
    _put("in", SUM)
    words = [sys.executable, SCRIPT, "math23k", "in", "--out", "名\x1b"]
    done = subprocess.run(words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stdout) == (0, b"\\u540d\\x1b: 1 rows written, 0 dropped\n")
    assert Path("名\x1b").read_bytes().decode() == SUM_ROW


def test_an_unknown_argument_is_quoted_as_text(capsys):
    assert _refusal("math23k in --out out --\x1b[2J", capsys) == "unrecognized arguments: --\\x1b[2J"


def test_damaged_bytes_give_rows_or_one_message(capsys):
    rng = random.Random(0)
    whole = b'{"query_id": 1, "query": "a", "doc": [{"sogou_id": 2, "title": "b", "label": 1}]}'
    scraps = [b"", b"[", b"]", b"null", b"NaN", b"1e999", b"9" * 5000, b"\xff", b"\\ud800", b"\x1b", b"\n"]
    damaged = [whole.replace(b"1}", scrap + b"}") for scrap in scraps]
    for place in rng.sample(range(len(whole)), 15):
        damaged.append(whole[:place] + rng.choice(scraps) + whole[place + 1 :])
    for content in damaged:
        Path("in").write_bytes(content)
        try:
            main(["sogou-log", "in", "--out", "out", "--overwrite"])
        except SystemExit as stop:
            message = capsys.readouterr().err
            assert stop.code == 2 and message.startswith("error: in") and message[:-1].isprintable()
        else:
            assert json.loads(Path("out").read_bytes(), parse_constant=pytest.fail)["query_id"] == 1
