"""Where a PromptKD step's time goes, and how far it is from its floor on this machine.

    python tests/bench/step.py --train dolly.jsonl.gz [--workload gpu]

The floor is the step's matrix products at the rate of one large product, plus the student's weights read once for each
decoded position at the rate of one large sum. Attention, softmax, norms and the optimizers count as free.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from run import WORKLOADS, model
from workload import DEVICE, DTYPE, PRECISION, WARM_UP_STEPS, prompts

sys.path.insert(0, str(Path(__file__).parents[2]))
import common
import promptkd
from _common.model.forward import layers

PARTS = {
    "Sampling": (promptkd, "sample"),
    "Forward passes, up to the head": (common.Model, "__call__"),
    "The head and the KL terms, both ways": (common, "chunked"),
    "Backward passes": (torch.Tensor, "backward"),
    "Optimizers": (promptkd, "update"),
}


def now() -> float:
    torch.ones(1, device=DEVICE).item()  # waits for the device
    return time.perf_counter()


def timed(function, name, seconds):
    def wrapper(*args, **options):
        start, result = now(), function(*args, **options)
        seconds[name] += now() - start
        return result

    return wrapper


def machine_rates() -> tuple[float, float]:
    """Operations and bytes a second, each the best of ten tries."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, vector = torch.randn(size, size, dtype=DTYPE, device=DEVICE), torch.ones(2**28, dtype=DTYPE, device=DEVICE)
    tries = [Counter() for _ in range(10)]
    for seconds in tries:
        timed(torch.mm, "product", seconds)(matrix, matrix)
        timed(torch.sum, "sum", seconds)(vector)
    return 2 * size**3 / min(x["product"] for x in tries), vector.nbytes / min(x["sum"] for x in tries)


def matrix_weights(loaded: common.Model) -> tuple[int, int]:
    """How many weights a token meets in the layers, and how many in the head."""
    in_layers = (weight for layer in layers(loaded._net.hf) for weight in layer.parameters())
    return sum(weight.numel() for weight in in_layers), loaded._net.hf.get_output_embeddings().weight.numel()


def least_work(student, teacher, examples, answers, soft_tokens) -> Counter:
    """The step's operations and bytes, with every beginning that rows share computed once."""

    def different_tokens(rows):
        return len({tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)})

    read = different_tokens([example.prompt + answer[:-1] for example, answer in zip(examples, answers, strict=True)])
    scored = sum(map(len, answers))
    (s_layers, s_head), (t_layers, t_head) = matrix_weights(student), matrix_weights(teacher)
    prefill = s_layers * different_tokens([example.prompt for example in examples])
    students = 4 * (s_layers * read + s_head * scored)  # forward in phase 2; forward and two products back in phase 3
    teachers = 4 * (t_layers * read + t_head * scored) + 3 * t_layers * soft_tokens  # bare; with P, back, with new P
    decoding = max(map(len, answers)) * (s_layers + s_head) * DTYPE.itemsize
    return Counter(operations=2 * (prefill + students + teachers), bytes=decoding, tokens=scored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", required=True, help="instruction rows, .jsonl or .jsonl.gz")
    parser.add_argument("--workload", choices=WORKLOADS, default="cpu")
    given = parser.parse_args()
    load = WORKLOADS[given.workload]
    sizes = {"batch_size": load.batch_size, "steps": load.steps}
    sizes["max_prompt_length"], sizes["max_new_tokens"] = load.budgets
    args = promptkd.Args(teacher="", student="", lr=1e-12, dropout=0, dtype=PRECISION, **sizes)
    with tempfile.TemporaryDirectory() as folder:
        student = common.Model(model(load, load.student, folder), args)
        teacher = common.Model(model(load, load.teacher, folder), args, trained=False, prefix_length=args.prompt_length)
        common.pair_models(teacher, student)
        student.load()
        teacher.load()
    soft_prompt, scaler = promptkd.initial_prompt(teacher, args), torch.amp.GradScaler(DEVICE.type, enabled=False)
    optimizers = [promptkd.adamw([soft_prompt], args), promptkd.adamw(student.weights.values(), args)]
    texts = prompts(argparse.Namespace(train=given.train, unshared=load.unshared, **sizes), student.tokenizer)

    seconds, work = Counter(), Counter()
    for name, (owner, attribute) in PARTS.items():
        mock.patch.object(owner, attribute, timed(getattr(owner, attribute), name, seconds)).start()
    train_step = timed(promptkd.train_step, "The whole step", seconds)
    for step in range(1, load.steps + 1):
        batch = texts[(step - 1) * load.batch_size : step * load.batch_size]
        examples = [common.Example(student.tokenizer.encode(text), [], place=i) for i, text in enumerate(batch)]
        _, answers = train_step(student, teacher, soft_prompt, optimizers, scaler, examples, step, 10**6, args)
        work += least_work(student, teacher, examples, answers, args.prompt_length)
        if step <= WARM_UP_STEPS:
            seconds.clear()
            work.clear()

    (operation_rate, byte_rate), steps = machine_rates(), load.steps - WARM_UP_STEPS
    products = f"{work['operations'] / steps / 1e12:.2f} TFLOP at {operation_rate / 1e9:,.0f} GFLOP/s"
    reading = f"{work['bytes'] / steps / 1e9:.0f} GB at {byte_rate / 1e9:,.0f} GB/s"
    seconds[f"The floor: {products}, and {reading}"] = work["operations"] / operation_rate + work["bytes"] / byte_rate
    print(f"| Part of a step of {work['tokens'] / steps:.0f} tokens | Seconds | Share |\n|---|---|---|")
    for name, total in seconds.items():
        print(f"| {name} | {total / steps:.2f} | {total / seconds['The whole step']:.0%} |")


if __name__ == "__main__":
    main()
