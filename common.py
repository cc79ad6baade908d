"""Gets data and models in and out for plainkd's scripts. It computes no loss, picks no token and steps no optimizer.

1. Flags, ranks and the log       4. Loading and wrapping models      6. The cached forward pass for decoding
2. Rows, templates and batches    5. The parameter-efficient modes    7. The run's folder and its checkpoints
3. Scores against references"""

from __future__ import annotations

import copy
import importlib.util
import inspect
import json
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import datasets
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.integrations import hub_kernels
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

if __package__:  # Installed, the folder beside this file is plainkd._common.
    sys.modules["_common"] = importlib.import_module("._common", __package__)

from _common.aliases import Row, Scores, T
from _common.args import Args, DataArgs, ModelArgs, RunArgs, TuneArgs
from _common.data.batches import Batch, micro_batches, split_in_step
from _common.data.encoding import Encode, Encoder
from _common.data.examples import Example, show_example
from _common.data.files import read_rows
from _common.data.layouts import COT_MARKER
from _common.data.scores import Prediction, gather_predictions, mean_scores, predict, rouge, score_text, words
from _common.data.splits import Data, Split, load_data, load_split, step_indices
from _common.data.tokens import Tokens, tokenizer_difference
from _common.disk import FORMAT_VERSION, read_stored, write_json
from _common.errors import Mistake, blame
from _common.fields import as_text, fill_template
from _common.flags import flag, parse_flags
from _common.ranks import (
    device,
    gather,
    join_ranks,
    on_rank_zero,
    rank,
    say,
    stop,
    sum_over_ranks,
    token_means,
    wait_for_ranks,
    warn,
    world_size,
)
from _common.runs.run import Run

__all__ = [
    "Args",
    "Batch",
    "COT_MARKER",
    "Data",
    "DataArgs",
    "Decoder",
    "Encode",
    "Encoder",
    "Example",
    "FORMAT_VERSION",
    "Logits",
    "Mistake",
    "Model",
    "ModelArgs",
    "Prediction",
    "Row",
    "Run",
    "RunArgs",
    "Scores",
    "Split",
    "T",
    "TuneArgs",
    "as_text",
    "chunked",
    "device",
    "fill_template",
    "flag",
    "gather",
    "gather_predictions",
    "launch",
    "load_data",
    "load_split",
    "mean_scores",
    "micro_batches",
    "on_rank_zero",
    "pair_models",
    "parse_flags",
    "predict",
    "rank",
    "read_rows",
    "rouge",
    "say",
    "score_text",
    "show_example",
    "split_in_step",
    "step_indices",
    "sum_over_ranks",
    "token_means",
    "tokenizer_difference",
    "warn",
    "words",
    "world_size",
]


def launch(main: Callable[[T], None], kind: type[T]) -> None:
    """Join the other ranks, if torchrun started any, and run `main` on the command line's flags."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        if "RANK" in os.environ:
            join_ranks()
        main(parse_flags(kind, description=sys.modules[main.__module__].__doc__))
    except Mistake as mistake:
        stop(str(mistake), status=2)
    except (RuntimeError, MemoryError, OSError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            sys.exit(
                "error: out of memory. Lower --micro-batch-size or --eval-batch-size, or add --parallel fsdp or "
                "--activation-checkpointing, and the run resumes. In a new run, lower --batch-size, "
                "--max-prompt-length or --max-new-tokens, or use --tune lora."
            )
        if isinstance(error, OSError):
            sys.exit(f"error: {error}. What was saved before is whole, and the same command resumes the run.")
        raise
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _compute_dtype(name: str) -> torch.dtype:
    if name == "auto" and torch.cuda.is_available():
        name = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    elif name == "auto":
        name = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name]


def _autocast(weights_on: torch.device, dtype: torch.dtype) -> Any:
    return torch.autocast(weights_on.type, dtype) if dtype.itemsize == 2 else nullcontext()


def _linear(linear: Any, x: Tensor) -> Tensor:
    """A linear layer's output. For a few rows on an x86 CPU, torch's own x @ W.T takes up to four times as long."""
    plain = x.is_cpu and x.dtype == linear.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    rows, matrix = x.shape[:-1].numel(), _matrix(linear)
    if not plain or not 0 < rows <= 64 or not torch.backends.mkl.is_available() or torch.is_grad_enabled():
        return type(linear).forward(linear, x)
    if 1 < rows <= 8 and matrix.numel() <= 2**21 and matrix.is_contiguous():  # too little work to pay oneDNN's set-up
        y = (matrix @ x.reshape(rows, -1).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if linear.bias is None else y + linear.bias
    return torch.ops.mkldnn._linear_pointwise(x, matrix, linear.bias, "none", [], "")  # oneDNN, in place of MKL


def _pad(rows: Sequence[list[int]], on: torch.device, left: bool = False) -> tuple[Tensor, Tensor]:
    """Ids and attention mask, [B, L] each. The padding repeats a token of the row, so no pad token is needed."""
    width = max(map(len, rows))
    ids = [row[-1:] * (width - len(row)) + row if left else row + row[-1:] * (width - len(row)) for row in rows]
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return torch.tensor(ids, device=on), (mask.flip(1) if left else mask).long().to(on)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Row) -> Tensor:
    """[B, heads, Q, D] over [B, key heads, K, D] -> [B, Q, heads, D]. With no mask it is causal."""
    scale, dropout, cap = options.get("scaling") or q.shape[-1] ** -0.5, options["dropout"], options.get("softcap")
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if not cap:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, mask is None, scale=scale).transpose(1, 2)
    scores = (q @ k.mT * scale / cap).tanh() * cap
    mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if mask is None else mask
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (F.dropout(scores.float().softmax(-1), dropout).to(v.dtype) @ v).transpose(1, 2)


class _PackedRows:
    """Rows laid end to end with no padding, as a batch of one. Each attends only to itself.

    Rows that begin alike, under one template or soft prompt, may `share` that beginning, and the model reads it once.
    """

    def __init__(self, rows: Sequence[list[int]], on: torch.device, share: bool = True) -> None:
        self.lengths = [len(row) for row in rows]
        self.starts = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=on)
        self.ids = torch.tensor([list(chain(*rows))], device=on)
        self.positions = torch.cat([torch.arange(length) for length in self.lengths])[None].to(on)
        self.indices = self._firsts = torch.arange(sum(self.lengths), device=on)
        if share:
            known: dict[tuple[int, int], int] = {}  # a token's index in the batch, by the index before it and its id
            indices = []
            for row in rows:
                index = -1
                for token in row:
                    indices.append(index := known.setdefault((index, token), len(known)))
            self.indices = torch.tensor(indices, device=on)  # of each of the rows' tokens, in the batch
            self._firsts = torch.tensor(np.unique(indices, return_index=True)[1], device=on)  # each one's first copy
            self.ids, self.positions = self.ids[:, self._firsts], self.positions[:, self._firsts]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        if len(self._firsts) == len(self.indices):
            return self._attend_by_row(q, k, v, options)
        return self._attend_by_row(self._spread(q), self._spread(k), self._spread(v), options)[:, self._firsts]

    def _spread(self, x: Tensor) -> Tensor:
        """Give each row its copy of the shared tokens. Their gradients add up in fp32, and on a CPU in fixed order."""
        tokens = (x.float() if x.requires_grad else x).transpose(1, 2)
        return tokens.index_select(1, self.indices).transpose(1, 2).to(x.dtype)

    def _attend_by_row(self, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        window, longest = options.get("sliding_window") or math.inf, max(self.lengths)
        plain = not options["dropout"] and not options.get("softcap") and window >= longest
        plain = plain and q.shape[3] == v.shape[3] and q.shape[3] in range(8, 257, 8)  # what flash attention takes
        if plain and q.is_cuda and v.dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0):
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
            q, k, v = (x[0].transpose(0, 1).to(v.dtype).contiguous() for x in (q, k, v))  # [tokens, heads, D]
            causal: Row = {"scale": options.get("scaling"), "window_size": (-1, 0)}
            out: Any = varlen_attn(q, k, v, self.starts, self.starts, longest, longest, **causal)
            return out[None]
        outputs = []
        for row_q, row_k, row_v in zip(*(x.split(self.lengths, 2) for x in (q, k, v)), strict=True):
            mask, length = None, row_q.shape[2]
            if length > window:
                mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - int(window))
            outputs.append(_attention(row_q, row_k, row_v, mask, options))
        return torch.cat(outputs, 1)


def _attend_by_layout(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: None, **options: Any) -> Any:
    """What transformers calls for attention on the fast path. `layout` is packed rows, or the decoder's cache."""
    hidden_window = "sliding_window" not in options and getattr(layer.config, "sliding_window", None)
    if hidden_window or options.get("s_aux") is not None:  # A few tokens would not show these, so refuse them.
        raise NotImplementedError("attention sinks, or a window that only the mask knows of")
    return options["layout"].attend(layer, q, k, v, {"dropout": 0.0} | options).contiguous(), None


