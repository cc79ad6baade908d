"""`Run`: what a script calls, from claiming its folder to writing its results."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Data
from ..disk import read_json, read_lines, write_json
from ..distributed import gather, on_rank_zero, rank, say, stop, wait_for_ranks, warn, warn_once
from ..errors import blame
from ..evaluation.metrics import Prediction
from ..flags import Args
from ..types import Row, Scores
from .best import Best, is_a_loss
from .checkpoints import Checkpoints, TrainingState, check_storable, describe_disk
from .config import Config, Source, find_code
from .folder import SCRATCH, claim, is_finished, replacing
from .log import (
    Log,
    Progress,
    check_installed,
    peak_gib,
    show_answers,
    show_comparison,
    show_ending,
    show_scores,
    with_nulls,
)


class Run:
    """A run's folder, held for the length of a `with` block. Every rank calls every method; rank 0 writes."""

    def __init__(self, script: str, args: Args) -> None:
        caller = sys._getframe(1).f_globals.get("__file__")
        self._config = Config(script, args, find_code(script, args, caller))
        self.args = args
        self.out = Path(args.out or self._config.default_folder())
        self.scratch = self.out / SCRATCH
        self.total_steps = 0
        self.state: Row = {}  # this rank's JSON values, saved with each checkpoint
        self.needs_baselines = False
        self._signals = Signals()
        self._training = TrainingState({}, [], None)
        self._data: Data | None = None
        self._models: Sequence[Source] = ()
        self._baselines: dict[str, Scores] = {}
        self._results: dict[str, Scores] = {}

    # --- Before the first step ---

    def __enter__(self) -> Self:
        check_installed(self.args.report_to)
        with ExitStack() as cleanup:
            cleanup.enter_context(self._signals.handled())
            self.scratch, settled = on_rank_zero(partial(self._open, cleanup))
            cleanup.callback(vars(self.args).update, dict(vars(self.args)))  # The caller's flags are put back.
            vars(self.args).update(settled)
            self._log = Log(self.out)
            self._checkpoints = Checkpoints(self.out, self._log)
            self._best = Best(self.out, self._log)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)
        if not any(error):
            wait_for_ranks()  # A tracker may upload for long.

    def _open(self, cleanup: ExitStack) -> tuple[Path, Row]:
        out = self.out
        with blame(f"--out {out}", OSError):
            if self.args.check:
                scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="plainkd-")))
            else:
                cleanup.enter_context(claim(out))
                scratch = out / SCRATCH
            return scratch, self._config.settle(out)

    def begin(self, data: Data, *models: Source, rows: int | None = None) -> None:
        """Record the data and the models, or check them against the record. A finished run, or --check, ends here.

        `rows` is what `steps` will be given, if that isn't the number of training rows.
        """
        on_rank_zero(partial(self._config.check_data, self.out, data))
        if self.args.steps == 0 and self.args.train:
            warn("--steps 0 trains nothing, so --train is ignored")
        if self.args.check:
            self._end_check(len(data.train) if rows is None else rows, models)
        if on_rank_zero(partial(is_finished, self.out)):
            on_rank_zero(partial(self._config.fingerprints, self.out, models))
            say(f"{self.out} is finished: its metrics are in results.json. For a new run, choose another --out.")
            sys.exit(0)
        on_rank_zero(partial(self._config.write, self.out, data, models))
        self._data = data
        self._models = models
        wanted = bool(data.dev) and not getattr(self.args, "no_baselines", False)
        self.needs_baselines = wanted and on_rank_zero(self._log.size) == 0

    @property
    def _only_evaluates(self) -> bool:
        return self.args.steps == 0 and bool(self._data and self._data.tests)

    def _end_check(self, rows: int, models: Sequence[Source]) -> NoReturn:
        self._plan(rows)
        say(f"{self.total_steps:,} steps. An epoch is {self._epoch:,} steps, over {rows:,} examples.")
        weights = [weight for model in models if model.trained for weight in model.weights.values()]
        if weights and self.total_steps:
            say(describe_disk(weights, self.total_steps, self._epoch, self.args))
        say(f"That was --check: nothing was written. The run's folder would be {self.out}.")
        sys.exit(0)

    def _plan(self, rows: int) -> None:
        self._epoch = math.ceil(rows / self.args.batch_size)
        self.total_steps = self._epoch * self.args.epochs if self.args.steps is None else self.args.steps
        self.total_steps = self.args.upgraded.get("total_steps", self.total_steps)

    def report_baseline(self, name: str, scores: Scores, predictions: Sequence[Prediction] = ()) -> None:
        """Before `steps`, if `needs_baselines`: the dev metrics of a model such as "untrained" or "teacher"."""
        if self.needs_baselines:
            self._baselines[name] = scores
            on_rank_zero(partial(self._log.write_predictions, f"baselines/{name}", predictions))
            show_scores(f"dev, {name}", scores)

    # --- The loop ---

    def steps(
        self, rows: int, weights: Mapping[str, Tensor], optimizers: Sequence[torch.optim.Optimizer], scaler: Any
    ) -> Iterator[int]:
        """The steps still to be taken, from 1. First `weights`, the optimizers and `state` are restored in place."""
        self._plan(rows)
        self._training = TrainingState(weights, optimizers, scaler)
        self.needs_baselines = False
        self._resumed_after = self._saved_step = done = on_rank_zero(self._rewind)
        if done:
            say(f"Resuming {self.out} after step {done}.")
            targets = [target for model in self._models for target in getattr(model, "tuning_targets", ())]
            self._checkpoints.load(done, self._training, self.state, targets, self.args)
        self._last_saved = time.monotonic()
        self._progress = Progress(done, self.total_steps)
        with self._signals.postponed(), self._training.watched(), closing(self._progress):
            for step in range(done + 1, self.total_steps + 1):
                # Dropout's masks follow from the step, which leaves no random state to store.
                generator = np.random.default_rng([self.args.seed, step, rank()])
                torch.manual_seed(int(generator.integers(2**62)))
                self._started = time.perf_counter()
                yield step

    def _rewind(self) -> int:
        """Take the folder back to its newest whole checkpoint, and return that one's step."""
        done, metrics_bytes = self._checkpoints.newest_whole()
        self._best.rewind(done)
        self._log.resume(done, metrics_bytes, self._baselines)
        self._log.open_trackers(self.args, done, self._cleanup)
        if done == 0 or done < self.total_steps:
            self._config.add_code(self.out, done)
        return done

    def log(self, step: int, metrics: Scores) -> None:
        """Record a training step. One that isn't finite stops the run, before anything of it is saved."""
        for name, value in metrics.items():
            was_skipped = self._training.scaler.is_enabled() and name.endswith("grad_norm")  # fp16 overflows at times.
            if not math.isfinite(value) and not was_skipped:
                _stop_as_not_finite(name, step)
        seconds = time.perf_counter() - self._started
        costs = {"seconds": seconds, "peak_gib": max(gather(peak_gib()))}
        self._log.add_scores("train", step, metrics | costs)
        self._progress.show(step, metrics, seconds)

    def log_samples(self, step: int, prompts: Iterable[str], answers: Iterable[str]) -> None:
        """Call at each step that sampled. About 20 times a run, a few of rank 0's are recorded and one is shown."""
        self._log.add_samples(step, self.total_steps, prompts, answers)

    def _due(self, step: int, every: int | None) -> bool:
        if every == 0:
            return False
        return step % (every or self._epoch) == 0 or step == self.total_steps

    def eval_due(self, step: int) -> bool:
        return self._due(step, self.args.eval_every)

    def report_dev(
        self,
        step: int,
        scores: Scores,
        predictions: Sequence[Prediction],
        name: str | None,
        save: Callable[[Path], None],
    ) -> None:
        """Record dev metrics. If the one called `name` is the best so far, have `save` write the model into best/.

        Without a name, or if the rows don't give that metric, it is the usual one for the rows.
        """
        scores = _marked(scores, self._data and self._data.dev)
        self._check_weights(step)
        _check_losses("dev", step, scores)
        self._log.add_scores("dev", step, scores)
        show_scores(f"dev, step {step}", scores)
        usual = ["accuracy"] * bool(self.args.labels) + ["rougeL", "accuracy", "loss"]
        chosen = next((one for one in (name, *usual) if one and one in scores), "")
        if name and chosen != name:
            warn_once(f"the dev rows give no {name}, so best/ is picked by {chosen or 'nothing'}")
        if not math.isfinite(scores.get(chosen, math.nan)):
            if not on_rank_zero(self._best.scores):
                on_rank_zero(partial(self._log.write_predictions, "dev", predictions))
        elif self._best.is_beaten_by(scores, chosen):
            self._best.replace(step, scores, predictions, save)

    @property
    def best(self) -> Path | None:
        """None if no step was evaluated, or if the later steps could not be."""
        folder = self.out / "best"
        return folder if folder.exists() and self._data and self._data.dev else None

    def checkpoint(self, step: int) -> None:
        """End a step: save if that is due by the steps or the clock. After a signal to any rank, save and exit."""
        is_late = self.args.save_every != 0 and time.monotonic() - self._last_saved >= 60 * self.args.save_minutes
        if any(gather(is_late or self._signals.number)) or self._due(step, self.args.save_every):
            self._save(step)
        elif step == self.total_steps:  # so that a kill during the last evaluation costs no training
            self._save(step, weights_only=True)
        else:
            if step == self._resumed_after + 1:  # The first checkpoint may be hours away.
                check_storable(self._training, self.state)
            return
        caught = max(gather(self._signals.number))
        if caught:
            say(f"Saved step {step} on {signal.Signals(caught).name}. The same command resumes the run.")
            sys.exit(128 + caught)

    def save_and_stop(self, step: int, problem: str) -> NoReturn:
        """End the run because the step after `step` can't be taken. It must not have changed a weight or `state`."""
        if step > self._saved_step:
            self._save(step)
        stop(f"{problem}\nNo finished step is lost: the same command resumes the run at step {step + 1}.", status=1)

    def _save(self, step: int, weights_only: bool = False) -> None:
        self._check_weights(step)
        self._checkpoints.save(step, self._training, self.state, weights_only)
        on_rank_zero(self._best.commit)
        on_rank_zero(partial(self._checkpoints.keep_newest, self.args.keep))
        self._saved_step = step
        self._last_saved = time.monotonic()

    def _check_weights(self, step: int) -> None:
        name = self._training.first_not_finite()
        if name:
            _stop_as_not_finite(f"the weight {name}", step)

    # --- After the last step ---

    def save_final(self, save: Callable[[Path], None]) -> None:
        """Have `save` write the model into final/, unless the run only evaluates."""
        if not self._only_evaluates:
            self._check_weights(self.total_steps)
            with replacing(self.out / "final") as folder:
                save(folder)

    def report_beside_best(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        """After the steps: another model's dev metrics, which the closing table shows beside the baselines'."""
        self._baselines[name] = scores
        self._log.add_scores(f"dev/{name}", self._evaluated_step(), scores)
        on_rank_zero(partial(self._log.write_predictions, f"baselines/{name}", predictions))

    def _evaluated_step(self) -> int:
        return on_rank_zero(lambda: read_json(self.best / "scores.json")["step"] if self.best else self.total_steps)

    def report_test(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        _check_losses(name, self.total_steps, scores)
        scores = _marked(scores, self._data and self._data.tests.get(name))
        self._results[name] = scores
        split = f"test/{name}" if name in ("train", "dev") else name
        self._log.add_scores(split, self._evaluated_step(), scores)
        on_rank_zero(partial(self._log.write_predictions, name, predictions))
        if self._only_evaluates:
            show_answers(predictions)
        show_scores(name, scores)

    def finish(self) -> None:
        """Write results.json, which marks the run as finished."""
        on_rank_zero(self._finish)

    def _finish(self) -> None:
        dev = self._data and self._data.dev and (self._best.scores() or self._log.last_dev_scores())
        results = {"dev": dev} | self._results if dev else self._results
        self._best.commit()
        write_json(self.out / "results.json", with_nulls(results))
        self._checkpoints.remove_weights_only()
        baselines = self._log.baselines() | self._baselines
        if baselines and dev:
            _show_before_and_after(self.out / "predictions")
            show_comparison(baselines, dev)
        model = None if self._only_evaluates else self.best or self.out / "final"
        show_ending(results, self.out / "results.json", model)


def _show_before_and_after(folder: Path) -> None:
    """The answers to the first three dev rows, which tell what a metric can't."""
    befores = [line for line in read_lines(folder / "baselines/untrained.jsonl") if "prediction" in line]
    pairs = zip(befores, read_lines(folder / "dev.jsonl"), strict=False)
    if befores:
        say("The first dev rows, before and after training:")
    for before, after in [pair for pair in pairs if pair[0].get("seed") == befores[0].get("seed")][:3]:
        say(f"  ...{before.get('prompt', '')[-100:]!r}")
        say(f"  before: {before['prediction'][:300]!r}\n  after:  {after['prediction'][:300]!r}")


def _marked(scores: Scores, split: Any) -> Scores:
    return scores | {"trained_on": 1} if getattr(split, "trained_on", False) else scores


def _check_losses(split: str, step: int, scores: Scores) -> None:
    """A loss that isn't finite means a broken model. Another score may only be undefined for these rows."""
    for name, value in scores.items():
        if is_a_loss(name) and not math.isfinite(value):
            _stop_as_not_finite(f"the {name} on {split}", step)


def _stop_as_not_finite(what: str, step: int) -> NoReturn:
    advice = "Try a lower --lr, or in place of fp16, --dtype bf16 or fp32."
    stop(f"{what} is not finite at step {step}, so the run stops and saves no more. {advice}", status=1)


# --- Ctrl-C, and SIGTERM and SIGUSR1, with which a scheduler asks a job to stop ---


class _Stopped(SystemExit):
    """Unwinds the program from wherever the signal found it."""


class Signals:
    """A signal ends the run in good order: at once, or during training when the step is saved."""

    def __init__(self) -> None:
        self.number = 0  # of the one that was caught
        self._waits = False
        self._process = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                before = signal.signal(number, self._catch)
                handlers.callback(signal.signal, number, before)
            try:
                yield
            except _Stopped:
                say(f"Stopped on {signal.Signals(self.number).name}. The same command resumes the run.")
                raise

    def _catch(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked worker inherits the handler, but has nothing to save.
            os._exit(128 + number)
        is_impatient = self.number == number == signal.SIGINT  # A second Ctrl-C doesn't wait for the step.
        self.number = number
        if is_impatient or not self._waits:
            self._waits = True  # A second signal must not cut the tidying short.
            raise _Stopped(128 + number)

    @contextmanager
    def postponed(self) -> Iterator[None]:
        self._waits = True
        try:
            yield
        finally:
            self._waits = False
        if self.number:  # after the last step was saved
            self._catch(self.number, None)
