"""A model's tokenizer, chat template, stop tokens and context length, which is all that the data needs of it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from ..distributed import say
from ..errors import Mistake, blame
from ..flags import UNLIMITED, Args
from ..hub import at_commit, find_file, read_files
from ..types import Row
from .batch import Example
from .chat_template import THINK, Template
from .prompt_formats import ALPACA_TEMPLATE, COT, OURS, PLAIN_TEMPLATE, literal, template_of
from .token_ids import bytes_of_tokens, frame_of, ids_of

_FILES = ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"]
_FILES += ["tokenizer.model", "spiece.model", "chat_template.json"]


def _load_tokenizer(source: str, args: Args) -> Any:
    with blame(f"can't load a tokenizer from {source} (see --tokenizer)", Exception):
        find_file(source, "tokenizer_config.json")
        name, revision = at_commit(source)
        options = {"revision": revision, "trust_remote_code": args.trust_remote_code}
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Mistake("it is empty")
    return tokenizer


def _choose_tokenizer(own: str, args: Args, trained: bool) -> Any:
    tokenizer = _load_tokenizer(args.tokenizer or own, args)
    if args.tokenizer and not trained:  # A teacher whose own ids differ keeps them, so that the difference shows.
        with suppress(Mistake):
            theirs = _load_tokenizer(own, args)
            if not tokenizer.get_vocab().items() <= theirs.get_vocab().items():
                return theirs
    return tokenizer


def _generation_config(name: str, base: str) -> Any:
    """It has the tokens at which transformers' own sampling would stop."""
    source, revision = at_commit(name if Path(name, "generation_config.json").exists() else base)
    for file in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError, TypeError):
            return transformers.GenerationConfig.from_pretrained(source, file, revision=revision)
    return transformers.GenerationConfig()