transformers.AttentionInterface.register("plainkd_packed", _attend_by_layout)


class _Network(nn.Module):
    """A transformers model and its tuning, cut in two before the output head. This is what DDP and FSDP wrap."""

    def __init__(self, hf: Any) -> None:
        super().__init__()
        self.hf, self.seq2seq = hf, hf.config.is_encoder_decoder
        self.tuning = nn.ModuleList()
        self.soft_prompts = nn.ParameterDict()  # of --tune prompt: "input", and perhaps "decoder"
        self.packed = self.split_head = False  # the fast paths, until _choose_paths has tried them
        self.decoder: type[Decoder] = Decoder
        self.has_dropout = True

    @property
    def device(self) -> torch.device:
        return self.hf.get_input_embeddings().weight.device

    def use_attention(self, name: str) -> None:
        for module in self.hf.modules():
            if isinstance(getattr(module, "config", None), transformers.PretrainedConfig):
                module.config._attn_implementation = name

    def soft_prompt(self, prefix: Tensor | None = None, side: str = "") -> tuple[Tensor | None, list[int]]:
        """The vectors that go before a row, and the ids -1, -2, ... that stand for them in it."""
        own = self.soft_prompts.get(side or ("decoder" if self.seq2seq else "input"))
        vectors = own if prefix is None else prefix if own is None else torch.cat([prefix, own])
        return vectors, [] if vectors is None else list(range(-1, -1 - len(vectors), -1))

    @contextmanager
    def _embedding(self, stack: Any, ids: Tensor, vectors: Tensor | None) -> Iterator[Tensor]:
        """Put the vectors in place of the negative ids' embeddings, whatever the model does with those next."""

        def replace_rows(_: nn.Module, __: Any, embedded: Tensor) -> Tensor | None:
            if vectors is None:
                return None
            return F.embedding((-1 - ids).clamp(min=0), vectors).to(embedded.dtype).where(ids[..., None] < 0, embedded)

        with stack.get_input_embeddings().register_forward_hook(replace_rows):
            yield ids.clamp(min=0)

    def context(self, example: Example) -> list[int]:
        """What the decoder reads before the answer."""
        return [self.hf.config.decoder_start_token_id] if self.seq2seq else example.prompt

    def encode(self, examples: Sequence[Example]) -> Row:
        """What an encoder-decoder's decoder needs of the prompts."""
        if not self.seq2seq:
            return {}
        vectors, lead = self.soft_prompt(side="input")
        ids, mask = _pad([lead + example.prompt for example in examples], self.device)
        with self._embedding(self.hf.get_encoder(), ids, vectors) as ids:
            return {
                "encoder_outputs": self.hf.get_encoder()(input_ids=ids, attention_mask=mask),
                "attention_mask": mask,
            }

    def run(self, ids: Tensor, vectors: Tensor | None = None, **inputs: Any) -> tuple[Tensor, Any]:
        """What the output head would read, [B, L, D], and the model's own output."""
        caught = []

        def catch(_: nn.Module, hidden: tuple[Tensor]) -> Tensor:
            caught.append(hidden[0])
            return hidden[0][:, :0]  # The head gets no positions, and so costs nothing.

        skip_head = self.linear_head.register_forward_pre_hook(catch) if self.linear_head else None
        stack, name = (self.hf.get_decoder(), "decoder_input_ids") if self.seq2seq else (self.hf, "input_ids")
        with skip_head or nullcontext(), self._embedding(stack, ids, vectors) as ids:
            output = self.hf(**{name: ids, "use_cache": False} | inputs)
        return caught[0] if self.split_head else output.logits, output

    def forward(self, batch: Batch, prefix: Tensor | None = None) -> Tensor:
        """Hidden states at the batch's scored positions, [N, D]."""
        vectors, lead = self.soft_prompt(prefix)
        rows = [lead + self.context(example) + example.answer[:-1] for example in batch.examples]
        on = self.device
        row, column = batch.row.to(on), batch.column.to(on) + len(lead)
        if self.packed:
            alike = not (self.training and self.has_dropout)  # Under dropout, each row draws masks of its own.
            layout = _PackedRows(rows, on, share=alike)
            hidden, _ = self.run(layout.ids, vectors, position_ids=layout.positions, layout=layout)
            return hidden[0].index_select(0, layout.indices[layout.starts[row] + column])
        if self.seq2seq:
            column = column - torch.tensor([len(example.prompt) - 1 for example in batch.examples], device=on)[row]
        hidden, _ = self.run(_pad(rows, on)[0], vectors, **self.encode(batch.examples))  # Causal, so no mask.
        return hidden[row, column]

    @property
    def linear_head(self) -> nn.Linear | None:
        """None on the general path, where `forward` gives the model's own logits in place of hidden states."""
        return self.hf.get_output_embeddings() if self.split_head else None

    def head(self, hidden: Tensor) -> Tensor:
        return self.after_head(self.linear_head(hidden)) if self.linear_head else hidden

    def after_head(self, logits: Tensor) -> Tensor:
        """What some models do to their logits: BART adds a bias, Cohere and Granite scale, Gemma 2 caps."""
        config = self.hf.config.get_text_config()
        if hasattr(self.hf, "final_logits_bias"):
            logits = logits + self.hf.final_logits_bias[0]
        if (scale := (getattr(config, "logit_scale", 1) or 1) / (getattr(config, "logits_scaling", 1) or 1)) != 1:
            logits = logits * scale
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits


