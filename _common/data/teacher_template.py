"""A student's example as its teacher reads it: the prompt in the teacher's own template, and the student's answer."""

from contextlib import suppress
from dataclasses import replace

from ..distributed import warn_once
from ..errors import Mistake
from .batch import Batch, Example, remove_middle
from .chat_template import THINK
from .encode import Composed, compose
from .layouts import Reading
from .token_ids import ids_after, ids_of
from .tokenizer import Tokens


def retold(example: Example, model: Tokens, answer: str = "") -> Example:
    """The example's prompt, whole, in a model's own template and tokens. `answer` follows it, with no stop token."""
    asked = compose(Reading(example.row), model).example
    ids = ids_after(model.tokenizer, asked.text, asked.prompt, answer)
    return replace(example, prompt=asked.prompt, answer=ids, text=asked.text, learned=[], cue=[])


class TeacherPrompts:
    """For two models with one vocabulary. The tokens that carry loss are the same for both, and in the same order."""

    def __init__(self, student: Tokens, teacher: Tokens) -> None:
        self.student = student
        self.teacher = teacher
        self.differs = student.framing() != teacher.framing()

    def extra_tokens(self, exchanges: int) -> int:
        """How much longer the teacher's template makes a prompt that has so many earlier exchanges."""
        row = {"instruction": "a", "input": "b", "history": [["c", "d"]] * exchanges}
        with suppress(Mistake):
            ours, theirs = (compose(Reading(row), model).example.prompt for model in (self.student, self.teacher))
            return max(0, len(theirs) - len(ours))
        return 0

    def __call__(self, example: Example) -> Example:
        """An example that isn't what its row gives, since a fork has changed it, comes back as it is."""
        if not self.differs or example.row.keys().isdisjoint(("prompt", "messages", "instruction")):
            return example
        try:
            ours = compose(Reading(example.row), self.student)
        except (Mistake, LookupError, TypeError):  # A fork's own encoder may put anything in `row`.
            return example
        given = example.prompt + example.cue
        is_shortened = len(given) < len(ours.example.prompt)
        if is_shortened:
            remove_middle(ours.example, len(given))
        if ours.example.prompt != given:
            return example

        theirs = compose(Reading(example.row), self.teacher)
        retold = Example(theirs.example.prompt, [])
        if example.learned:
            lines_up = example.learned == ours.example.learned and ours.replies.keys() == theirs.replies.keys()
            if is_shortened or not lines_up:
                return example
            retold = _with_replies_of(ours, theirs)
        if is_shortened:
            remove_middle(retold, len(given))
        prompt, cue = self._with_one_reasoning(retold.prompt, example)
        return replace(example, prompt=prompt, cue=cue, learned=retold.learned, text=theirs.example.text)

    def batch(self, batch: Batch) -> Batch:
        """The batch in the teacher's template. It is kept, so that later forward passes needn't make it again."""
        if batch.whole_prompt:
            warn_once("to be compared on a prompt's own tokens, the teacher reads it in the student's template")
            return batch
        if self not in batch.derived:
            batch.derived[self] = batch.with_examples(self)
        return batch.derived[self]

    def _with_one_reasoning(self, prompt: list[int], example: Example) -> tuple[list[int], list[int]]:
        """The teacher's `prompt` and `cue`, with one <think> whether the generation prompt or the answer has it."""
        if "prompt" in example.row and not self.student.takes_as_turn(example.row):
            return prompt, []
        tokenizer = self.student.tokenizer
        variables = example.row.get("chat_template_kwargs", {})
        ours = ids_of(tokenizer, self.student.template_with(variables).opened_reasoning)
        theirs = ids_of(tokenizer, self.teacher.template_with(variables).opened_reasoning)
        if example.cue and prompt[-len(example.cue) :] == example.cue:
            return prompt[: -len(example.cue)], example.cue
        if ours and not theirs and not example.cue:
            return prompt + ours, []
        if theirs and tokenizer.decode(example.answer[:16]).lstrip().startswith(THINK):
            return prompt[: -len(theirs)], theirs
        return prompt, []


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
