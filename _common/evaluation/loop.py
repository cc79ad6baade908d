"""The evaluation of a split: the bookkeeping around a script's own losses and sampling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch, Example
from ..data.splits import Split
from ..distributed import Sums, token_means
from ..flags import SamplingArgs
from ..types import Scores
from .final_answers import judge_all
from .metrics import Prediction, gather_predictions, mean_scores, predict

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
    model: Any, split: Split, losses: Callable[[Batch], Mapping[str, Tensor]], sample: Sample | None, args: SamplingArgs
) -> tuple[Scores, list[Prediction]]:
    """The mean per token of each of `losses` on the references, and the metrics of the answers from `sample`."""
    sums = Sums()
    predictions = []
    for examples in split.shares(args.eval_batch_size):
        for batch in model.micro_batches([example for example in examples if example.answer or example.learned]):
            sums.add(**losses(batch), tokens=batch.answer_tokens)
        if sample:
            predictions += predict_all(model, examples, sample, args)
    predictions = gather_predictions(predictions)
    return {"count": len(split)} | token_means(sums) | mean_scores(predictions), predictions