_PROBES = [Example([5, 3, 6], [4, 7, 5]), Example([5], [6, 3, 4])]  # They begin alike, to try sharing too.


def _agrees(attempt: Callable[[], Tensor], expected: Tensor, dtype: torch.dtype) -> bool:
    try:
        error = (attempt().float() - expected.float()).norm() / expected.float().norm()
    except Exception:  # A model can refuse a path in any way at all.
        return False
    return bool(error < (0.05 if dtype.itemsize == 2 else 1e-3))


def _decode_probes(net: _Network, kind: type[Decoder]) -> Tensor:
    decoder, tokens = kind(net, _PROBES, 3, None), torch.tensor([e.answer for e in _PROBES], device=net.device)
    return torch.stack([decoder.next_logits(x) for x in (None, tokens[:, 0], tokens[:, 1])], 1).flatten(0, 1)


@torch.no_grad()
def _choose_paths(net: _Network, dtype: torch.dtype) -> list[str]:
    """Turn on each fast path that agrees with the model's own forward pass on a few tokens. Returns the others."""
    own = torch.cat([net(Batch([example])) for example in _PROBES])  # [6, V], a row at a time
    agrees = partial(_agrees, expected=own, dtype=dtype)
    if not own.isfinite().all():
        raise Mistake(f"its logits are not finite in {dtype}; try --dtype bf16 or fp32")
    if not agrees(lambda: net(Batch([_PROBES[0].with_answer([4, 3, 3])]))[:1], expected=own[:1]):
        raise Mistake("it looks ahead at later tokens, so it is not a causal language model")
    if type(net.hf.get_output_embeddings()) is nn.Linear:  # Large logits show a soft cap that the model's might not.
        ramp = torch.linspace(-50, 50, own.shape[-1], device=net.device)
        with net.hf.get_output_embeddings().register_forward_hook(lambda _, __, out: ramp.expand_as(out).clone()):
            net.split_head = agrees(lambda: net.after_head(ramp), expected=net(Batch(_PROBES))[0])
    net.split_head = net.split_head and agrees(lambda: net.head(net(Batch(_PROBES))))

    attention, config = net.hf.config._attn_implementation, net.hf.config.get_text_config()
    usual_layers = set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    if net.hf.is_backend_compatible() and usual_layers and not net.seq2seq and attention != "plainkd_prefix":
        net.packed = True
        net.use_attention("plainkd_packed")
        net.packed = agrees(lambda: net.head(net(Batch(_PROBES)))) and agrees(lambda: _decode_probes(net, _SlotDecoder))
        net.use_attention("plainkd_packed" if net.packed else attention)
    if net.packed:
        net.decoder = _SlotDecoder
    elif agrees(lambda: _decode_probes(net, _OwnCacheDecoder)):
        net.decoder = _OwnCacheDecoder
    paths = {"packed rows": net.packed or net.seq2seq, "a chunked output head": net.split_head}
    return [name for name, works in (paths | {"a decoding cache": net.decoder is not Decoder}).items() if not works]


def _layers(module: nn.Module) -> list[nn.Module]:
    """The transformer's blocks: the members of its outermost lists."""
    return list(module) if isinstance(module, nn.ModuleList) else [x for c in module.children() for x in _layers(c)]


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    raise FileNotFoundError(f"it would fetch and run {name} from the Hub; to allow that, add --trust-remote-code")


def _load_pretrained(name: str, config: Any, dtype: torch.dtype, args: ModelArgs) -> Any:
    kind: Any = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if not args.trust_remote_code:  # Some layers fetch a kernel whatever `use_kernels` says, all through this function.
        hub_kernels.get_kernel_hub = _refuse_kernel  # type: ignore[assignment]
    options: Row = {"dtype": dtype, "trust_remote_code": args.trust_remote_code, "use_kernels": False}
    options |= {"attn_implementation": None, "experts_implementation": None}  # A config may name a kernel for these.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default one ignores the cap.
    with blame("can't load the weights", Exception):
        hf, report = kind.from_pretrained(_base_of(name), output_loading_info=True, **options)
    if report["missing_keys"]:
        raise Mistake(f"it lacks a language model's weights, such as {sorted(report['missing_keys'])[0]}")
    try:
        hf.generation_config.validate(strict=True)
    except ValueError:  # We never use these settings, but transformers would refuse to save a model with them.
        hf.generation_config = transformers.GenerationConfig.from_model_config(hf.config)
    _merge_peft_adapter(hf, name)
    return hf


