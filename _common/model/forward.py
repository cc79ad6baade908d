"""A transformers model's forward pass, from a batch of examples to the hidden states that its head reads."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..data.batch import Batch, Example
from ..distributed import to_device, warn_once
from ..types import Row
from .packed_attention import BY_LAYOUT, PackedRows

Embed = Callable[[Tensor, Tensor], Tensor]  # from ids [B, L] and their embeddings [B, L, D] to the model's input


@dataclass(frozen=True)
class Paths:
    """The fast paths that a network takes. With none of them, it is the model's own forward pass on padded rows."""

    head: bool = False  # Stop before the output head, so that it can be run a chunk at a time.
    packed: bool = False  # Lay the rows end to end.
    flash: bool = False  # Attend within all those rows in one kernel.


class Output(NamedTuple):
    hidden: Tensor  # what `Head` takes: the states, or without `Paths.head` the model's own logits
    states: Tensor | None  # the last hidden states
    balancing_loss: Tensor | None  # of a mixture of experts, with its coefficient


def layers(module: nn.Module) -> list[nn.Module]:
    """The transformer's blocks: the members of its outermost lists."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in layers(child)]


def pad(rows: Sequence[list[int]], left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, [B, L] each. The padding repeats a token of the row, so no pad token is needed."""
    width = max(map(len, rows))
    ids, mask = [], []
    for row in rows:
        padding = row[-1:] * (width - len(row))
        ones, zeros = [1] * len(row), [0] * len(padding)
        ids.append(padding + row if left else row + padding)
        mask.append(zeros + ones if left else ones + zeros)
    return to_device(ids), to_device(mask)


def _no_warning(*_: Any) -> None:
    """transformers looks for the pad token among the ids, which makes the host wait for the GPU."""


