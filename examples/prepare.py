"""Turn data sets with a nested layout of their own into the flat JSON Lines rows that the trainers read.

    python examples/prepare.py arc ARC-Easy-Train.jsonl --out data/arc/train.jsonl
    python examples/prepare.py super-ni tasks --splits splits/default --out data/super_ni

docs/prepare.md lists every set, its native layout and the rows that it becomes.
"""

import argparse
import bisect
import filecmp
import json
import os
import random
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Records = Iterator[tuple[str, Any]]  # each with its place, such as "dev.jsonl, line 3"
Fits = Callable[[str], bool]  # is this text within the length limit?

_NUMERALS = "一二三四五六七八九十"
_WORDS = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # a word, a mark, or one Chinese or Japanese character
# Tk-Instruct's five encodings, as (definition, positives, negatives, explanations).
_MIXED = [(True, 0, 0, False), (False, 2, 0, False), (True, 2, 0, False), (True, 2, 2, False), (True, 2, 0, True)]


# ---- Reading ----


class _InputError(Exception):
    """A mistake of the user's, which ends the run with one message and exit status 2."""


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Name the file and the line or record in any complaint about its content."""
    try:
        yield
    except ValueError as error:
        raise _InputError(f"{place}: {error}") from None


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _InputError(f"{path}, line {line}: not UTF-8 text; unpack or convert the file first") from None


def _lines(path: Path) -> list[tuple[str, str]]:
    """(place, line) for each line that isn't blank. splitlines() would also split at U+2028, inside JSON strings."""
    return [(f"{path}, line {n}", line.strip()) for n, line in enumerate(_read(path).split("\n"), 1) if line.strip()]


def _json(path: Path) -> Any:
    with _at(f"{path}: broken JSON"):  # the parser's message gives the line
        return json.loads(_read(path))


def _records(path: Path) -> Records:
    """(place, record) for each record of a JSON array or of JSON Lines."""
    lines = _lines(path)
    if lines and lines[0][1].startswith("["):
        yield from ((f"{path}, record {n}", record) for n, record in enumerate(_json(path), 1))
        return
    for place, line in lines:
        try:
            yield place, json.loads(line)
        except json.JSONDecodeError as error:
            raise _InputError(f"{place}: broken JSON at column {error.colno} ({error.msg})") from None


def _get(record: Any, field: str, *kinds: type, default: Any = None) -> Any:
    """A field of one of these types, by default a string. Only a field with a default may be absent."""
    kinds = kinds or (str,)
    if type(record) is not dict:
        raise ValueError(f"expected an object with the field {field!r}, found {record!r:.60}")
    value = default if record.get(field) is None else record[field]
    if value is None:
        raise ValueError(f"{field!r} is missing or null; the fields are {list(record)}")
    if type(value) not in kinds:
        raise ValueError(f"{field!r} should be {' or '.join(kind.__name__ for kind in kinds)}, found {value!r:.60}")
    return value


def _texts(record: Any, field: str, optional: bool = False) -> list[str]:
    """A field that holds a string or a list of strings, as a list."""
    value = _get(record, field, str, list, default=[] if optional else None)
    texts = [value] if isinstance(value, str) else value
    if not (texts or optional) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{field!r} should hold one or more strings, found {value!r:.60}")
    return texts


def _length_check(name: str | None, limit: int) -> Fits:
    if name is None:
        print(f"No --tokenizer: the length limit of {limit} counts words, marks and Chinese characters.")
        return lambda text: len(_WORDS.findall(text)) <= limit
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
    except (ImportError, OSError, ValueError) as error:
        raise _InputError(f"--tokenizer {name}: {' '.join(str(error).split())}") from None
    return lambda text: len(tokenizer.encode(text, verbose=False)) <= limit


# ---- One function per set: a native record in, its rows out. None stands for a dropped row. ----