def _dropouts(net: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module that keeps a dropout rate, and under what name."""
    settings = ((module, key, value) for module in net.modules() for key, value in vars(module).items())
    return [(m, key) for m, key, value in settings if type(value) in (int, float) and re.search("dropout|^p$", key)]


def _adjust_layers(hf: nn.Module, dropout: float | None) -> None:
    """Change the modules and not the config, so that a saved model keeps its own settings."""
    for module, key in _dropouts(hf) if dropout is not None else ():
        setattr(module, key, dropout)
    for module in hf.modules():
        for key, value in [*vars(module).items(), *module.named_children()]:
            if isinstance(value, NewGELUActivation):
                setattr(module, key, nn.GELU("tanh"))  # the same function, in one kernel
            elif key == "layerdrop":
                setattr(module, key, 0.0)  # Ranks that skip different layers would wait for each other forever.


class Logits(NamedTuple):
    """Logits that haven't been computed yet, since N x vocabulary is too much to hold. See `chunked`."""

    hidden: Tensor  # [N, D]
    model: Model


class Model(Tokens):
    """A language model, however it is tuned and distributed. Making one checks it; `load` then reads the weights."""

    def __init__(
        self, name: str, args: Args, *, trained: bool = True, seq2seq: bool = False, prefix_length: int = 0
    ) -> None:
        self.dtype = _compute_dtype(args.dtype)
        self.width: int | None = None  # where logits are cut, so that two models' agree in shape
        with blame(f"can't load the model {name}", Exception):
            base = _base_of(name)
            self.config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=args.trust_remote_code)
        super().__init__(name, base, args, trained=trained, seq2seq=seq2seq)
        with blame(name):
            self._check(prefix_length)

    def _check(self, prefix_length: int) -> None:
        args, config = self.args, self.config.get_text_config()
        if self.config.is_encoder_decoder and not self.seq2seq:
            raise Mistake("this script trains decoder-only models. For an encoder-decoder use seq2seq_ft.py")
        if self.seq2seq and not self.config.is_encoder_decoder:
            raise Mistake("this script trains encoder-decoders, such as T5. For a decoder-only model use sft.py")
        if args.cpu_offload and args.parallel != "fsdp":
            raise Mistake("--cpu-offload needs --parallel fsdp")
        if len(self.tokenizer) > config.vocab_size:
            raise Mistake(f"the tokenizer has {len(self.tokenizer)} tokens, the model only {config.vocab_size}")
        stored = _stored_tuning(self.name)
        if stored and self.trained and args.tune not in ("full", stored.tune):
            raise Mistake(f"it was tuned with --tune {stored.tune}. Go on in that mode, or with --tune full")
        self._tuning: TuneArgs = stored or (args if self.trained else TuneArgs())
        soft = prefix_length + (self._tuning.tune == "prompt") * (self._tuning.tune_size or _SIZES["prompt"])
        prompt, answer = args.max_prompt_length + soft, args.max_new_tokens + self._tuning.tune_decoder_size
        needed = max(prompt, answer) if self.seq2seq else prompt + answer
        if needed > (limit := getattr(config, "max_position_embeddings", None) or math.inf):
            raise Mistake(
                f"--max-prompt-length {args.max_prompt_length}, --max-new-tokens {args.max_new_tokens} and {soft} "
                f"soft tokens need {needed} positions, but the model has {limit}. Lower one of them"
            )

    def load(self, folder: Path | None = None) -> None:
        """Read the weights and distribute them. Given a `folder` that `save` wrote, read that one, only to score."""
        name, trained = (str(folder), False) if folder else (self.name, self.trained)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and ours keep changing.
        self._sharded = self.args.parallel == "fsdp"
        if self._sharded and not dist.is_initialized():
            join_ranks(store=dist.HashStore(), rank=0, world_size=1)
        with blame(name):
            net = self._receive(name, trained) if self._sharded else self._build(name, trained, device())
        for layer in _layers(net.hf):
            if self.args.activation_checkpointing:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
            if self.args.compile:
                layer.forward = torch.compile(layer.forward, dynamic=True)
        self._try_graph = net.packed and device().type == "cuda"
        self._net, self._wrapped, self._all_weights = net, net, dict(net.named_parameters())
        self.weights = {key: weight for key, weight in self._all_weights.items() if weight.requires_grad}
        if world_size() > 1:
            wait_for_ranks()
        if trained and not self._sharded and world_size() > 1:
            self._wrapped = DistributedDataParallel(net, gradient_as_bucket_view=True)  # type: ignore[assignment]
            # DDP lays out its buckets anew after one pass. Spend it now, so that a resumed step sums in the same order.
            chunked(lambda logits: {"loss": logits.sum(-1)}, self(Batch([])))["loss"].backward()
            net.zero_grad()

    def _build(self, name: str, trained: bool, on: torch.device) -> _Network:
        args, stored = self.args, _stored_tuning(name)
        tuning = stored or (args if trained else TuneArgs())
        whole = trained and args.tune == "full"
        hf = _load_pretrained(name, self.config, torch.float32 if trained else self.dtype, args)
        _adjust_layers(hf, args.dropout if trained else None)
        net = _Network(hf.requires_grad_(whole))
        torch.manual_seed(args.seed)
        with blame(f"--tune {tuning.tune}"):
            _tune(net, tuning, self.tokenizer)
        net.has_dropout = any(getattr(module, key) for module, key in _dropouts(net))
        if stored:
            net.load_state_dict(load_file(Path(name, "tuning.safetensors")), strict=False)
        for key, weight in net.named_parameters():
            weight.requires_grad &= trained and (key.startswith("hf.") or not whole)
            if not weight.requires_grad and weight.ndim > 1:
                weight.data = weight.data.to(self.dtype)
        with _autocast(on, self.dtype):
            if missed := _choose_paths(net.to(on).eval(), self.dtype):
                say(f"{name} takes the general path, without {' or '.join(missed)}: same results, but slower.")
        total = sum(weight.numel() for weight in net.parameters())
        count = sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
        share = f"{count:,} trainable ({count / total:.3%})" if trained else "frozen"
        say(f"{name}: {total:,} parameters, {share}; {str(self.dtype)[6:]} on {world_size()} x {device().type}")
        # The model's structure with no weights in it, for `_plain_copy` to fill.
        self._shell = copy.deepcopy(net, {id(w): nn.Parameter(w.new_empty(0), False) for w in net.parameters()})
        for linear in self._shell.hf.modules():
            if type(linear) in (nn.Linear, Conv1D):
                linear.forward = partial(_linear, linear)
        return net

    def _receive(self, name: str, trained: bool) -> _Network:
        """FSDP: only rank 0 reads the model. It sends a layer at a time, of which each rank keeps its shard."""
        built = []

        def describe() -> tuple[_Network, list[tuple[torch.Size, bool]]]:
            built.append(self._build(name, trained, torch.device("cpu")))
            return self._shell, [(weight.shape, weight.requires_grad) for weight in built[0].parameters()]

        self._shell, shapes = on_rank_zero(describe)
        net = built[0] if built else copy.deepcopy(self._shell)
        pending = {id(weight): shape for weight, shape in zip(net.parameters(), shapes, strict=True)}
        offload = CPUOffloadPolicy(torch.cuda.is_available()) if self.args.cpu_offload else OffloadPolicy()
        options: Row = {"mesh": dist.device_mesh.init_device_mesh(device().type, (world_size(),))}
        if self.dtype != torch.float32:  # Otherwise autocast would keep a whole copy of each layer for the backward.
            options["mp_policy"] = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for block in (*_layers(net.hf), net):
            for weight in (weight for weight in block.parameters() if not isinstance(weight, DTensor)):
                shape, weight.requires_grad = pending[id(weight)]
                weight.data = (weight.data if built else weight.new_empty(shape)).to(device()).contiguous()
                dist.broadcast(weight.data, 0)
            # The root keeps the embedding and the head, which `chunked` needs after the forward pass has returned.
            fully_shard(block, reshard_after_forward=block is not net, offload_policy=offload, **options)
        return net

    def __call__(self, batch: Batch, prefix: Tensor | None = None, dropout: bool = False) -> Logits:
        """Logits at the batch's scored positions. `prefix`, [m, D], goes before every row's input embeddings."""
        if self._net.training != dropout:
            self._net.train(dropout)
        with _autocast(device(), self.dtype):
            return Logits((self._wrapped if torch.is_grad_enabled() else self._net)(batch, prefix), self)

    def head(self, hidden: Tensor) -> Tensor:
        """All the logits of a few positions, computed in float32: [n, D] -> [n, V]. For many, use `chunked`."""
        if linear := self._net.linear_head:
            bias = None if linear.bias is None else linear.bias.float()
            hidden = F.linear(hidden.float(), linear.weight.float(), bias)
        return self._logits(hidden)

    def _project(self, hidden: Tensor) -> Tensor:
        with torch.no_grad(), _autocast(device(), self.dtype):
            return _linear(self._net.linear_head, hidden.detach()) if self._net.linear_head else hidden.detach()

    def _logits(self, raw: Tensor) -> Tensor:
        logits = self._net.after_head(raw.float()) if self._net.split_head else raw.float()
        return logits if self.width is None else logits[:, : self.width]

    def accumulate(self, batches: Sequence[T]) -> Iterator[T]:
        """Go through a step's micro-batches, after which the gradients are averaged over the ranks."""
        for i, batch in enumerate(batches, 1):
            wait = isinstance(self._wrapped, DistributedDataParallel) and i < len(batches)
            with self._wrapped.no_sync() if wait else nullcontext():  # type: ignore[operator]
                yield batch

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        """The input embeddings of some tokens, [len(ids), D]."""
        net: Any = self._net
        if self._sharded:
            net.unshard()
        return net.hf.get_input_embeddings()(torch.tensor(ids, device=device()))

    @contextmanager
    def _plain_copy(self, dtype: torch.dtype, on: torch.device, wanted: bool = True) -> Iterator[_Network]:
        """The model with whole weights and no wrappers. Weights that need no cast or gathering are shared."""
        try:
            for key, slot in self._shell.to(on).named_parameters():
                weight = self._all_weights[key].detach()
                if isinstance(weight, DTensor):
                    weight = DTensor.full_tensor(weight.to(device(), dtype))  # type: ignore[arg-type]
                if wanted:
                    slot.data = weight.to(on, dtype)
            yield self._shell
        finally:
            for slot in self._shell.parameters():
                slot.data = slot.new_empty(0)

    @contextmanager
    def decoder(self, examples: Sequence[Example], steps: int) -> Iterator[Decoder]:
        """A decoder for these prompts. All ranks must enter; after that none waits for another, even under FSDP."""
        with self._plain_copy(self.dtype, device()) as net, torch.no_grad():
            if self._try_graph:  # Not at load, where under FSDP no GPU has the whole model.
                self._try_graph, eager = False, _decode_probes(net, _SlotDecoder)
                if _agrees(lambda: _decode_probes(net, _GraphDecoder), eager, self.dtype):
                    net.decoder = _GraphDecoder
                else:
                    say(f"{self.name} decodes without a CUDA graph: same results, but slower.")
            yield net.decoder(net, examples, steps, self.width)

    def save(self, folder: Path) -> None:
        """Write the model so that transformers loads it, or if its tuning can't be merged, so that we do."""
        with self._plain_copy(torch.float32, torch.device("cpu"), wanted=rank() == 0) as net:
            if rank() == 0:
                self.tokenizer.save_pretrained(folder)
                _save_tuned(net, self._tuning, self.name, folder)


