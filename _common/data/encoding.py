"""From a row to its examples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake, blame
from .examples import Example
from .layouts import alpaca_prompt, standardise
from .tokens import Tokens

Encode = Callable[[Row, bool, Counter[str]], list[Example]]


@dataclass
class Encoder:
    """Turns a row into token ids. Prompt and answer are tokenised apart, so training and sampling see the same ids."""

    model: Tokens
    args: DataArgs
    needs_answer: bool = True  # to train on a row
    needs_prompt: bool = False  # refuse rows of plain text

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        """The row's example, or none if it is dropped. What was cut or dropped is counted in `notes`."""
        standard, answers = standardise(row, self.args, training and self.needs_answer)
        example, end = self._prompt(standard)
        budget = self.args.max_new_tokens
        if answers:
            example.answer = self._ids(answers[0]) + ([] if row.get("unfinished") is True else [end])
        if "text" in standard:
            if self.needs_prompt:
                raise Mistake("a row of plain `text` has no prompt to answer; try --columns prompt=text")
            ids = self._ids((answers or [""])[0], special=True)
            ids += [end] * (ids[-1:] != [end])
            example.prompt, example.answer, budget = ids[:1], ids[1:], budget + self.args.max_prompt_length - 1
        else:
            example.references = [standard["value"]] if standard.get("value") else answers
        if not example.text.strip() and "text" not in standard:
            raise Mistake("the prompt is empty; fill it in or remove the row")
        if training and self.needs_answer and not example.answer and not example.learned:
            notes["dropped for an empty answer"] += 1
            return []
        if (extra := len(example.prompt) - self.args.max_prompt_length) > 0:
            if training and not self.model.seq2seq:
                notes[f"dropped for a prompt over --max-prompt-length {self.args.max_prompt_length}"] += 1
                return []
            notes["with the prompt shortened"] += 1
            head = self.args.max_prompt_length // 2  # The middle goes, so that the task and the closing cue stay.
            del example.prompt[head : head + extra]
            example.learned = [i if i < head else i - extra for i in example.learned if not head <= i <= head + extra]
        if len(example.answer) > budget:
            notes["with the answer cut"] += 1
            del example.answer[budget:]
        if not example.answer and not example.references:
            notes["with no answer"] += 1
        return [example]

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.model.tokenizer.encode(text, add_special_tokens=special)

    def _prompt(self, row: Row) -> tuple[Example, int]:
        """The example without its answer, and the token that is to end the answer."""
        tokenizer, end = self.model.tokenizer, self.model.tokenizer.eos_token_id
        turns = row.get("messages", [])
        if "instruction" in row and (tokenizer.chat_template or self.args.template == "chat"):
            turns = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
        if not turns:
            text = alpaca_prompt(row["instruction"], row["input"]) if "instruction" in row else row.get("prompt", "")
            return Example(self._ids(text, special=True), [], text=text, row=row), end

        # A marker stands in for each earlier reply, to show where the template puts it.
        replies = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        marked = [turn | {"content": "\ue000\ue001"} if turn["role"] == "assistant" else turn for turn in turns]
        if tokenizer.chat_template:
            with blame("the tokenizer's chat template refuses this conversation", Exception):
                frame = tokenizer.apply_chat_template(marked, tokenize=False, add_generation_prompt=True)
            end = self.model.end_of_turn
        else:
            frame = "".join(f"<|{turn['role']}|>\n{turn['content']}\n" for turn in marked) + "<|assistant|>\n"
            frame = frame.replace("\ue001", "\ue001" + tokenizer.eos_token)
        text, *gaps = frame.split("\ue000\ue001")
        if len(gaps) != len(replies):
            raise Mistake("the tokenizer's chat template leaves out or repeats a reply")
        ids, learned = self._ids(text, special=not tokenizer.chat_template), list[int]()
        for reply, gap in zip(replies, gaps, strict=True):
            reply_ids, gap_ids = self._ids(reply), self._ids(gap)
            closing = gap_ids.index(end) + 1 if end in gap_ids[:2] else 0  # Some templates put a space before it.
            learned += range(len(ids), len(ids) + len(reply_ids) + closing)
            ids, text = ids + reply_ids + gap_ids, text + reply + gap
        if self.model.seq2seq:
            ids, learned = self._ids(text, special=True), []
        return Example(ids, [], learned, text, row=row), end