def _options(marks: str, choices: list[str], answer: object, keys: Iterable[object]) -> tuple[dict[str, str], str]:
    """({mark: choice}, the answer's mark). `keys` are the set's own names for the choices, `answer` among them."""
    keys = list(keys)
    if len(keys) != len(choices) or len(choices) > len(marks):
        raise ValueError(f"{len(choices)} choices with {len(keys)} labels; expected one each, at most {len(marks)}")
    if answer not in keys:
        raise ValueError(f"the answer {answer!r} is not one of {keys}")
    return dict(zip(marks, choices, strict=False)), marks[keys.index(answer)]


def _lettered(question: str, choices: list[str], answer: object, keys: Iterable[object]) -> Row:
    options, letter = _options(string.ascii_uppercase, choices, answer, keys)
    text = question + "".join(f"\n{mark}. {choice}" for mark, choice in options.items())
    return {"instruction": "Answer with the letter of the best option.", "input": text, "output": letter}


def _numbered(question: str, passage: str, choices: list[str], answer: object, keys: Iterable[object]) -> Row:
    options, numeral = _options(_NUMERALS, choices, answer, keys)
    listed = "".join(f"{mark}、{choice}；" for mark, choice in options.items())
    return {"source": f"{question}选项：{listed}文章：{passage}", "target": numeral}


def self_instruct(record: Any) -> Iterator[Row]:
    """Self-Instruct's seed tasks and user-oriented instructions."""
    for instance in _get(record, "instances", list):
        row = {"instruction": _get(record, "instruction"), "input": _get(instance, "input", default="")}
        row["output"] = _get(instance, "output")
        if "motivation_app" in record:
            row["category"] = _get(record, "motivation_app")
        yield row


def arc(record: Any) -> Iterator[Row]:
    """ARC science questions, in AI2's layout or the Hub's."""
    question = _get(record, "question", str, dict)
    if isinstance(question, dict):
        question, choices = _get(question, "stem"), _get(question, "choices", list)
        texts, labels = [_get(choice, "text") for choice in choices], [_get(choice, "label") for choice in choices]
    else:
        choices = _get(record, "choices", dict)
        texts, labels = _texts(choices, "text"), _texts(choices, "label")
    yield _lettered(question, texts, _get(record, "answerKey"), labels)


def piqa(record: Any) -> Iterator[Row]:
    """PIQA goals and solutions, with their labels file."""
    yield _lettered(_get(record, "goal"), [_get(record, "sol1"), _get(record, "sol2")], record["label"], "01")


def _labelled(path: Path, labels_path: Path) -> Records:
    records, labels = list(_records(path)), _lines(labels_path)
    if len(records) != len(labels):
        raise _InputError(f"{labels_path} has {len(labels)} labels, but {path} has {len(records)} records")
    for (place, record), (label_place, label) in zip(records, labels, strict=True):
        if label not in ("0", "1"):
            raise _InputError(f"{label_place}: expected 0 or 1, found {label!r:.60}")
        yield place, {**record, "label": label} if isinstance(record, dict) else record


def c3(record: Any) -> Iterator[Row]:
    """C3 reading comprehension."""
    if not isinstance(record, list) or len(record) < 2:
        raise ValueError(f"expected [passage parts, questions, ...], found {record!r:.60}")
    parts = {"passage": record[0], "questions": record[1]}
    passage = " ".join(_texts(parts, "passage"))
    for item in _get(parts, "questions", list):
        choices = _texts(item, "choice")
        yield _numbered(f"问题：{_get(item, 'question')}", passage, choices, _get(item, "answer"), choices)


def ccpm(record: Any) -> Iterator[Row]:
    """CCPM: match a modern translation to its line of classical poetry."""
    choices = _texts(record, "choices")
    yield _numbered("", _get(record, "translation"), choices, _get(record, "answer", int), range(len(choices)))


def math23k(record: Any) -> Iterator[Row]:
    """Math23K word problems."""
    yield {"source": _get(record, "text"), "target": re.sub(r"^\s*[xX]\s*=\s*", "", _get(record, "equation"))}


