"""Real processes that start quickly, being forked from one that has imported torch, and faults to inflict on them.

Also the ways to tell that a fault left no trace.
"""

import importlib
import multiprocessing
import os
import resource
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from helpers import SMALL, argv, read_lines, results, weights
from torch.testing import assert_close

import common

_CONTEXT = multiprocessing.get_context("forkserver")
_FAMILIES = ["gpt2", "llama", "t5", "bart", "bloom"]
_CONTEXT.set_forkserver_preload(
    ["common", "pytest", "torch._dynamo", "transformers.models.auto.tokenization_auto"]
    + [f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES]
)


class Ended(NamedTuple):
    statuses: list[int]
    out: str
    err: str


def _child(script, words, env, log, fault):
    os.environ.update(env, CUDA_VISIBLE_DEVICES="")
    for stream, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    torch.set_num_threads(1)
    module = importlib.import_module(script)
    if fault:
        fault[0](*fault[1:])
    sys.argv[1:] = words
    common.launch(module.main, module.Args)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spawn(script, out, ranks=1, fault=None, **flags):
    """Run a script to its end on some ranks. `fault` is a function below, with its arguments."""
    log, port = f"{out}.log", free_port()
    for suffix in ("out", "err"):
        Path(f"{log}.{suffix}").write_text("")
    children = []
    for rank in range(ranks):
        env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        env = {name: str(value) for name, value in env.items() if ranks > 1}
        children.append(_CONTEXT.Process(target=_child, args=(script, argv(**SMALL | flags, out=out), env, log, fault)))
        children[-1].start()
    try:
        for child in children:
            child.join(300)
            assert child.exitcode is not None, "a rank hangs"
    finally:
        for child in children:
            child.kill()
    return Ended([child.exitcode for child in children], Path(f"{log}.out").read_text(), Path(f"{log}.err").read_text())


def finish(script, out, ranks=1, **flags):
    ended = spawn(script, out, ranks, **flags)
    assert ended.statuses == [0] * ranks, ended.err[-4000:]
    return ended


def kill_at_file_event(folder, number, from_step=None):
    """SIGKILL just before the n-th time that anything under the folder is opened, made, renamed or removed."""
    seen = [0]

    def watch(event, arguments):
        if event in ("open", "os.rename", "os.mkdir", "os.rmdir", "shutil.rmtree") and folder in str(arguments[0]):
            seen[0] += 1
            if seen[0] == number:
                os.kill(os.getpid(), signal.SIGKILL)

    if from_step:
        _before_logging(from_step, lambda: sys.addaudithook(watch))
    else:
        sys.addaudithook(watch)


def _before(owner, name, action):
    """`action` is given the call's arguments."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: (action(*args), method(*args, **options))[1])


def _before_logging(step, action):
    _before(common.Run, "log", lambda _, now, __: now == step and action())


def signal_before(method, number):
    _before(common.Run, method, lambda *_: os.kill(os.getpid(), number))


def signal_in_step(step, number, rank=0):
    _before_logging(step, lambda: common.rank() == rank and os.kill(os.getpid(), number))


def fill_disk_in_step(step):
    _before_logging(step, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def fill_disk_for_tokenizer():
    """tokenizer.json is written by Rust code, whose errors aren't OSErrors. /dev/full is a full disk."""

    def redirect(_, folder, *__):
        Path(folder, "tokenizer.json").symlink_to("/dev/full")

    _before(transformers.PreTrainedTokenizerBase, "save_pretrained", redirect)


def exhaust_memory_in_step(step):
    _before_logging(step, lambda: torch.empty(2**60, dtype=torch.uint8))


def compile_without_a_backend():
    """Tracing and the compiler's autograd, without the minutes that C++ takes."""
    torch.compile = partial(torch.compile, backend="aot_eager")


TIMES = ("seconds", "peak_gib", "answers_per_second", "tokens_per_second")


def untimed(scores):
    return {k: untimed(x) if isinstance(x, dict) else x for k, x in scores.items() if not k.endswith(TIMES)}


def records(out):
    return [untimed(line) for line in read_lines(out / "metrics.jsonl")]


def assert_identical(out, whole):
    assert records(out) == records(whole) and untimed(results(out)) == untimed(results(whole))
    for folder in ("final", "best"):
        assert_close(weights(out, folder), weights(whole, folder), rtol=0, atol=0)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
