"""A student's example as its teacher reads it: the prompt in the teacher's own template, and the student's answer."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ..errors import Mistake
from ..ranks import warn
from .batches import Batch
from .composing import Composed, compose
from .examples import Example, remove_middle
from .layouts import Reading
from .spelling import ids_of
from .template import THINK
from .tokens import Tokens

_warn_once = cache(warn)


class Reteller:
    """For two models with one vocabulary. The tokens that carry loss are the same for both, and in the same order."""

    def __init__(self, student: Tokens, teacher: Tokens) -> None:
        self.student = student
        self.teacher = teacher
        self.differs = student.args.row_format != 1 and student.framing() != teacher.framing()

    def __call__(self, example: Example) -> Example:
        """An example that isn't what its row gives, since a fork has changed it, comes back as it is."""
        if not self.differs or not example.row.keys() & {"prompt", "messages", "instruction"}:
            return example
        try:
            ours = compose(Reading(example.row), self.student)
        except (Mistake, LookupError, TypeError):  # A fork's own encoder may put anything in `row`.
            return example
        budget = self.student.args.max_prompt_length
        is_shortened = len(ours.example.prompt) > budget and len(ours.example.prompt) > len(
            example.prompt + example.cue
        )
        if is_shortened:
            ours.example.cue = list(example.cue)
            del ours.example.prompt[len(ours.example.prompt) - len(example.cue) :]
            remove_middle(ours.example, budget)
        if ours.example.prompt + ours.example.cue != example.prompt + example.cue:
            return example

        theirs = compose(Reading(example.row), self.teacher)
        retold = theirs.example
        if example.learned:
            lines_up = example.learned == ours.example.learned and ours.replies.keys() == theirs.replies.keys()
            if is_shortened or not lines_up:
                return example
            retold = _with_replies_of(ours, theirs)
        else:
            retold.learned = []
        if is_shortened:
            remove_middle(retold, budget)
        prompt = self._with_one_thought(retold.prompt, example)
        return replace(example, prompt=prompt, learned=retold.learned, text=theirs.example.text, cue=[])

    def batch(self, batch: Batch) -> Batch:
        """A batch's examples retold, which is done only once for all its passes."""
        if batch.whole_prompt:
            _warn_once("to be scored on a prompt's own tokens, the teacher reads it in the student's template")
            return batch
        if self not in batch.derived:
            batch.derived[self] = batch.with_examples(self)
        return batch.derived[self]

    def _with_one_thought(self, prompt: list[int], example: Example) -> list[int]:
        """Some generation prompts open the thought, where others leave that to the answer."""
        opened_for_us = self.student.template.opens_thought and not example.cue
        opened_for_them = self.teacher.template.opens_thought
        if opened_for_us == opened_for_them or "prompt" in example.row:
            return prompt
        if opened_for_us:
            return prompt + _opening(self.student)
        opening = _opening(self.teacher)
        if self.student.tokenizer.decode(example.answer[: len(opening) + 1]).lstrip().startswith(THINK):
            return prompt[: -len(opening)]
        return prompt


def _opening(model: Tokens) -> list[int]:
    lead = model.template.lead
    return ids_of(model.tokenizer, lead[lead.rindex(THINK) :])


def _with_replies_of(ours: Composed, theirs: Composed) -> Example:
    """The teacher's prompt, with each earlier reply in the student's tokens."""
    prompt: list[int] = []
    learned: list[int] = []
    done = 0
    for number, places in theirs.replies.items():
        reply = [ours.example.prompt[place] for place in ours.replies[number]]
        prompt += theirs.example.prompt[done : places.start]
        learned += range(len(prompt), len(prompt) + len(reply))
        prompt += reply
        done = places.stop
    return Example(prompt + theirs.example.prompt[done:], [], learned)