def adgen(record: Any) -> Iterator[Row]:
    """AdGen: advertising text from a product's features."""
    pairs = _get(record, "feature", list)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError(f"'feature' should hold [key, value] pairs, found {pairs!r:.60}")
    tags = "，".join(_texts(record, "tags", optional=True))
    groups = [_get(record, "title"), tags, "，".join(f"{key}：{value}" for key, value in pairs)]
    yield {"source": "".join(f"{group}；" for group in groups if group), "target": _get(record, "desc")}


def kdconv(record: Any) -> Iterator[Row]:
    """KdConv dialogues: the native files, or CPM-2's history/kg/response lines."""

    def row(history: list[str], facts: list[str], response: str) -> Row:
        return {"source": f"历史：{' '.join(history)} 图谱：{'；'.join(facts)}", "target": response}

    if isinstance(record, dict) and "messages" not in record:
        yield row(_texts(record, "history"), _texts(record, "kg", optional=True), _get(record, "response"))
        return
    turns = _get(record, "messages", list)
    said = [_get(turn, "message") for turn in turns]
    for n in range(1, len(turns)):  # the opening turn answers nothing
        triples = _get(turns[n], "attrs", list, default=[])
        facts = ["，".join(_get(triple, part) for part in ("name", "attrname", "attrvalue")) for triple in triples]
        yield row(said[:n], facts, said[n])


def sogou_log(record: Any, fits: Fits) -> Iterator[Row | None]:
    """Sogou-Log: pairs of titles to train on, or each query's candidates to rank."""

    def text(holder: Any, field: str) -> str:
        return str(_get(holder, field)).replace("\u3000", " ")

    query = text(record, "query")
    if "doc" in record:  # none is dropped, since that would change the scores
        for doc in _get(record, "doc", list):
            row = {"query_id": _get(record, "query_id", str, int), "query": query}
            row |= {"document_id": _get(doc, "sogou_id", str, int), "document": text(doc, "title")}
            yield row | ({"label": _get(doc, "label", int, float)} if "label" in doc else {})
        return
    pos, neg = text(record, "pos_doc"), text(record, "neg_doc")
    garbled = "\ufffd" in query or "锟斤拷" in query
    usable = pos != neg and not garbled and all(fits(f"查询：{query}标题：{title}") for title in (pos, neg))
    yield {"query": query, "pos": pos, "neg": neg} if usable else None


# ---- Super-NaturalInstructions (Wang et al., 2204.07705) ----


def _sentence(text: str) -> str:
    text = text.strip()
    return text if text.endswith(tuple(string.punctuation)) else text + "."


def _example(kind: str, number: int, example: Any, explain: bool) -> str:
    text = f" {kind} Example {number} -\nInput: {_sentence(_get(example, 'input'))}\n"
    text += f" Output: {_sentence(_get(example, 'output'))}\n"
    if explain:
        text += f" Explanation: {_sentence(_get(example, 'explanation'))}\n"
    return text + "\n"


def _source(task: Any, title: str, instance: str, encoding: tuple[bool, int, int, bool], fits: Fits) -> str:
    """The prompt for one instance. To fit, examples go first, then the definition's end; the instance stays whole."""
    define, positives, negatives, explain = encoding
    definition = _texts(task, "Definition")[0] if define else ""
    ending = f"Now complete the following example -\nInput: {_sentence(instance)}\nOutput: "

    def source(definition: str, examples: str = "") -> str:
        return title + (f"Definition: {_sentence(definition)}\n\n" if definition else "") + examples + ending

    if not fits(source(definition)):
        ends = [word.end() for word in _WORDS.finditer(definition)]
        kept = bisect.bisect_left(ends, True, key=lambda end: not fits(source(definition[:end])))
        return source(definition[: ends[kept - 1]] if kept else "")
    examples = ""
    for kind, count in (("Positive", positives), ("Negative", negatives)):
        for number, example in enumerate(_get(task, f"{kind} Examples", list)[:count] if count else [], 1):
            more = examples + _example(kind, number, example, explain)
            if not fits(source(definition, more)):
                break
            examples = more
    return source(definition, examples)