def pair_models(teacher: Model, student: Model) -> None:
    """Make sure that a token id means the same to both, and let them agree on where logits and answers end."""
    if difference := tokenizer_difference(teacher, student):
        raise Mistake(
            f"the tokenizers of --teacher and --student differ, so their logits can't be compared: {difference}. "
            "Choose models that share one, or go through text with kd.py --seqkd"
        )
    if teacher.config.get_text_config().vocab_size != student.config.get_text_config().vocab_size:
        teacher.width = student.width = len(student.tokenizer)
    if teacher.stop_ids != student.stop_ids:
        warn(f"the teacher's end tokens are {teacher.stop_ids}, the student's {student.stop_ids}; answers stop on any")
    teacher.stop_ids = student.stop_ids = sorted({*teacher.stop_ids, *student.stop_ids})


_CHUNK_LOGITS = {"cpu": 3 * 2**20, "cuda": 2**26}  # how many logits of one model exist at a time


class _KnownGradient(torch.autograd.Function):
    """A value whose gradients with respect to some tensors have been worked out already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # The loss may outlive this pass, but these must not.
        return None, None, *(gradient.mul_(upstream) for gradient in gradients)


def chunked(function: Callable[..., dict[str, Tensor]], learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Sum `function(learner, *fixed)` over all positions, with only a chunk of the logits in memory at a time.

    `function` gets [n, V] for each Logits and [n] for each tensor, and returns named values per position.
    The one named "loss" carries gradient, to the learner alone. It is taken chunk by chunk, so no logits are kept.
    """
    hidden, model = learner
    head, learns = model._net.linear_head, hidden.requires_grad and torch.is_grad_enabled()
    inputs = [hidden, *(weight for weight in (head.parameters() if head else ()) if weight.requires_grad)]
    gradients = {x: torch.zeros_like(x, dtype=torch.float32) for x in inputs if learns}
    size = max(1, _CHUNK_LOGITS[device().type] // model.config.get_text_config().vocab_size)
    sums: dict[str, Any] = Counter()
    for start in range(0, max(1, len(hidden)), size):
        chunk = slice(start, start + size)
        others = [
            x.model._logits(x.model._project(x.hidden[chunk])) if isinstance(x, Logits) else x[chunk] for x in fixed
        ]
        raw = model._project(hidden[chunk])
        if raw.dtype == torch.float16:  # The loss scale comes later, and until then small gradients would vanish.
            raw = raw.float()
        raw.requires_grad_(learns)
        values = function(model._logits(raw), *others)
        sums.update({name: value.detach().sum() for name, value in values.items()})
        if learns:
            (gradient,) = torch.autograd.grad(values["loss"].sum(), raw)
            gradients[hidden][chunk] = _through_head(head, hidden[chunk], gradient, gradients) if head else gradient
    if learns:
        sums["loss"] = _KnownGradient.apply(sums["loss"], list(gradients.values()), *gradients)
    return dict(sums)


@torch.no_grad()
def _through_head(head: nn.Linear, hidden: Tensor, upstream: Tensor, gradients: dict[Tensor, Tensor]) -> Tensor:
    """A linear layer's backward pass, adding in place where autograd would make a new [V, D] for every chunk."""
    if head.weight in gradients and upstream.dtype == torch.float32:
        gradients[head.weight].addmm_(upstream.T, hidden.float())
    elif head.weight in gradients:
        gradients[head.weight] += upstream.T @ hidden.to(upstream.dtype)
    if head.bias in gradients:
        gradients[head.bias] += upstream.sum(0)
    return upstream @ head.weight.to(upstream.dtype)


_SIZES = {"lora": 8, "prompt": 16, "prefix": 16, "adapter": 64}


_LINEAR_NAMES = {  # what the model families call each projection
    "q": "q_proj|q|c_attn|query_key_value",
    "k": "k_proj|k|c_attn|query_key_value",
    "v": "v_proj|v|c_attn|query_key_value",
    "o": "o_proj|out_proj|o|attn.c_proj|attention.dense|self_attn.dense",
    "gate": "gate_proj|wi_0",
    "up": "up_proj|c_fc|fc1|dense_h_to_4h|wi|wi_1",
    "down": "down_proj|mlp.c_proj|fc2|dense_4h_to_h|wo",
}


def _matrix(linear: Any) -> Tensor:
    """A view of the weight as [out, in]. GPT-2 stores it transposed."""
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def _set_matrix(linear: Any, matrix: Tensor) -> None:
    linear.weight.data = (matrix.T if isinstance(linear, Conv1D) else matrix).to(linear.weight.dtype).contiguous()


def _find(hf: Any, place: str, cross_attention: bool = True) -> list[tuple[str, Any, Tensor]]:
    """Every projection of one kind: its name, its layer, and which of the layer's outputs are its own."""
    found = []
    for name, linear in hf.named_modules():
        if not isinstance(linear, nn.Linear | Conv1D) or not re.search(rf"\d\.(.*\.)?({_LINEAR_NAMES[place]})$", name):
            continue
        outputs, (width, inputs) = torch.arange(len(_matrix(linear))), _matrix(linear).shape
        if name.endswith(("c_attn", "query_key_value")):  # Q, K and V fused: end to end in GPT-2, by head in GPT-NeoX
            if width != 3 * inputs:
                raise Mistake(f"can't tell queries, keys and values apart in {name}; use --tune full")
            heads = 1 if name.endswith("c_attn") else hf.config.num_attention_heads
            outputs = outputs.view(heads, 3, -1)[:, "qkv".index(place)].flatten()
        if cross_attention or not re.search("EncDecAttention|encoder_attn", name):
            found.append((name, linear, outputs))
    if not found:
        raise Mistake(f"{type(hf).__name__} has no {place!r} projections that we know; use another mode")
    return found


class _LoRA(nn.Module):
    """y + (alpha / r) B A dropout(x)"""

    outputs: Tensor

    def __init__(self, name: str, linear: Any, outputs: Tensor, rank: int, args: TuneArgs) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, _matrix(linear).shape
        self.scale, self.dropout = (args.tune_alpha or rank) / rank, nn.Dropout(args.tune_dropout)
        self.a = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(len(outputs), rank))
        self.register_buffer("outputs", outputs, persistent=False)
        linear.register_forward_hook(self._add)

    def whole_b(self) -> Tensor:
        return self.b.new_zeros(self.width, len(self.a)).index_copy(0, self.outputs, self.b)

    def _add(self, _: nn.Module, x: tuple[Tensor], y: Tensor) -> Tensor:
        return y + F.linear(F.linear(self.dropout(x[0]), self.a), self.scale * self.whole_b())

    def merge(self, linear: Any) -> None:
        _set_matrix(linear, _matrix(linear) + self.scale * self.whole_b() @ self.a)


