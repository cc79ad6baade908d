"""Does distillation work? Train a tiny teacher from nothing, and compare the methods on a tinier student.

    python examples/lab.py                                                # on a small grammar, with no download
    python examples/lab.py --train devset.csv testset_w_refs.csv --out runs/e2e

The teacher learns from all the rows, and the student from a few, by SFT. Every other method goes on from that student,
on the same few rows. Each run has a folder under --out, so the same command resumes, and another --methods adds runs.
"""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for common
sys.path.insert(0, str(Path(__file__).resolve().parent))  # for _lab

from _lab import exposure, grammar, models, rows, table
from _lab.running import run, score

import common

Grid = Iterable[tuple[int, float]]  # of steps and rates
PROMPT = "--prompt-init {text} --prompt-lr 3e-4"
FIRST, SECOND = "{out}/first-teacher/final", "{out}/second-teacher/final"  # Each knows one half of the prompts.
BOTH = f"--teacher first={FIRST} second={SECOND} --teacher-column half --train {{out}}/rows/halves.jsonl"

# A method is a script and its flags.
METHODS = {
    "more-sft": ("sft.py", ""),
    "kd": ("kd.py", "--loss forward_kl"),
    "reverse-kl": ("kd.py", "--loss reverse_kl"),
    "bild": ("kd.py", "--loss bild --prompt-kl-weight 1"),
    "seqkd": ("kd.py", "--seqkd --temperature 1"),
    "gkd": ("kd.py", "--loss jsd --on-policy 1"),
    "on-policy": ("kd.py", "--loss reverse_kl --on-policy 1"),
    "all-prompts": ("kd.py", "--loss reverse_kl --on-policy 1 --train-limit 1e9"),
    "promptkd": ("promptkd.py", PROMPT),
    "minillm": ("examples/forks/minillm.py", ""),
    "distillm": ("examples/forks/distillm.py", "--buffer-size 256"),
    "distillm2": ("examples/forks/distillm.py", "--method distillm2 --temperature 1"),
    "stored": ("examples/forks/stored_kd.py", "--store {students}/store"),
    "cross-tokenizer": ("examples/forks/cross_tokenizer.py", "--on-policy 1"),
    "cross-top-k": ("examples/forks/cross_tokenizer.py", "--on-policy 1 --top-k 20 --top-p 0.95"),
    "cross-labelled": ("examples/forks/cross_tokenizer.py", ""),
    "cross-teacher": ("examples/forks/cross_tokenizer.py", "--teacher-answers --temperature 1"),
    "two-teachers": ("examples/forks/opd.py", BOTH),
    "first-only": ("examples/forks/opd.py", f"--teacher {FIRST}"),
    "second-only": ("examples/forks/opd.py", f"--teacher {SECOND}"),
    "two-in-groups": ("examples/forks/opd.py", BOTH + " --group-size 4"),
    "two-with-reward": ("examples/forks/opd.py", BOTH + " --reward-weight 1 --answer text"),
    # PromptKD with one thing changed. With no prompt at all, it is on-policy.
    "no-anchor": ("promptkd.py", PROMPT + " --base-coef 0"),
    "long-prompt": ("promptkd.py", PROMPT + " --prompt-length 20"),
    "random-prompt": ("promptkd.py", PROMPT + " --prompt-init random"),
    "fast-prompt": ("promptkd.py", PROMPT + " --prompt-lr 1e-2"),
    "plain-teacher": ("promptkd.py", PROMPT + " --teacher {out}/plain-teacher/final"),
}


@dataclass(kw_only=True)
class Args:
    train: tuple[str, ...] = common.flag((), "rows of prompt and completion, or E2E's CSV (default: the grammar's)")
    test: tuple[str, ...] = common.flag((), "the same (default: prompts held out of --train)")
    out: str = common.flag("runs/lab", "the folder of the rows, the runs, the table and the pictures")
    labelled: int = common.flag(60, "how many rows the students train on", low=1)
    methods: tuple[str, ...] = common.flag(("kd", "reverse-kl", "on-policy", "promptkd"), f"of {', '.join(METHODS)}")
    steps: int = common.flag(300, "of each method", low=2)
    rates: tuple[float, ...] = common.flag((0.01,), "learning rates; each method takes its best on the dev rows")
    sft_rates: tuple[float, ...] = common.flag((0.01,), "the same for SFT, which also tries 1/2, 1 and 2 times --steps")
    exposure_bias: bool = common.flag(False, "add a table of it, for each method's first student")
    vocabulary: int = common.flag(0, "size of a tokenizer of the students' own; 0 is the teacher's")
    seeds: int = common.flag(1, "how many students each method trains", low=1)


class Lab:
    def __init__(self, args: Args) -> None:
        self.args = args
        self.out = Path(args.out)
        self.rows = self.out / "rows"
        self.metric = "rougeL" if args.train else "accuracy"
        train = rows.read_answers(args.train) if args.train else grammar.make_answers()
        pairs = rows.write_rows(self.rows, train, rows.read_answers(args.test), most=None if args.train else 6)
        self.text = pairs[0][1]  # for PromptKD's soft prompt to start from
        self.students = self.out / f"{args.labelled}-rows"
        self.untrained = self.out / "untrained"
        models.make_teacher(self.untrained, pairs)
        if args.vocabulary:
            self.students = self.out / f"{args.labelled}-rows-{args.vocabulary}-tokens"
            self.untrained = self.out / f"untrained-{args.vocabulary}-tokens"
        models.make_students(self.untrained, pairs, args.seeds, args.vocabulary or models.VOCABULARY)

    def teacher(self) -> Path:
        """Four epochs on all the rows, and a fifth with stray words before the prompts."""
        print("Training the teacher.", flush=True)
        both = ["--dev", self.rows / "dev.jsonl", "--batch-size 32 --best-metric loss"]
        first = ["--model", self.out / "untrained/teacher", "--train", self.rows / "all.jsonl", "--epochs 4 --lr 3e-3"]
        plain = run("sft.py", self.out / "plain-teacher", *both, *first)
        second = ["--model", plain / "final", "--train", self.rows / "stray.jsonl", "--epochs 1 --lr 1e-3"]
        return run("sft.py", self.out / "teacher", *both, *second)

    def half_teacher(self, half: str) -> Path:
        """Eight epochs on one half of the rows, which is as many steps as the teacher's first four."""
        flags = ["--model", self.out / "untrained/teacher", "--train", self.rows / f"{half}.jsonl"]
        flags += ["--epochs 8 --lr 3e-3 --batch-size 32 --eval-every 0"]
        return run("sft.py", self.out / f"{half}-teacher", *flags)

    def train(self, name: str, start: Path, steps: int, rate: float, seed: int) -> Path:
        script, flags = METHODS["more-sft" if name == "sft" else name]
        words: list[object] = ["--model", start]
        if script != "sft.py":
            words = ["--student", start, "--teacher", self.out / "teacher/final"]
        words += ["--train", self.rows / "all.jsonl", "--train-limit", self.args.labelled]
        words += ["--test", self.rows / "test.jsonl"]  # so that report.py can read the run
        words += [f"--steps {steps} --lr {rate} --seed {seed} --batch-size 16 --eval-every 0 --no-baselines"]
        fields = {"text": self.text, "out": self.out, "students": self.students}
        words += [flags.format_map({field: shlex.quote(str(value)) for field, value in fields.items()})]
        return run(script, self.students / f"{name}-{steps}-steps-lr-{rate:g}-seed{seed}", *words)

    def tune(self, name: str, starts: list[Path], grid: Grid) -> list[Path]:
        """Choose the length and the rate by the first seed's greedy dev score. Returns every seed's run with those."""
        dev = {}
        for steps, rate in grid:
            trained = self.train(name, starts[0], steps, rate, seed=0)
            dev[steps, rate] = score(trained, self.rows / "dev.jsonl", 0).means[self.metric]
            print(f"{name}, {steps} steps at {rate:g}: dev {self.metric} {dev[steps, rate]:.1f}", flush=True)
        steps, rate = max(dev, key=dev.__getitem__)
        return [self.train(name, start, steps, rate, seed) for seed, start in enumerate(starts)]


def draw(runs: dict[str, Path], test: Path, metric: str, folder: Path) -> None:
    if not find_spec("matplotlib"):
        print("For the pictures, pip install matplotlib and run this again.")
        return
    from _lab import pictures

    pictures.quality_and_diversity(runs, test, metric, folder / "temperature.png")
    if "kd" in runs and "reverse-kl" in runs:
        pictures.cover_or_seek(runs, test, folder / "cover_or_seek.png")
    print(f"The table and the pictures are in {folder}.")


def main(args: Args) -> None:
    unknown = [name for name in args.methods if name not in METHODS]
    if unknown:
        raise common.Mistake(f"--methods has {unknown[0]}; choose from {', '.join(METHODS)}")
    lab = Lab(args)
    runs = {"teacher": [lab.teacher()]}
    if any(FIRST in METHODS[name][1] or SECOND in METHODS[name][1] for name in args.methods):
        runs |= {f"{half}-teacher": [lab.half_teacher(half)] for half in ("first", "second")}

    # SFT on few rows is easy to undertrain or to overtrain, so its length is tuned as well as its rate.
    untrained = [lab.untrained / f"student-seed{seed}" for seed in range(args.seeds)]
    lengths = [args.steps // 2, args.steps, args.steps * 2]
    runs["sft"] = lab.tune("sft", untrained, product(lengths, args.sft_rates))
    starts = [trained / "final" for trained in runs["sft"]]
    for name in args.methods:
        runs[name] = lab.tune(name, starts, product([args.steps], args.rates))

    test = lab.rows / "test.jsonl"
    text = table.make_table(runs, "sft", test, lab.metric)
    first = {name: seeds[0] for name, seeds in runs.items()}
    if args.exposure_bias:
        students = {name: trained for name, trained in first.items() if name == "sft" or name in METHODS}
        text += "\n" + exposure.make_table(students, first["teacher"], test)
    (lab.students / "table.md").write_text(text, encoding="utf-8")
    print(f"\nEach student trained on the same {args.labelled} rows, unless its method is all-prompts.\n\n{text}")
    draw(first, test, lab.metric, lab.students)


if __name__ == "__main__":
    common.launch(main, Args)