def _instances(path: Path, task: Any, split: str, args: argparse.Namespace) -> list[tuple[int, str, list[str]]]:
    """(number, input, references) for the task's instances that belong to the split."""
    instances = []
    for number, instance in enumerate(_get(task, "Instances", list), 1):
        with _at(f"{path}, instance {number}"):
            instances.append((number, _get(instance, "input"), _texts(instance, "output")))
    if split in ("unseen", "dev"):
        return instances[: args.eval_instances]
    random.Random(f"{args.seed} {path.stem}").shuffle(instances)
    if split == "train":
        return instances[: args.train_instances]
    trained = {text for _, text, _ in instances[: args.train_instances]}  # by text, since a task may repeat an input
    return [instance for instance in instances if instance[1] not in trained][: args.eval_instances]


def super_ni(paths: list[Path], split: str, args: argparse.Namespace, fits: Fits) -> Iterator[bytes]:
    """Super-NaturalInstructions: train, seen, unseen and dev files from task files and split lists."""
    chosen = (args.definition, args.positives, args.negatives, args.explanations)
    too_long = 0
    for path in paths:
        task, title = _json(path), f"{path.stem}. " if args.task_name else ""
        with _at(str(path)):
            category = _texts(task, "Categories")[0].lower().replace(" ", "_")
            for number, text, references in _instances(path, task, split, args):
                # Each instance has its own random numbers, so no limit or encoding changes its reference.
                rng = random.Random(f"{args.seed} {path.stem} {number}")
                target = rng.choice(references) if split == "train" else references
                source = _source(task, title, text, rng.choice(_MIXED) if args.mixed else chosen, fits)
                too_long += not fits(source)
                yield _encode({"source": source, "target": target, "task_name": path.stem, "category": category})
    if too_long:
        print(f"{split}: {too_long} instances exceed the length limit by themselves; kept whole.")


def _task_paths(folder: Path, listing: Path, training: Iterable[Path] = ()) -> list[Path]:
    places = {folder / f"{name}.json": place for place, name in _lines(listing)}
    for path, place in places.items():
        if not path.is_file():
            raise _InputError(f"{place}: there is no task file {path}")
        if path in training:
            raise _InputError(f"{place}: {path.stem} is also a training task; keep it in one list")
    return list(places)


# ---- Writing, and the command line ----


def _encode(row: Row) -> bytes:
    return (json.dumps(row, ensure_ascii=False) + "\n").encode()


def _write(outputs: Mapping[Path, Iterator[bytes | None]], inputs: list[Path], overwrite: bool) -> None:
    """Write every file under a temporary name, and rename them only once all are complete and allowed."""
    for path in outputs:
        if path.exists() and (not path.is_file() or any(path.samefile(source) for source in inputs)):
            raise _InputError(f"{path} is {'an input' if path.is_file() else 'not a file'}; choose another --out")
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in outputs}
    report = []
    try:
        for path, lines in outputs.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            written = dropped = 0
            with drafts[path].open("wb") as file:
                for line in lines:
                    if line is None:
                        dropped += 1
                    else:
                        file.write(line)
                        written += 1
            if path.exists() and not overwrite and not filecmp.cmp(path, drafts[path], shallow=False):
                raise _InputError(f"{path} exists with different content; add --overwrite or choose another --out")
            report.append(f"{path}: {written} rows written, {dropped} dropped")
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()
    print("\n".join(report))


def _convert(convert: Callable[[Any], Iterable[Row | None]], files: dict[Path, Records]) -> Iterator[bytes | None]:
    for path, records in files.items():
        place = None
        for place, record in records:
            with _at(place):
                yield from (None if row is None else _encode(row) for row in convert(record))
        if place is None:
            raise _InputError(f"{path} holds no records")