class _IA3(nn.Module):
    """A learned factor on each of a layer's `outputs`, or with none given, on each of its inputs."""

    outputs: Tensor | None

    def __init__(self, name: str, linear: Any, outputs: Tensor | None) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, _matrix(linear).shape
        self.factors = nn.Parameter(torch.ones(inputs if outputs is None else len(outputs)))
        self.register_buffer("outputs", outputs, persistent=False)
        if outputs is None:
            linear.register_forward_pre_hook(self._scale_input)
        else:
            linear.register_forward_hook(self._scale_output)

    def _scale_input(self, _: nn.Module, x: tuple[Tensor]) -> Tensor:
        return (x[0] * self.factors).to(x[0].dtype)

    def _scale_output(self, _: Any, __: Any, y: Tensor) -> Tensor:
        assert self.outputs is not None
        return (y * self.factors.new_ones(self.width).index_copy(0, self.outputs, self.factors)).to(y.dtype)

    def merge(self, linear: Any) -> None:
        if self.outputs is None:
            return _set_matrix(linear, _matrix(linear) * self.factors)
        _set_matrix(linear, self._scale_output(None, None, _matrix(linear).T).T)
        if linear.bias is not None:
            linear.bias.data = self._scale_output(None, None, linear.bias.data)


class _Adapter(nn.Module):
    """y + scale * up(activation(down(x))), where y leaves the layer `after`, and x is y or else enters `beside`."""

    def __init__(self, network: nn.Module, after: nn.Module, beside: nn.Module | None = None, scale: int = 1) -> None:
        super().__init__()
        self.network, self.scale, self.waiting = network, scale, list[Tensor]()
        after.register_forward_hook(self._add)
        if beside is not None:
            beside.register_forward_pre_hook(self._remember)

    def _remember(self, _: nn.Module, x: tuple[Tensor]) -> None:
        self.waiting = [x[0]]

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.scale * self.network(self.waiting.pop() if self.waiting else y).to(y.dtype)


