"""The evaluation of a split: the bookkeeping around a script's own losses and sampling."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, Example
from ..data.splits import Data, Split
from ..data.teacher_template import retold
from ..distributed import Sums, gather, rank, token_means, world_size
from ..errors import Mistake
from ..flags import UNLIMITED, SamplingArgs, repeated_flags
from ..types import Scores
from .final_answers import judge_all
from .metrics import Prediction, class_scores, gather_predictions, mean_scores, pass_at_k, predict

Losses = Callable[[Batch], Mapping[str, Tensor]]
Sample = Callable[[Any, Sequence[Example], Sequence[int], Any], list[list[int]]]  # a script's `sample`


def predict_all(model: Any, examples: Sequence[Example], sample: Sample, args: SamplingArgs) -> list[Prediction]:
    """The model's answer to each prompt under each of --eval-seeds, at --eval-temperature, with its metrics."""
    prompts = [example for example in examples if "text" not in example.row]  # Plain text asks nothing.
    settings = args.changed(temperature=args.eval_temperature)
    predictions = []
    for seed in args.eval_seeds or [args.seed]:
        answers = sample(model, prompts, (seed, 0), settings)
        scored = [predict(prompt, answer, model, seed) for prompt, answer in zip(prompts, answers, strict=True)]
        predictions += judge_all(scored, prompts, args)
    return predictions


@torch.no_grad()
def evaluate(
    model: Any, split: Split, losses: Losses | None, sample: Sample | None, args: SamplingArgs, teacher: Any = None
) -> tuple[Scores, list[Prediction]]:
    """The mean per token of each of `losses` on the references, and the metrics of the answers from `sample`.

    Without references, `losses` are taken on any `teacher`'s greedy answers, which are the same for every student.
    Without `losses`, the model may have other tokens than the split, and reads each prompt in its own.
    """
    sums = Sums()
    predictions = []
    seconds = 0.0
    generates = sample and _can_generate(model, args) and (args.generates_on_dev or not split.picks_best)
    for examples in split.shares(args.eval_batch_size):
        answered = examples
        if losses is None:
            examples = _retold(examples, model)
        elif sample and teacher and not (split.task.kind or split[0].learned) and _can_generate(teacher, args):
            answered = _with_teachers_answers(teacher, examples, split, sample, args)
            examples = [
                replace(example, limit=min(example.limit, 64 + 2 * len(example.answer)), answer=[])
                for example in answered
            ]
        if losses:
            for batch in model.micro_batches([example for example in answered if example.answer or example.learned]):
                sums.add(**losses(batch), tokens=batch.answer_tokens)
        if sample and generates:
            started = time.perf_counter()
            predictions += predict_all(model, examples, sample, args)
            seconds += time.perf_counter() - started
    predictions = gather_predictions(predictions)
    scores = {"count": len(split)} | token_means(sums) | _answers_scores(predictions, split)
    if predictions:
        seconds = max(gather(seconds))
        scores["answers_per_second"] = len(predictions) / seconds
        scores["tokens_per_second"] = (scores["length"] + 1 - scores["hit_limit"]) * len(predictions) / seconds
    return scores | {"parameters": sum(weight.numel() for weight in model.all_weights.values())}, predictions


def _can_generate(model: Any, args: SamplingArgs) -> bool:
    """To decode, each rank needs the whole model, and FSDP may be there because a teacher doesn't fit."""
    return model.trained or args.parallel == "ddp"


def _retold(examples: Sequence[Example], model: Any) -> list[Example]:
    """Those that fit the model's context."""
    return [told for example in examples if model.room_after(told := retold(example, model)) > 0]


def _with_teachers_answers(
    teacher: Any, examples: list[Example], split: Split, sample: Sample, args: SamplingArgs
) -> list[Example]:
    new = [example for example in examples if example.place not in split.teachers_answers]
    if any(gather(bool(new))):
        answers = sample(teacher, new, (args.seed, 0), args.changed(temperature=0.0))
        split.teachers_answers |= {example.place: answer for example, answer in zip(new, answers, strict=True)}
    return [example.with_answer(split.teachers_answers[example.place]) for example in examples]


def _answers_scores(predictions: Sequence[Prediction], split: Split) -> Scores:
    scores = mean_scores(predictions)
    if split.task.metric == "accuracy":
        scores |= pass_at_k(predictions)
    return scores | (class_scores(predictions, split.task.classes) if split.task.classes else {})


def agreement(t: Tensor, s: Tensor) -> dict[str, Tensor]:
    """In percent, at each position: whether two models' likeliest tokens are the same, and Σ min(p, q).

    The second is the chance that speculative decoding accepts a token that the student has drafted.
    """
    acceptance = torch.minimum(t.softmax(-1), s.softmax(-1)).sum(-1)
    return {"top1_agreement": 100.0 * (t.argmax(-1) == s.argmax(-1)), "acceptance": 100 * acceptance}


# --- Teachers ---


@torch.no_grad()
def check_teacher(teacher: Any, data: Data, sample: Sample, args: SamplingArgs) -> None:
    """Refuse a teacher that can't do the task, by its answers to 20 to 64 rows that have references."""
    splits = [split for split in (data.dev, data.train, *data.tests.values()) if split and split.task.kind]
    is_wanted = data.train and not (data.train.is_resumed or args.no_baselines) and args.generates_on_dev
    if not splits or not is_wanted or not _can_generate(teacher, args):
        return
    task = splits[0].task
    examples = [e for split in splits if split.task.kind == task.kind for e in split.spread(64) if e.references][:64]
    if len(examples) < 20:
        return
    floor = 5.0 if task.metric == "rougeL" else 100 / len(task.classes) if task.classes else 0.0  # chance, for classes
    scores: list[Scores] = []
    for first in range(4):  # A sound teacher passes on the first quarter.
        own = examples[first::4][rank() :: world_size()]
        found = predict_all(teacher, own if teacher.pair else _retold(own, teacher), sample, args)
        scores += [prediction.scores for prediction in gather_predictions(found) if task.metric in prediction.scores]
        if not scores or fmean(one[task.metric] for one in scores) > floor:
            return
    is_cut_short = args.max_answer_length < UNLIMITED and fmean(one["hit_limit"] for one in scores) > 0.5
    if is_cut_short and not task.classes:
        return
    labelled = args.train if data.train.task.kind else ("LABELLED_ROWS",)
    command = repeated_flags(args.changed(model=teacher.name, train=labelled), "model")
    raise Mistake(
        f"the teacher can't do this task: its {task.metric} is {fmean(one[task.metric] for one in scores):.1f} on "
        f"{len(examples)} rows, and its student would be no better. To go on regardless, give --no-baselines. "
        f"Otherwise fine-tune it, and then give --teacher runs/teacher/best:\n"
        f"  python sft.py {command} --out runs/teacher"
    )