class Tokens:
    """The base of `Model`. If `name` holds only a tuning, `base` has the pretrained files and `own` any tokenizer."""

    def __init__(
        self, name: str, base: str, args: Args, *, own: str = "", trained: bool = True, seq2seq: bool = False
    ) -> None:
        self.name = name
        self.args = args
        self.trained = trained
        self.seq2seq = seq2seq
        self.tokenizer = tokenizer = _choose_tokenizer(own or base, args, trained)
        files = [*_FILES, *tokenizer.vocab_files_names.values()]
        self.tokenizer_files = read_files(args.tokenizer or own or base, files)  # to be saved with it
        self.embedded_tokens = len(tokenizer)  # A model may lack the last few, as Gemma 3 lacks its image's.
        self.context = UNLIMITED  # tokens that a row may have; in an encoder-decoder, its prompt and its answer each
        self.reserved_per_turn = 0  # of those, for a teacher whose template is wordier
        self.borrows_template = False  # from its teacher
        self.learnt_template: str | None = tokenizer.chat_template  # to be saved with it
        self.learnt_tokens: list[int] = []  # the added tokens in its training answers

        # What the tokenizer puts around a prompt, and around an encoder-decoder's answer.
        self.start_ids, self.prompt_end_ids = frame_of(tokenizer, "text")
        self.forced_ids: list[int] = []
        self.answer_end_ids: list[int] = []
        if seq2seq:
            with blame(f"the tokenizer of {name} can't encode a target; does it lack its `tgt_lang`?", Exception):
                self.forced_ids, self.answer_end_ids = frame_of(tokenizer, "text_target")

        # The generation config's ids may be those of another vocabulary than that of --tokenizer.
        known = tokenizer.added_tokens_decoder if args.tokenizer else range(len(tokenizer))
        generation = _generation_config(name, base)
        ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        ends = [tokenizer.eos_token_id, *(end for end in ends if end in known)]
        self._configured_ends = [end for end in ends if end is not None]
        if not self._configured_ends:
            raise Mistake(f"{name} has no EOS token, in its tokenizer or its config; add eos_token_id to config.json")
        if tokenizer.eos_token_id is None:
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(self._configured_ends[0])
        # A base model that got a chat template ends its replies on the token that it knows, also once it is saved.
        self.ends_with_eos: bool = getattr(generation, "ends_replies_with_eos", False)
        self._read_template()
        roles = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
        self._not_text = [getattr(tokenizer, f"{role}_token_id") for role in roles]
        self._not_text += self.start_ids + self.forced_ids + self.answer_end_ids

    def _read_template(self) -> None:
        self._templates: dict[str, Template] = {}
        self.template = self.template_with({})
        self.end_of_turn: int = self.tokenizer.eos_token_id
        if self.template.end_of_turn is not None:
            self.end_of_turn = self.template.end_of_turn
        self.stop_ids: list[int] = sorted({*self._configured_ends, *self.template.end_ids})

    def template_with(self, variables: Row) -> Template:
        """The chat template under a row's own `chat_template_kwargs`."""
        key = json.dumps(variables, sort_keys=True, default=str)
        if key not in self._templates:
            name = self.args.tokenizer or self.name
            self._templates[key] = Template(name, self.tokenizer, self.args, self._configured_ends, variables)
        return self._templates[key]

    def adopt(self, chat_template: str | None, stop_ids: Sequence[int]) -> None:
        """Take a teacher's chat template if this model has none, and stop on its stop tokens too."""
        if chat_template and not self.tokenizer.chat_template:
            self.tokenizer.chat_template = self.learnt_template = chat_template
            self.borrows_template = self.ends_with_eos = True
            self._read_template()
            say(f"{self.name} has no chat template, so it takes its teacher's.")
        self.stop_ids = sorted(token for token in {*self.stop_ids, *stop_ids} if token < len(self.tokenizer))

    def template_for(self, student: Tokens) -> str | None:
        """This model's chat template, if the student's tokenizer has the tokens that it writes."""
        text = self.template.sample() + "".join(self.template.ends)
        is_spelt_alike = ids_of(self.tokenizer, text) == ids_of(student.tokenizer, text)
        return self.tokenizer.chat_template if is_spelt_alike else None

    @property
    def may_reason(self) -> bool:
        return self.template.shows_reasoning or THINK in str(self.tokenizer.chat_template)

    def takes_as_turn(self, standard: Row) -> bool:
        """Whether a `prompt` becomes the user's turn. A format string replaces any that we saved as the template."""
        template = str(self.tokenizer.chat_template or "")
        is_replaced = OURS in template and (self.args.template != "auto" or not self.template.shows_text)
        return bool(template) and not (is_replaced or self.args.raw or "raw" in standard)

    def has_rendered(self, text: str) -> bool:
        """Whether a prompt is in this model's chat template already."""
        template = str(self.tokenizer.chat_template or "")
        lead = self.template.lead.partition(THINK)[0].strip()
        if OURS not in template:
            return bool(template and lead) and lead in text
        head = self.template.head.removeprefix(self.tokenizer.decode(self.start_ids)).strip()
        return text.rstrip().endswith(lead) if lead else text.lstrip().startswith(head)

    def learns(self, example: Example, added_tokens: list[int]) -> None:
        """Note the prompt format of a training example, so that the saved model carries it."""
        self.learnt_tokens = added_tokens
        row, own, style = example.row, self.tokenizer.chat_template, self.args.template
        if "messages" in row or ("prompt" in row and self.takes_as_turn(row)):
            ours = None if own else PLAIN_TEMPLATE
        elif "instruction" in row:
            ours = None if own else template_of(COT) if "asks_for_value" in row else ALPACA_TEMPLATE
        elif "prompt" in row and style not in ("auto", "chat"):
            ours = ALPACA_TEMPLATE if style == "alpaca" else template_of(COT if style == "cot" else style)
        else:  # The rows are read as they stand.
            self.learnt_template = None if self.borrows_template else own
            return
        if ours:
            before = self.tokenizer.decode(self.start_ids)
            if ids_of(self.tokenizer, before + example.text) != self.start_ids + ids_of(self.tokenizer, example.text):
                before += " "  # SentencePiece marks the start of a text as it marks a space.
            after = self.tokenizer.decode(self.prompt_end_ids if self.seq2seq else [])
            self.learnt_template = OURS + literal(before) + ours + literal(after)

    def context_for(self, example: Example) -> int:
        turns = len(example.row.get("messages", ())) + 2 * len(example.row.get("history", ()))
        return self.context - self.reserved_per_turn * turns

    def room_after(self, example: Example) -> int:
        """How many tokens of an answer the context has room for."""
        return self.context if self.seq2seq else self.context_for(example) - len(example.prompt) - len(example.cue)

    def sampling_limit(self, example: Example) -> int:
        """The most tokens that may be sampled after this prompt."""
        return max(1, min(example.limit, self.room_after(example)))

    def decode(self, answer: Sequence[int]) -> str:
        """An answer's text, with markers such as <think>, but without what the template puts around every reply."""
        ids = [token for token in answer if token not in self.stop_ids and token not in self._not_text]
        text = str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        return self.template.text_of_reply(text)

    def end_token(self, example: Example) -> int:
        """The stop token for this prompt's answer. A plain prompt may have been through the chat template before."""
        lead = self.template.lead
        is_chat = "prompt" not in example.row or (lead.strip() and example.text.endswith(lead))
        return self.end_of_turn if is_chat else self.tokenizer.eos_token_id

    def token_bytes(self) -> list[bytes]:
        """The raw bytes of each token, by id. Start, stop and padding tokens have none."""
        spellings = bytes_of_tokens(self.tokenizer, {*self._not_text, *self.stop_ids})
        if spellings is None:
            raise Mistake(
                f"the tokenizer of {self.name} is not byte-level BPE, so its tokens have no bytes of their own. "
                "Go through text, with kd.py --seqkd"
            )
        return spellings

    def single_token(self, word: str, option: str) -> int:
        """The id of a word that the flag `option` needs to be one token."""
        ids = self.tokenizer.encode(word, add_special_tokens=False)
        if len(ids) != 1 or ids[0] == self.tokenizer.unk_token_id:
            pieces = self.tokenizer.convert_ids_to_tokens(ids)
            raise Mistake(f"{option}: {word!r} must be one token of {self.name}, but is {pieces}; choose another word")
        return ids[0]

    def framing(self) -> list[Any]:
        """Everything that affects the tokens around a row's own text."""
        template = self.template.behaviour() if self.tokenizer.chat_template else None
        return [template, self.start_ids, self.prompt_end_ids, self.forced_ids, self.answer_end_ids]

    def fingerprint_of_tokens(self) -> str:
        """A hash of the vocabulary, the template and its variables, and the start and stop tokens."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        described = json.dumps([vocabulary, self.framing(), self.template.end_ids])
        return hashlib.sha256(described.encode()).hexdigest()


def tokenizer_difference(teacher: Tokens, student: Tokens) -> str | None:
    """The first of the student's tokens that has another id for the teacher, in words."""
    theirs = teacher.tokenizer.get_vocab()
    ours = student.tokenizer.get_vocab()
    for token in sorted(ours, key=ours.get):
        if theirs.get(token) != ours[token]:
            return f"{token!r} is id {ours[token]} to the student and {theirs.get(token, 'unknown')} to the teacher"
    return None