class _KroneckerLinear(nn.Module):
    """Compacter's layer, whose weight is the sum over i of A_i ⊗ u_i v_iᵀ. All layers share the A_i."""

    def __init__(self, inputs: int, outputs: int, shared: nn.Parameter) -> None:
        super().__init__()
        self.shared, n = shared, len(shared)
        self.u, self.v = (  # Xavier-uniform, each vector on its own
            nn.Parameter(torch.empty(n, size).uniform_(-1, 1) * math.sqrt(6 / (size + 1)))
            for size in (inputs // n, outputs // n)
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ torch.einsum("nab,ni,no->aibo", self.shared, self.u, self.v).reshape(x.shape[-1], -1) + self.bias


class _Bias(nn.Module):
    """BitFit's new bias, for a layer that has none."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(linear.out_features))
        linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype)


class _Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width))

    def forward(self, _: None) -> Tensor:
        return self.table


def _attend_with_prefix(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attention with learned keys and values in front. They are never cached, so checkpointing can't lose them."""
    bias = q.new_zeros(1, 1, 1, k.shape[2]) + sum(x for x in (mask, options.get("position_bias")) if x is not None)
    for prefix in getattr(layer, "tuned_prefix", ()):
        rows = prefix(None).unflatten(1, (2, k.shape[1], -1)).permute(1, 2, 0, 3)  # [2, heads, m, D]
        k, v = (
            torch.cat([new.to(x.dtype).expand(len(x), -1, -1, -1), x], 2) for new, x in zip(rows, (k, v), strict=True)
        )
        bias = F.pad(bias, (rows.shape[2], 0))
    return _attention(q, k, v, bias.to(q.dtype), {"dropout": 0.0} | options).contiguous(), None


transformers.AttentionInterface.register("plainkd_prefix", _attend_with_prefix)


transformers.AttentionMaskInterface.register("plainkd_prefix", eager_mask)


def _add_prompts(net: _Network, args: TuneArgs, tokenizer: Any) -> None:
    if args.tune_decoder_size and not net.seq2seq:
        raise Mistake("--tune-decoder-size is for encoder-decoders")
    if not (ids := tokenizer.encode(args.tune_init, add_special_tokens=False)):
        raise Mistake("--tune-init has no tokens")
    for side, length in (("input", args.tune_size or _SIZES["prompt"]), ("decoder", args.tune_decoder_size)):
        if length:
            start = net.hf.get_input_embeddings()(torch.tensor((ids * length)[:length])).detach().float()
            net.soft_prompts[side] = nn.Parameter(torch.randn_like(start) if args.tune_init == "random" else start)


def _add_prefixes(net: _Network, args: TuneArgs) -> None:
    if not net.hf._can_set_attn_implementation():
        raise Mistake(f"{type(net.hf).__name__} computes attention in a way of its own; use another mode")
    net.use_attention("plainkd_prefix")
    length, hidden, width = args.tune_size or _SIZES["prefix"], args.tune_bottleneck, net.hf.config.hidden_size
    shared = nn.Sequential(_Table(length, width), nn.Linear(width, hidden), nn.Tanh()) if hidden else None
    for name, _, keys in _find(net.hf, "k", cross_attention=False):
        prefix = nn.Sequential(shared, nn.Linear(hidden, 2 * len(keys))) if shared else _Table(length, 2 * len(keys))
        net.tuning.append(prefix)
        net.hf.get_submodule(name.rpartition(".")[0]).tuned_prefix = (prefix,)  # in a tuple, so not a submodule


def _add_adapters(net: _Network, args: TuneArgs) -> None:
    downs = [linear for _, linear, _ in _find(net.hf, "down")]
    width, n = len(_matrix(downs[0])), args.tune_factors
    if args.tune == "parallel-adapter":
        size = args.tune_size or width // 2
        for (_, up, _), down in zip(_find(net.hf, "up"), downs, strict=True):
            first, second = nn.Linear(width, size), nn.Linear(size, width)
            for weight in (first.bias, second.weight, second.bias):
                nn.init.zeros_(weight)
            net.tuning.append(_Adapter(nn.Sequential(first, nn.ReLU(), second), down, beside=up, scale=4))
        return
    size = args.tune_size or _SIZES.get(args.tune) or n * max(1, width // 64 // n)
    if args.tune == "compacter" and (width % n or size % n):
        raise Mistake(f"--tune-factors {n} must divide the model's width, {width}, and --tune-size, {size}")
    shared = nn.Parameter(torch.randn(n, n, n) * 1e-4)
    for after in [linear for _, linear, _ in _find(net.hf, "o", cross_attention=False)] + downs:
        if args.tune == "compacter":
            network = [_KroneckerLinear(width, size, shared), nn.GELU(), _KroneckerLinear(size, width, shared)]
        else:
            network = [first := nn.Linear(width, size), nn.SiLU(), second := nn.Linear(size, width)]
            nn.init.normal_(first.weight, std=0.02)
            for weight in (first.bias, second.weight, second.bias):  # so that the model starts unchanged
                nn.init.zeros_(weight)
        net.tuning.append(_Adapter(nn.Sequential(*network), after))


def _tune(net: _Network, args: TuneArgs, tokenizer: Any) -> None:
    """Add a mode's weights. They act through hooks, so the model's own modules and their names stay as they were."""
    hf = net.hf
    if args.tune == "lora":
        size = args.tune_size or _SIZES["lora"]
        places = dict.fromkeys(args.tune_targets)
        net.tuning.extend(_LoRA(*found, size, args) for place in places for found in _find(hf, place))
    elif args.tune == "ia3":
        net.tuning.extend(_IA3(*found) for place in "kv" for found in _find(hf, place))
        net.tuning.extend(_IA3(name, linear, None) for name, linear, _ in _find(hf, "down"))
    elif args.tune == "bitfit":
        linears = [module for layer in _layers(hf) for module in layer.modules() if isinstance(module, nn.Linear)]
        net.tuning.extend(_Bias(linear) for linear in linears if linear.bias is None)
        for name, weight in hf.named_parameters():
            weight.requires_grad |= name.endswith(".bias")
    elif args.tune == "prompt":
        _add_prompts(net, args, tokenizer)
    elif args.tune == "prefix":
        _add_prefixes(net, args)
    elif args.tune != "full":
        _add_adapters(net, args)


def _save_tuned(net: _Network, args: TuneArgs, source: str, folder: Path) -> None:
    if args.tune == "lora":
        _save_peft_adapter(net, args, source, folder / "adapter")
    if args.tune in ("lora", "ia3"):
        for module in list[Any](net.tuning):
            module.merge(net.hf.get_submodule(module.target))
    elif own := {key: weight.data for key, weight in net.named_parameters() if not key.startswith("hf.")}:
        save_file(own, folder / "tuning.safetensors")
        flags = {f.name: getattr(args, f.name) for f in fields(TuneArgs)}
        write_json(folder / "tuning.json", {"format_version": FORMAT_VERSION, "flags": flags})
        folder /= "base"  # Out of from_pretrained's sight, which would load it without the tuning and say nothing.
    net.hf.save_pretrained(folder)


def _save_peft_adapter(net: _Network, args: TuneArgs, source: str, folder: Path) -> None:
    """PEFT updates a fused layer as a whole, so our updates to its parts are stacked into one of higher rank."""
    parts = defaultdict(list)
    for module in list[Any](net.tuning):
        parts[module.target].append(module)
    rank, tensors = max(sum(len(m.a) for m in modules) for modules in parts.values()), {}
    for target, modules in parts.items():
        a, b = torch.cat([m.a for m in modules]), torch.cat([m.whole_b() for m in modules], 1)
        tensors[f"base_model.model.{target}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{target}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if net.seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(source) if Path(source).exists() else source,
        "target_modules": list(parts),
        "r": rank,
        "lora_alpha": rank * modules[0].scale,
        "lora_dropout": args.tune_dropout,
        "fan_in_fan_out": isinstance(net.hf.get_submodule(target), Conv1D),
    }
    write_json(folder / "adapter_config.json", config)


def _stored_tuning(name: str) -> TuneArgs | None:
    return TuneArgs(**read_stored(path)["flags"]) if (path := Path(name, "tuning.json")).exists() else None


def _base_of(name: str) -> str:
    """Where a model's pretrained weights are, if `name` holds only what was added to them."""
    if (path := Path(name, "adapter_config.json")).exists():
        return _base_of(json.loads(path.read_text("utf-8"))["base_model_name_or_path"])
    return str(Path(name, "base")) if Path(name, "tuning.json").exists() else name


def _merge_peft_adapter(hf: Any, name: str) -> None:
    if not (path := Path(name, "adapter_config.json")).exists():
        return
    config = json.loads(path.read_text("utf-8"))
    _merge_peft_adapter(hf, config["base_model_name_or_path"])
    with blame("can't read the adapter", Exception):
        tensors = load_file(Path(name, "adapter_model.safetensors"))
    odd = [key for key in tensors if not re.search(r"\d\..*\.lora_[AB]\.weight$", key)]
    odd += [key for key in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens") if config.get(key)]
    if (
        config["peft_type"] != "LORA"
        or odd
        or str(config.get("init_lora_weights")) not in ("True", "False", "gaussian")
    ):
        raise Mistake(f"only a plain LoRA inside the layers can be read {odd[:1]}; merge it with peft first")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    for key in (key for key in tensors if key.endswith("lora_A.weight")):
        linear = hf.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        update = tensors[key.replace("lora_A", "lora_B")].float() @ tensors[key].float()
        _set_matrix(linear, _matrix(linear) + scale * update)


class Decoder:
    """Gives each row's next logits; the caller picks the tokens. This one has no cache, and so fits any model."""

    def __init__(self, net: _Network, examples: Sequence[Example], steps: int, width: int | None) -> None:
        self._net, self._examples, self._steps, self._width = net, examples, steps, width
        self.history = _pad([net.context(e) for e in examples] or [[0]], net.device, left=True)[0]  # [B, so far]
        self._taken = 0

    def next_logits(self, tokens: Tensor | None) -> Tensor:
        """[B, V] after the prompts (`tokens` is None) or after one more token for each row, [B]."""
        if tokens is not None:
            self.history, self._taken = torch.cat([self.history, tokens[:, None]], 1), self._taken + 1
        hidden = self._prefill() if tokens is None else self._step(tokens)
        return self._net.head(hidden)[:, : self._width].float()

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. A row may be named more than once."""
        self.history, self._examples = self.history[rows], [self._examples[row] for row in rows.tolist()]

    def drop_finished(self, running: Tensor) -> Tensor | slice:
        """Drop the rows that aren't running, when that pays. Returns the rows that stay, in their new order."""
        if running.is_cuda and self._taken % 16:  # Looking at `running` makes the host wait for the GPU.
            return slice(None)
        count = int(running.sum())
        if count > (len(running) // 2 if running.is_cuda else len(running) - 1):
            return slice(None)
        rows = torch.arange(count, device=running.device)
        rows[~running[:count]] = running[count:].nonzero()[:, 0] + count  # The last fill the holes, so few move.
        if count:
            self.keep(rows)
        return rows

    def _prefill(self) -> Tensor:
        answers = self.history[:, self.history.shape[1] - self._taken :].tolist()
        batch = Batch([e.with_answer([*answer, 0]) for e, answer in zip(self._examples, answers, strict=True)])
        return self._net(batch)[self._taken :: self._taken + 1]

    def _step(self, tokens: Tensor) -> Tensor:
        return self._prefill()


class _OwnCacheDecoder(Decoder):
    """The general path: rows padded on the left, and whatever cache the model makes for itself."""

    def _prefill(self) -> Tensor:
        net = self._net
        vectors, lead = net.soft_prompt()
        ids, self._mask = _pad([lead + net.context(example) for example in self._examples], net.device, left=True)
        self._carried = net.encode(self._examples)
        self._takes_positions = "position_ids" in inspect.signature(net.hf.forward).parameters
        return self._run(ids, vectors)

    def _step(self, tokens: Tensor) -> Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None], None)

    def _run(self, ids: Tensor, vectors: Tensor | None) -> Tensor:
        inputs = {"attention_mask": self._mask, "use_cache": True} | self._carried
        if self._takes_positions:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        hidden, output = self._net.run(ids, vectors, **inputs)
        name = next(key for key in output if key in ("cache", "past_key_values"))  # by the version of transformers
        self._cache = self._carried[name] = output[name]
        return hidden[:, -1]

    def keep(self, rows: Tensor) -> None:
        before = self._examples
        super().keep(rows)
        self._mask = self._mask[rows]
        if not self._net.seq2seq:
            return self._cache.reorder_cache(rows)
        self._cache.self_attention_cache.reorder_cache(rows)
        if list(map(id, before)) != list(map(id, self._examples)):  # Beams mostly swap within one prompt.
            self._cache.cross_attention_cache.reorder_cache(rows)
            encoded = self._carried["encoder_outputs"]
            self._carried["encoder_outputs"] = type(encoded)(last_hidden_state=encoded.last_hidden_state[rows])
            self._carried["attention_mask"] = self._carried["attention_mask"][rows]


class _SlotDecoder(Decoder):
    """The fast path: packed prompts, then a cache that is allocated once and has a position for each row."""

    def _prefill(self) -> Tensor:
        net = self._net
        vectors, lead = net.soft_prompt()
        packed = self._packed = _PackedRows([lead + example.prompt for example in self._examples], net.device)
        self._slots: dict[nn.Module, Tensor] = {}  # for each layer, [2, B, key heads, positions, D]
        self._position = packed.starts.diff().long()  # [B], where each row's next token goes
        self._rows = torch.arange(len(self._position), device=net.device)
        self._owner = self._rows.repeat_interleave(self._position)  # the row of each of the prompts' tokens
        hidden, _ = net.run(packed.ids, vectors, position_ids=packed.positions, layout=self)
        return hidden[0, packed.indices[packed.starts[1:] - 1]]

    def _step(self, tokens: Tensor) -> Tensor:
        return self._advance(tokens, int(self._position.max()) + 1)

    def _advance(self, tokens: Tensor, filled: int) -> Tensor:
        self._age = self._position[:, None, None, None] - torch.arange(filled, device=tokens.device)  # of each slot
        self._visible = self._age >= 0
        hidden, _ = self._net.run(tokens[:, None], position_ids=self._position[:, None], layout=self)
        self._position.add_(1)
        return hidden[:, 0]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        new = torch.stack([k.to(v.dtype), v])  # [2, B, key heads, tokens, D]
        if layer not in self._slots:
            length = max(self._packed.lengths) + self._steps
            self._slots[layer] = v.new_zeros(2, len(self._rows), v.shape[1], length, v.shape[3])
            indices = self._packed.indices
            prompts = new[:, 0].permute(2, 0, 1, 3)[indices]  # [tokens, 2, key heads, D]
            self._slots[layer][:, self._owner, :, self._packed.positions[0, indices]] = prompts
            return self._packed.attend(layer, q, k, v, options)
        self._slots[layer][:, self._rows, :, self._position] = new[:, :, :, 0].transpose(0, 1)
        keys, values = self._slots[layer][:, :, :, : self._age.shape[-1]]
        window = options.get("sliding_window")
        visible = self._visible & (self._age < window) if window else self._visible
        grouped = q.reshape(len(q), keys.shape[1], -1, q.shape[3])  # Heads that share keys pose as several queries.
        return _attention(grouped, keys, values, visible, options).transpose(1, 2).reshape(len(q), 1, q.shape[1], -1)

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        grows, self._rows = len(rows) > len(self._rows), torch.arange(len(rows), device=rows.device)
        self._position, moved = self._position[rows], (rows != self._rows).nonzero()[:, 0]
        for layer, slots in self._slots.items():
            if not grows:
                slots[:, moved] = slots[:, rows[moved]]
            self._slots[layer] = slots[:, rows] if grows else slots[:, : len(rows)]


class _GraphDecoder(_SlotDecoder):
    """The same on a GPU, where launching a step's kernels takes longer than running them: record once, then replay."""

    _graph: torch.cuda.CUDAGraph | None = None

    def _step(self, tokens: Tensor) -> Tensor:
        if self._graph is not None:
            self._tokens.copy_(tokens)
            self._graph.replay()
            return self._hidden
        length = max(self._packed.lengths) + self._steps
        hidden = self._advance(tokens, length)  # A real step, which also warms up the kernels. Recording runs nothing.
        self._tokens: Tensor = tokens.clone()
        self._graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(self._graph, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), recording:  # A failed recording leaves its stream on.
            self._hidden: Tensor = self._advance(self._tokens, length)
        return hidden

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self._graph = None