def _prepare_file(args: argparse.Namespace) -> None:
    convert = args.convert
    labels: list[Path] = []
    files = {path: _records(path) for path in args.inputs}
    if convert is piqa:
        labels = args.labels or [path.parent / f"{path.stem}-labels.lst" for path in args.inputs]
        if len(labels) != len(args.inputs):
            raise _InputError(f"--labels names {len(labels)} files for {len(args.inputs)} inputs; give one for each")
        files = {path: _labelled(path, label) for path, label in zip(args.inputs, labels, strict=True)}
    if convert is sogou_log:
        convert = partial(sogou_log, fits=_length_check(args.tokenizer, args.max_source_length))
    _write({args.out: _convert(convert, files)}, args.inputs + labels, args.overwrite)


def _prepare_super_ni(args: argparse.Namespace) -> None:
    train = _task_paths(args.tasks, args.splits / "train_tasks.txt")
    splits = {"train": train, "seen": train, "unseen": _task_paths(args.tasks, args.splits / "test_tasks.txt", train)}
    if (args.splits / "dev_tasks.txt").exists():
        splits["dev"] = _task_paths(args.tasks, args.splits / "dev_tasks.txt", train)
    fits = _length_check(args.tokenizer, args.max_source_length)
    outputs = {args.out / f"{split}.jsonl": super_ni(paths, split, args, fits) for split, paths in splits.items()}
    _write(outputs, [*args.tasks.glob("*.json"), *args.splits.glob("*_tasks.txt")], args.overwrite)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sets = parser.add_subparsers(metavar="SET", required=True)
    for convert in (super_ni, self_instruct, arc, piqa, c3, ccpm, math23k, adgen, kdconv, sogou_log):
        command = sets.add_parser(convert.__name__.replace("_", "-"), help=convert.__doc__, description=convert.__doc__)
        command.set_defaults(convert=convert, run=_prepare_super_ni if convert is super_ni else _prepare_file)
        add = command.add_argument
        if convert is super_ni:
            add("tasks", type=Path, metavar="TASKS_DIR", help="one JSON file per task")
            add("--splits", type=Path, required=True, help="folder with train_tasks.txt and test_tasks.txt")
            add("--out", type=Path, required=True, metavar="DIR", help="folder to write the splits into")
            add("--task-name", action="store_true", help="begin with the task's name")
            add("--definition", action=argparse.BooleanOptionalAction, default=True, help="show the definition (on)")
            add("--positives", type=_count, default=2, help="positive examples (2)")
            add("--negatives", type=_count, default=0, help="negative examples (0)")
            add("--explanations", action="store_true", help="explain each example")
            add("--mixed", action="store_true", help="instead of the last four, draw one of Tk-Instruct's encodings")
            add("--train-instances", type=_count, default=100, help="per task, to train on (100)")
            add("--eval-instances", type=_count, default=100, help="per task, to score (100)")
            add("--seed", type=int, default=0, help="picks training instances, references and encodings (0)")
        else:
            add("inputs", type=Path, nargs="+", metavar="INPUT", help="a JSON array or JSON Lines")
            add("--out", type=Path, required=True, metavar="FILE", help="JSON Lines file to write")
        if convert is piqa:
            add("--labels", type=Path, nargs="+", help="one file per input (NAME-labels.lst beside NAME.jsonl)")
        if convert in (super_ni, sogou_log):
            limit = 1024 if convert is super_ni else 150
            add("--max-source-length", type=_count, default=limit, help=f"in tokens of --tokenizer ({limit})")
            add("--tokenizer", help="Hub name or folder; without one, words and marks count as tokens")
        add("--overwrite", action="store_true", help="replace an output that has different content")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        args.run(args)
    except _InputError as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: {error.filename or args.out}: {error.strerror}\n")


if __name__ == "__main__":
    main()
