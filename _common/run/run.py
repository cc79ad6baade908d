"""`Run`: what a script calls, from claiming its folder to writing its results."""

import math
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from ..data.leaks import RECORD
from ..data.messages import without
from ..data.splits import RESUMED, Data, Split
from ..disk import read_json, write_json
from ..distributed import gather, on_rank_zero, rank, say, stop, wait_for_ranks, warn, warn_once
from ..errors import Mistake, blame
from ..evaluation.metrics import Prediction
from ..flags import Args
from ..hub import pinned
from ..signals import Interrupted, signals
from ..types import Row, Scores
from .best import Best, is_a_loss
from .checkpoints import Checkpoints, TrainingState, check_storable, describe_disk
from .config import Config, Source, find_code
from .folder import SCRATCH, claim, is_finished, replacing
from .log import Log, Progress, check_installed, peak_gib, show_answers, show_ending, show_scores, with_nulls
from .scorecard import COSTS, scorecard, show_before_and_after, show_scorecard

Evaluate = Callable[[Split], tuple[Scores, Sequence[Prediction]]]
Save = Callable[[Path], None]


class Run:
    """A run's folder, held for the length of a `with` block. Every rank calls every method; rank 0 writes."""

    def __init__(self, script: str, args: Args) -> None:
        self._config = Config(script, args, find_code(script, args))
        self.args = args
        self.out = Path(args.out or self._config.default_folder())
        self.scratch = self.out / SCRATCH
        self.total_steps = 0
        self.state: Row = {}  # this rank's JSON values, saved with each checkpoint
        self.needs_baselines = False
        self._training = TrainingState({}, [], None)
        self._data = Data(None, None, {})  # type: ignore[arg-type]
        self._evaluation: tuple[Evaluate, Save] | None = None
        self._models: Sequence[Source] = ()
        self._baselines: dict[str, Scores] = {}  # by names like dev/teacher
        self._results: dict[str, Scores] = {}

    # --- Before the first step ---

    def __enter__(self) -> Self:
        """Fills in the flags that the command leaves to the run: the date, and on resume those that it began with."""
        check_installed(self.args.report_to)
        with ExitStack() as cleanup:
            cleanup.enter_context(signals.handled())
            self.scratch, flags, commits = on_rank_zero(partial(self._open, cleanup))
            for name, value in flags.items():
                setattr(self.args, name, tuple(value) if isinstance(value, list) else value)
            self._commits = cleanup.enter_context(pinned(commits))
            self._config.stored = on_rank_zero(lambda: self._config.stored)
            self._log = Log(self.out)
            self._checkpoints = Checkpoints(self.out, self._log)
            self._best = Best(self.out, self._log)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)
        if not any(error):
            wait_for_ranks()  # A tracker may upload for long.

    def _open(self, cleanup: ExitStack) -> tuple[Path, Row, Row]:
        out = self.out
        with blame(f"--out {out}", OSError):
            if self.args.check:
                scratch = Path(cleanup.enter_context(TemporaryDirectory(prefix="plainkd-")))
            else:
                cleanup.enter_context(claim(out))
                scratch = out / SCRATCH
            flags, commits = self._config.settle(out)
        self._config.refuse_idle_flags()
        (scratch / RESUMED).unlink(missing_ok=True)
        if self._config.stored:
            (scratch / RESUMED).write_text(str(out.resolve()))
        return scratch, flags, commits

    def begin(self, data: Data, *models: Source, rows: int | None = None) -> None:
        """Record the data and the models, or check them against the record. A finished run, or --check, ends here.

        `rows` is what `steps` will be given, if that isn't the number of training rows.
        """
        on_rank_zero(partial(self._config.check_data, self.out, data))
        if self.args.steps == 0 and self.args.train:
            warn("--steps 0 trains nothing, so --train is ignored")
        templates = " ".join(str(model.tokenizer.chat_template) for model in models if hasattr(model, "tokenizer"))
        for name in () if self._config.stored else (pair.partition("=")[0] for pair in self.args.chat_variables):
            if name.strip() not in re.findall(r"\w+", templates):
                raise Mistake(f"--chat-variables {name} would do nothing, since no chat template here reads it")
        if self.args.check:
            self._end_check(len(data.train) if rows is None else rows, models)
        if on_rank_zero(partial(is_finished, self.out)):
            on_rank_zero(partial(self._config.fingerprints, self.out, models))
            say(f"{self.out} is finished: its metrics are in results.json. For a new run, choose another --out.")
            sys.exit(0)
        on_rank_zero(partial(self._write_config, data, models))
        self._data = data
        self._models = models
        self._is_new = not self.args.no_baselines and on_rank_zero(self._log.size) == 0
        self.needs_baselines = self._is_new and bool(data.dev)

    def _write_config(self, data: Data, models: Sequence[Source]) -> None:
        if (self.scratch / RECORD).exists():
            (self.scratch / RECORD).replace(self.out / RECORD)
        self._config.write(self.out, data, models, self._commits)

    @property
    def _only_evaluates(self) -> bool:
        return self.args.steps == 0 and bool(self._data.tests)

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
        self.total_steps = self._config.stored.get("total_steps") or self.total_steps

    def evaluate_with(self, evaluate: Evaluate, save: Save, teacher: Evaluate | None = None) -> None:
        """How to evaluate and save the trained model, for `end_step`.

        A new run now evaluates it as it starts, which competes for best/, and any `teacher`: on dev and the first test.
        """
        self._evaluation = evaluate, save
        test = next(iter(self._data.tests.values()), None)
        for label, split in {"dev": self._data.dev, "test": test}.items():
            if split and self._is_new and teacher:
                self._report_baseline(label, "teacher", split, *teacher(split))
            if split and self._is_new and not self._only_evaluates:
                scores, predictions = evaluate(split)
                self._report_baseline(label, "untrained", split, scores, predictions)
                if split.picks_best and math.isfinite(scores.get(self._metric(split, scores), math.nan)):
                    self._best.replace(0, scores | split.marks, predictions, save)

    def report_baseline(self, name: str, scores: Scores, predictions: Sequence[Prediction] = ()) -> None:
        """Before `steps`, if `needs_baselines`: the dev metrics of one more model."""
        if self.needs_baselines and self._data.dev:
            self._report_baseline("dev", name, self._data.dev, scores, predictions)

    def _report_baseline(
        self, label: str, name: str, split: Split, scores: Scores, predictions: Sequence[Prediction]
    ) -> None:
        if scores:
            self._baselines[f"{label}/{name}"] = scores | split.marks
            on_rank_zero(partial(self._log.write_predictions, _baseline_file(label, name), predictions))
            show_scores(f"{label}, {name}", scores, self._metric(split, scores))

    def _metric(self, split: Split | None, scores: Scores, chosen: str | None = None) -> str:
        """The one of the `scores` that picks best/, or that heads a test's scorecard."""
        chosen = chosen or getattr(self.args, "best_metric", None)
        if chosen and split and not split.picks_best and is_a_loss(chosen):
            chosen = None
        suited = split.task.metric if split and split.task.kind else "ndcg@10"
        return next((name for name in (chosen, suited, "loss") if name and name in scores), "")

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
            names = partial(self._config.stored_names, targets=targets)
            if self._checkpoints.load(done, self._training, self.state, names):
                self._evaluate_dev(done)
        self._last_saved = time.monotonic()
        self._progress = Progress(done, self.total_steps)
        with signals.taken_as("wait"), self._training.watched(), closing(self._progress):
            for step in range(done + 1, self.total_steps + 1):
                # Dropout's masks follow from the step, which leaves no random state to store.
                generator = np.random.default_rng([self.args.seed, step, rank()])
                torch.manual_seed(int(generator.integers(2**62)))
                self._started = time.perf_counter(), self._tokens_read()
                yield step

    def _rewind(self) -> int:
        """Take the folder back to its newest whole checkpoint, and return that one's step."""
        done, metrics_bytes = self._checkpoints.newest_whole()
        self._best.rewind(done)
        self._log.resume(done, metrics_bytes, self._baselines)
        self._log.open_trackers(self.args, done, self._cleanup)
        if done == 0 or done < self.total_steps:
            self._config.add_training(self.out, done, self.total_steps)
        return done

    def log(self, step: int, metrics: Scores) -> None:
        """Record a training step. One that isn't finite stops the run, before anything of it is saved."""
        for name, value in metrics.items():
            was_skipped = self._training.scaler.is_enabled() and name.endswith("grad_norm")  # fp16 overflows at times.
            if not math.isfinite(value) and not was_skipped:
                _stop_as_not_finite(name, step)
        seconds = time.perf_counter() - self._started[0]
        peaks, tokens = zip(*gather((peak_gib(), self._tokens_read() - self._started[1])), strict=True)
        self._log.add_scores("train", step, metrics | {"seconds": seconds, "peak_gib": max(peaks)})
        self._progress.show(step, metrics, sum(tokens) / seconds)

    def _tokens_read(self) -> int:
        return sum(getattr(model, "tokens_read", 0) for model in self._models)

    def log_samples(self, step: int, prompts: Iterable[str], answers: Iterable[str]) -> None:
        """Call at each step that sampled. About 20 times a run, a few of rank 0's are recorded and one is shown."""
        self._log.add_samples(step, self.total_steps, prompts, answers)

    def _due(self, step: int, every: int | None) -> bool:
        if every == 0:
            return False
        return step % (every or self._epoch) == 0 or step == self.total_steps

    def end_step(self, step: int) -> None:
        """Evaluate the dev rows, update best/ and save a checkpoint, as far as each is due.

        A signal doesn't wait for the evaluation. The step is saved, and the resumed run evaluates it.
        """
        try:
            with signals.taken_as("give up"):
                if self.eval_due(step):
                    self._evaluate_dev(step)
        except Interrupted:
            self._keep_model(step)
            self._save(step, is_evaluated=False)
            self._exit_on_signal(step)
        self.checkpoint(step)

    def _evaluate_dev(self, step: int) -> None:
        if self._data.dev and self._evaluation:
            evaluate, save = self._evaluation
            self.report_dev(step, *evaluate(self._data.dev), getattr(self.args, "best_metric", None), save)

    def eval_due(self, step: int) -> bool:
        return self._due(step, self.args.eval_every)

    def report_dev(
        self, step: int, scores: Scores, predictions: Sequence[Prediction], name: str | None, save: Save
    ) -> None:
        """Record dev metrics. If the one called `name` is the best so far, have `save` write the model into best/.

        Without a name, or if the rows don't give that metric, it is the one that suits the rows.
        """
        dev = self._data.dev
        scores = scores | (dev.marks if dev else {})
        self._check_weights(step)
        _check_losses("dev", step, scores)
        self._log.add_scores("dev", step, scores)
        chosen = self._metric(dev, scores, name)
        show_scores(f"dev, step {step}", scores, chosen)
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
        return folder if folder.exists() and self._data.dev else None

    def checkpoint(self, step: int) -> None:
        """End a step: save if that is due by the steps or the clock. After a signal to any rank, save and exit."""
        self._keep_model(step)
        is_late = self.args.save_every != 0 and time.monotonic() - self._last_saved >= 60 * self.args.save_minutes
        if any(gather(is_late or signals.number)) or self._due(step, self.args.save_every):
            self._save(step)
        elif step == self.total_steps:  # so that a kill during the last evaluation costs no training
            self._save(step, weights_only=True)
        else:
            if step == self._resumed_after + 1:  # The first checkpoint may be hours away.
                check_storable(self._training, self.state)
            return
        self._exit_on_signal(step)

    def _keep_model(self, step: int) -> None:
        if self.args.keep_models and step % self.args.keep_models == 0:
            (model,) = [model for model in self._models if model.trained]
            with replacing(self.out / "models" / f"step-{step}") as folder:
                (self._evaluation[1] if self._evaluation else model.save)(folder)  # type: ignore[attr-defined]

    def _exit_on_signal(self, step: int) -> None:
        caught = max(gather(signals.number))
        if caught:
            say(f"Saved step {step} on {signal.Signals(caught).name}. The same command resumes the run.")
            sys.exit(128 + caught)

    def save_and_stop(self, step: int, problem: str) -> NoReturn:
        """End the run because the step after `step` can't be taken. It must not have changed a weight or `state`."""
        if step > self._saved_step:
            self._save(step)
        self._exit_on_signal(step)
        stop(f"{problem}\nNo finished step is lost: the same command resumes the run at step {step + 1}.", status=1)

    def _save(self, step: int, weights_only: bool = False, is_evaluated: bool = True) -> None:
        self._check_weights(step)
        self._checkpoints.save(step, self._training, self.state, weights_only, is_evaluated)
        on_rank_zero(self._best.commit)
        on_rank_zero(partial(self._checkpoints.keep_newest, self.args.keep))
        self._saved_step = step
        self._last_saved = time.monotonic()

    def _check_weights(self, step: int) -> None:
        name = self._training.first_not_finite()
        if name:
            _stop_as_not_finite(f"the weight {name}", step)

    # --- After the last step ---

    def save_final(self, save: Save) -> None:
        """Have `save` write the model into final/, unless the run only evaluates."""
        if not self._only_evaluates:
            self._check_weights(self.total_steps)
            with replacing(self.out / "final") as folder:
                save(folder)

    def report_beside_best(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        """After the steps: another model's dev metrics."""
        self._log.add_scores(f"dev/{name}", self._evaluated_step(), scores)
        if self._data.dev:
            self._report_baseline("dev", name, self._data.dev, scores, predictions)

    def _evaluated_step(self) -> int:
        return on_rank_zero(lambda: read_json(self.best / "scores.json")["step"] if self.best else self.total_steps)

    def report_test(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        _check_losses(name, self.total_steps, scores)
        test = self._data.tests.get(name)
        scores = scores | (test.marks if test else {})
        self._results[name] = scores
        split = f"test/{name}" if name in ("train", "dev") else name
        self._log.add_scores(split, self._evaluated_step(), scores)
        on_rank_zero(partial(self._log.write_predictions, name, predictions))
        if self._only_evaluates:
            show_answers(predictions)
        show_scores(name, scores, self._metric(test, scores))

    def finish(self) -> None:
        """Write results.json, which marks the run as finished."""
        on_rank_zero(self._finish)

    def _finish(self) -> None:
        last = self._log.last_dev_scores() if self._data.dev else {}
        dev = self._data.dev and (self._best.scores() or last)
        results = {"dev": dev} | self._results if dev else self._results
        card = self._show_scorecard(results)
        results = {name: without(scores, *COSTS) for name, scores in results.items()}  # Times differ from run to run.
        self._best.commit()
        write_json(self.out / "results.json", with_nulls(results | ({"scorecard": card} if card else {})))
        self._checkpoints.remove_weights_only()
        if self.best and self.total_steps and read_json(self.best / "scores.json")["step"] == 0:
            say("No step beat the untrained model on dev, so best/ is that model. The trained one is in final/.")
        model = None if self._only_evaluates else self.best or self.out / "final"
        show_ending(results, self.out / "results.json", model)

    def _show_scorecard(self, results: dict[str, Scores]) -> Scores:
        """Of the first test if the baselines were evaluated on it, and otherwise of dev."""
        baselines = self._log.baselines() | self._baselines
        label = "test" if any(name.startswith("test/") for name in baselines) else "dev"
        name, split = next(iter(self._data.tests.items())) if label == "test" else ("dev", self._data.dev)
        models = {key.removeprefix(f"{label}/"): scores for key, scores in baselines.items() if key.startswith(label)}
        if not split or not models or name not in results:
            return {}
        answers = {model: self._log.predictions(_baseline_file(label, model)) for model in models}
        models["trained"], answers["trained"] = results[name], self._log.predictions(name)
        card = scorecard(models, answers, self._metric(split, results[name]))
        show_before_and_after(answers.get("untrained", []), answers["trained"])
        show_scorecard(card, name, list(models))
        return card


def _baseline_file(label: str, model: str) -> str:
    return f"baselines/{model}" if label == "dev" else f"baselines/{model}-test"


def _check_losses(split: str, step: int, scores: Scores) -> None:
    """A loss that isn't finite means a broken model. Another score may only be undefined for these rows."""
    for name, value in scores.items():
        if is_a_loss(name) and not math.isfinite(value):
            _stop_as_not_finite(f"the {name} on {split}", step)


def _stop_as_not_finite(what: str, step: int) -> NoReturn:
    advice = "Try a lower --lr, or in place of fp16, --dtype bf16 or fp32."
    stop(f"{what} is not finite at step {step}, so the run stops and saves no more. {advice}", status=1)
