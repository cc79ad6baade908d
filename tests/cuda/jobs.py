"""Run a script on the device, in processes of its own, and see which paths it took."""

import importlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from devices import SIMULATED, on_cpu
from helpers import SMALL, argv, run

import common
from _common.model import probes

# A process that has seen a real GPU can't be forked.
_CONTEXT = multiprocessing.get_context("forkserver" if SIMULATED else "spawn")
if SIMULATED:
    _CONTEXT.set_forkserver_preload(
        ["simulated_cuda.on_import", "common", "transformers.models.auto.tokenization_auto"]
    )


class Job(NamedTuple):
    statuses: list[int]
    said: str  # on stdout and stderr
    reports: list[dict]  # of each rank that finished


def _row_key(model, example, key):
    return repr((model.name, example.prompt, example.place, tuple(key)))


def _watch(script):
    """The report, which fills as the script runs."""
    report = {"models": [], "answers": {}, "probed_on": []}
    adopt, sample, gradient = common.Model.use, getattr(script, "sample", None), probes.embedding_gradient

    def noting_adopt(model, *args):
        adopt(model, *args)
        report["models"].append((model._net, model._scheduler))

    def noting_sample(model, examples, key, args, *rest):
        answers = sample(model, examples, key, args, *rest)
        report["answers"] |= {_row_key(model, e, key): a for e, a in zip(examples, answers, strict=True)}
        return answers

    def noting_gradient(net, logits):
        found = gradient(net, logits)
        report["probed_on"].append([found.device.type, net.paths.flash])
        return found

    common.Model.use, script.sample, probes.embedding_gradient = noting_adopt, noting_sample, noting_gradient
    return report


def _rank(name, words, env, log, faults):
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    torch.set_num_threads(1)
    assert common.device().type == "cuda"
    script = importlib.import_module(name)
    report = _watch(script)
    for fault in faults:
        fault()
    sys.argv[1:] = words
    common.launch(script.main, script.Args)
    report["cudnn"] = torch.backends.cuda.cudnn_sdp_enabled()
    report["models"] = [[repr(net.paths), supply.way and repr(supply.way)] for net, supply in report["models"]]
    Path(f"{log}.{env.get('RANK', 0)}").write_text(json.dumps(report))


def start(name, out, ranks=1, faults=(), **flags):
    """Wait for the job's end. Like torchrun, end the other ranks once rank 0 has failed."""
    log = Path(f"{out}.log")
    log.write_text("")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": unused.getsockname()[1], "WORLD_SIZE": ranks}
    children = []
    try:
        for rank in range(ranks):
            env = meeting | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            env = {key: str(value) for key, value in env.items()}
            words = argv(**SMALL | flags, out=out)
            children.append(_CONTEXT.Process(target=_rank, args=(name, words, env, log, faults)))
            children[-1].start()
        for child in children:
            child.join(5 if children[0].exitcode else 240)
        statuses = [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()
    reports = [json.loads(path.read_text()) for path in sorted(log.parent.glob(f"{log.name}.*"))]
    return Job(statuses, log.read_text(), reports)


def finish(name, out, ranks=1, **flags):
    job = start(name, out, ranks, **flags)
    assert job.statuses == [0] * ranks, job.said[-5000:]
    return job


def repeat_on_cpu(job, name, out, **flags):
    """The same run in fp32 in one process. It goes on with the job's answers, since rounding may change a token.

    Returns the share of those answers that it would have given itself.
    """
    script = importlib.import_module(name)
    sample = getattr(script, "sample", None)
    answers = {key: answer for report in job.reports for key, answer in report["answers"].items()}
    same = []

    def jobs_sample(model, examples, key, args, *rest):
        given = [answers[_row_key(model, example, key)] for example in examples]
        same.extend(a == b for a, b in zip(given, sample(model, examples, key, args, *rest), strict=True))
        return given

    with on_cpu(), mock.patch.object(script, "sample", jobs_sample, create=True):
        run(script, out, **flags | {"dtype": "fp32", "parallel": "ddp", "cpu_offload": False})
    return sum(same) / len(same) if same else 1.0


# --- Changes and faults, each for `start` to make in every rank ---


def _before(owner, name, action):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(*args), function(*args, **kwargs))[1])


def start_with_a_low_loss_scale():
    """So that fp16 skips no step which the CPU takes."""
    torch.amp.GradScaler = partial(torch.amp.GradScaler, init_scale=256.0)


def stop_in_step_2():
    _before(common.Run, "log", lambda run, step, metrics: step == 2 and os.kill(os.getpid(), signal.SIGUSR1))


def hang_rank_1_before_step_2():
    def hang(model, batches):
        calls.append(None)
        if len(calls) == 2 and common.rank() == 1:
            time.sleep(600)

    calls = []
    _before(common.Model, "accumulate", hang)


def slow_down_rank_0():
    """Once each in tokenising, in reading the model and in saving it, for longer than a collective may take."""
    from _common.data import splits
    from _common.model import load as weights

    def dawdle(owner, name):
        pauses = [float(os.environ["PLAINKD_TIMEOUT_SECONDS"]) + 1]
        _before(owner, name, lambda *_: pauses and (time.sleep(pauses.pop()), print(f"slow {name}", flush=True)))

    os.environ["PLAINKD_TIMEOUT_SECONDS"] = "8"
    if os.environ["RANK"] == "0":
        dawdle(splits, "examples_file")
        dawdle(weights, "build_network")
        dawdle(common, "save_network")


def slow_down_decoding():
    os.environ["PLAINKD_TIMEOUT_SECONDS"] = "8"
    pauses = [9] * int(os.environ["RANK"])
    _before(common.Decoder, "next_logits", lambda *_: pauses and (time.sleep(pauses.pop()), print("slow decoder")))