class Network(nn.Module):
    """A transformers model and its tuning, split in two before the output head. This is what DDP and FSDP wrap."""

    def __init__(self, hf: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.hf = hf
        self.tuning = nn.ModuleList()
        self.soft_prompts = nn.ParameterDict()  # of --tune prompt: "input", and perhaps "decoder"
        self.prefix: Tensor | None = None  # vectors that go just before every row's tokens
        self.seq2seq: bool = hf.config.is_encoder_decoder
        self.start_token: Any = getattr(hf.config, "decoder_start_token_id", None)
        self.dtype = dtype  # of the computation
        self.stored_dtype: torch.dtype | None = None  # of the files that it was read from
        self.autocasts = True  # Only a network whose weights all have that type can do without.
        self.has_dropout = True
        self.can_end_turn = True  # A frozen head may be unable to tell the template's stop token from others.
        self.paths = Paths()
        self.own_attention: str = hf.config._attn_implementation
        config = hf.config.get_text_config()
        self.has_router = hasattr(config, "output_router_logits") and not self.seq2seq
        self.balances = self.has_router and bool(config.output_router_logits)
        for module in hf.modules():
            if isinstance(module, transformers.PreTrainedModel):
                vars(module)["warn_if_padding_and_no_attention_mask"] = _no_warning

    def take(self, paths: Paths) -> None:
        if paths.packed != self.paths.packed:
            self._set_attention(BY_LAYOUT if paths.packed else self.own_attention)
        self.paths = paths

    def use_attention(self, name: str) -> None:
        """Make another attention function the model's own."""
        self.own_attention = name
        self._set_attention(name)

    def _set_attention(self, name: str) -> None:
        for module in self.hf.modules():
            if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
                module.config._attn_implementation = name

    def tuning_targets(self) -> list[str]:
        """The name of the layer that each module of `tuning` changes."""
        return [getattr(module, "target", "") for module in self.tuning]

    def added_weights(self) -> dict[str, Tensor]:
        return {key: weight.data for key, weight in self.named_parameters() if not key.startswith("hf.")}

    def weights_that_may_idle(self) -> set[Tensor]:
        """The trained weights of experts that are modules of their own, and get a gradient only if a token comes."""
        found: set[Tensor] = set()
        for name, module in [*self.hf.named_modules(), *zip(self.tuning_targets(), self.tuning, strict=True)]:
            if re.search(r"experts\.(expert_)?\d+\b", name):
                found.update(weight for weight in module.parameters() if weight.requires_grad)
        return found

    def autocast(self) -> Any:
        if not self.autocasts or self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.hf.get_input_embeddings().weight.device.type, self.dtype)

    def forward(
        self, batch: Batch, prefix: Tensor | None = None, embed: Embed | None = None, learns: bool = False
    ) -> Output:
        """Hidden states at the batch's answer positions, [N, D]. A pass that `learns` has any balancing loss too."""
        vectors, lead = self.soft_prompt(prefix)
        balances = self.balances and learns
        inputs: Row = {"output_router_logits": True} if balances else {}
        with self.autocast():
            if self.paths.packed:
                # Under dropout each row draws masks of its own, and a router's loss counts every row's tokens.
                share = not (self.training and self.has_dropout) and not balances
                layout, scored = self._packed(batch, lead, share)
                ids = layout.ids
                inputs |= {"position_ids": layout.positions, "layout": layout}
            else:
                ids, mask, scored = self._padded(batch, lead)
                inputs |= self.encode(batch.examples)
                if balances:  # Attention is causal and needs no mask, but the router must not count the padding.
                    inputs["attention_mask"] = mask
            hidden, states, output = self.run(ids, vectors, embed, **inputs)

        if states is not None:
            states = states.flatten(0, 1).index_select(0, scored)
        hidden = states if self.paths.head else hidden.flatten(0, 1).index_select(0, scored)
        return Output(hidden, states, self._balancing_loss(output) if balances else None)

    def _rows(self, batch: Batch, lead: list[int]) -> list[list[int]]:
        """Nothing is predicted from an answer's last token, so it isn't read."""
        return [lead + self.context(example) + example.answer[:-1] for example in batch.examples]

    def _packed(self, batch: Batch, lead: list[int], share: bool) -> tuple[PackedRows, Tensor]:
        """The layout, and where the answer positions are in it. A batch keeps them for its next passes."""
        key = ("packed", len(lead), share, self.paths.flash)
        if key not in batch.derived:
            layout = PackedRows(self._rows(batch, lead), share, self.paths.flash)
            tokens = layout.starts[batch.row] + len(lead) + batch.column
            batch.derived[key] = layout, layout.indices[tokens]
        return batch.derived[key]

    def _padded(self, batch: Batch, lead: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Ids and mask, [B, L] each, and where the answer positions are among those B × L."""
        ids, mask = pad(self._rows(batch, lead))
        column = batch.column + len(lead)
        if self.seq2seq:  # The start token stands in for the whole prompt.
            skipped = to_device([len(example.prompt) - 1 for example in batch.examples])
            column = column - skipped[batch.row]
        return ids, mask, batch.row * ids.shape[1] + column

    def _balancing_loss(self, output: Any) -> Tensor | None:
        loss = getattr(output, "aux_loss", None)
        config = self.hf.config.get_text_config()
        coefficient = getattr(config, "router_aux_loss_coef", getattr(config, "aux_loss_coef", None))
        if not torch.is_tensor(loss) or coefficient is None:
            warn_once(f"the config asks for a balancing loss, but transformers' {config.model_type} gives none")
            return None
        return coefficient * loss.float()

    def run(
        self, ids: Tensor, vectors: Tensor | None = None, embed: Embed | None = None, **inputs: Any
    ) -> tuple[Any, Any, Any]:
        """What `Head` takes, [B, L, D or V]; the last hidden states; and the model's own output."""
        caught = [None]

        def catch(_: nn.Module, hidden: tuple[Any]) -> Tensor:
            caught[0] = hidden[0]
            return hidden[0][:, :0] if self.paths.head else hidden[0]  # Given no positions, the head costs nothing.

        stack = self.hf.get_decoder() if self.seq2seq else self.hf
        head = self.hf.get_output_embeddings()
        inputs.setdefault("use_cache", any(isinstance(value, transformers.Cache) for value in inputs.values()))
        if self.has_router:
            inputs.setdefault("output_router_logits", False)
        with ExitStack() as hooks:
            if head is not None:
                hooks.enter_context(head.register_forward_pre_hook(catch))
            ids = hooks.enter_context(_with_vectors(stack, ids, vectors, embed))
            inputs["decoder_input_ids" if self.seq2seq else "input_ids"] = ids
            output = self.hf(**inputs)
        is_per_token = caught[0] is not None and caught[0].shape[:-1] == ids.shape
        states = caught[0] if is_per_token else None
        return states if self.paths.head else output.logits, states, output

    def context(self, example: Example) -> list[int]:
        """What the model's decoder reads before the answer."""
        return [self.start_token] if self.seq2seq else example.prompt

    def encode(self, examples: Sequence[Example]) -> Row:
        """What an encoder-decoder's decoder needs of the prompts."""
        if not self.seq2seq:
            return {}
        vectors, lead = self.soft_prompt(side="input")
        ids, mask = pad([lead + example.prompt for example in examples])
        encoder = self.hf.get_encoder()
        with _with_vectors(encoder, ids, vectors) as ids:
            encoded = encoder(input_ids=ids, attention_mask=mask)
        return {"encoder_outputs": encoded, "attention_mask": mask}

    def soft_prompt(self, prefix: Tensor | None = None, side: str = "") -> tuple[Tensor | None, list[int]]:
        """The vectors that go before a row, and the ids -1, -2, ... that stand for them in it."""
        own = self.soft_prompts.get(side or ("decoder" if self.seq2seq else "input"))
        parts = [part for part in (prefix, own, self.prefix) if part is not None]
        if not parts:
            return None, []
        vectors = torch.cat(parts)
        return vectors, [-1 - i for i in range(len(vectors))]


@contextmanager
def _with_vectors(stack: Any, ids: Tensor, vectors: Tensor | None, embed: Embed | None = None) -> Iterator[Tensor]:
    """Put `vectors` in place of the negative ids' embeddings, and let `embed` change them all.

    A hook serves whatever the model does with its embeddings next. It reads the ids that aren't its own as 0.
    """
    if vectors is None and embed is None:
        yield ids
        return

    def replace(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        if vectors is not None:
            soft = F.embedding((-1 - ids).clamp(min=0), vectors)
            embedded = torch.where(ids[..., None] < 0, soft.to(embedded.dtype), embedded)
        return embed(ids, embedded).to(embedded.dtype) if embed else embedded

    table = stack.get_input_embeddings()
    with table.register_forward_hook(replace):
        yield ids.where((ids >= 0) & (ids < len(table.weight)), 0)


@contextmanager
def recomputed(net: Network) -> Iterator[None]:
    """Passes made in here keep only each layer's input, and their backward pass runs the layer again."""
    forwards = {layer: layer.forward for layer in layers(net.hf)}
    try:
        for layer, forward in forwards.items():
            layer.forward = partial(checkpoint, forward, use_reentrant=False)
        yield
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward
