"""One of our scripts, run through its command line on the rows that the peers get."""

import importlib
import json
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from parts import Parts
from transformers import AutoTokenizer
from workload import PRECISION, SIMULATOR, WARM_UP_STEPS, Meter, flags, rows

PASSED_ON = ("tokenizer", "batch_size", "max_prompt_length", "max_new_tokens", "seed")


class Measured(Exception):
    """Ends the run, since saving it would only take time."""


def command_line(args, folder):
    pair = ["--teacher", args.teacher, "--student", args.student, "--no-baselines"]
    source = f"{folder}/rows.jsonl"
    words = {
        "promptkd": pair,
        "kd": [*pair, "--on-policy=1", "--loss=reverse_kl"],
        "word-kd": [*pair, "--loss=jsd"],
        "sft": ["--model", args.student],
        "scoring": ["--model", args.student, "--dev", source, f"--eval-limit={args.batch_size}", "--temperature=1"],
    }[args.job]
    words += [f"--{name.replace('_', '-')}={getattr(args, name)}" for name in PASSED_ON]
    words += [f"--steps={args.steps + 1}"]  # PromptKD's last step has no anchor, and would flatter us.
    words += [f"--dtype={PRECISION}", "--lr=1e-12", f"--eval-every={int(args.job == 'scoring')}", "--save-every=0"]
    return [*words, "--train", source, "--out", f"{folder}/run", "--no-shuffle"]


def count_cache_slots(script):
    """A slot holds one token's keys and values in one layer. The simulated kernel tells how many it reads."""
    flash = sys.modules["simulated_cuda.flash"]
    find_rows, sample = flash._rows, script.sample

    def counted_rows(x, offsets, longest, used=None):
        if used is not None:
            SIMULATOR.counts["slots_read"] += int(used.sum())
        return find_rows(x, offsets, longest, used)

    def counted_sample(model, examples, *rest):
        answers = sample(model, examples, *rest)
        kinds = getattr(model.config, "layer_types", None) or []
        layers = model.config.num_hidden_layers - kinds.count("linear_attention")
        for example, answer in zip(examples, answers, strict=True):
            filled = sum(len(example.prompt) + taken for taken in range(1, len(answer)))
            SIMULATOR.counts["slots_filled"] += filled * layers
        return answers

    flash._rows, script.sample = counted_rows, counted_sample


def main() -> None:
    parser = flags(f"{__doc__} Other flags go to the script.")
    parser.add_argument("job", choices=["promptkd", "kd", "word-kd", "sft", "scoring"])
    args, others = parser.parse_known_args()
    sys.path.insert(0, args.code)
    script = importlib.import_module({"scoring": "sft", "word-kd": "kd"}.get(args.job, args.job))
    common = script.common
    if SIMULATOR:
        count_cache_slots(script)
    meter, tokens, parts = Meter(), [], Parts(script)

    def end_step(count):
        meter.end_step()
        tokens.append(count)
        if len(tokens) == WARM_UP_STEPS:
            parts.clear()
        if len(tokens) == args.steps:
            raise Measured

    def log(run, step, metrics, log=common.Run.log):
        log(run, step, metrics)
        if args.job == "scoring":
            meter.restart()
        else:
            end_step(metrics["tokens"])

    def report_dev(run, step, scores, predictions, *_):
        end_step(sum(len(prediction.shown["prediction"].split()) + 1 for prediction in predictions))

    with tempfile.TemporaryDirectory() as folder:
        found = rows(
            args, AutoTokenizer.from_pretrained(args.tokenizer), answers=args.job in ("word-kd", "sft", "scoring")
        )
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found))
        sys.argv[1:] = command_line(args, folder) + others
        hooks = mock.patch.multiple(common.Run, log=log, report_dev=report_dev)
        with hooks, redirect_stdout(sys.stderr), suppress(Measured):
            common.launch(script.main, script.Args)
    figures = meter.figures(f"{script.__name__}.py" + " --compile" * ("--compile" in others), tokens)
    print(json.dumps(figures | parts.shares(sum(meter.seconds[WARM_UP_STEPS:]))))


if __name__ == "__main__":
    main()
