"""From a model's name to its network in main memory, and back to a folder."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..args import ModelArgs, TuneArgs
from ..data.tokens import Tokens
from ..errors import Mistake, blame
from ..ranks import say, warn
from . import pretrained
from .exports import base_of, load_tuning, save_tuned, stored_tuning
from .fingerprints import fingerprint as fingerprint
from .network import Network
from .peft_format import merge_adapters
from .projections import in_tower
from .tuning import Tuning, check_flags, tune

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(name: str) -> torch.dtype:
    if name != "auto":
        return _DTYPES[name]
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_config(name: str, args: ModelArgs) -> tuple[Any, str]:
    """A model's config, and where its pretrained files are."""
    with blame(f"can't load the model {name}", Exception):
        base = base_of(name)
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=args.trust_remote_code)
    return config, base


def _tuning(name: str, model: Tokens, trained: bool) -> Tuning:
    flags = model.args if trained else TuneArgs()
    return stored_tuning(name) or Tuning(flags, format_1=model.args.row_format == 1)


# --- Before any weights are read ---


def check(model: Tokens, config: Any, prefix_length: int) -> None:
    """Refuse what the flags and the config show to be wrong."""
    args = model.args
    if config.is_encoder_decoder and not model.seq2seq:
        raise Mistake("this script trains decoder-only models. For an encoder-decoder use seq2seq_ft.py")
    if model.seq2seq and not config.is_encoder_decoder:
        raise Mistake("this script trains encoder-decoders, such as T5. For a decoder-only model use sft.py")
    if args.cpu_offload and args.parallel != "fsdp":
        raise Mistake("--cpu-offload needs --parallel fsdp")
    if config.model_type == "xlstm" and compute_dtype(args.dtype) != torch.float32:
        raise Mistake("its own code mixes types on rows too long for our probes; add --dtype fp32")

    config = config.get_text_config()
    if not hasattr(config, "vocab_size"):
        raise Mistake(f"a {config.model_type} model doesn't write text from text")
    if len(model.tokenizer) > config.vocab_size:
        raise Mistake(f"the tokenizer has {len(model.tokenizer)} tokens, the model only {config.vocab_size}")

    tuning = _tuning(model.name, model, model.trained)
    if model.trained:
        check_flags(args, tuning)
    soft = prefix_length + tuning.prompt_length
    prompt = args.max_prompt_length + soft
    answer = args.max_new_tokens + tuning.flags.tune_decoder_size
    needed = max(prompt, answer) if model.seq2seq else prompt + answer
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    if 0 < limit < needed:
        raise Mistake(
            f"--max-prompt-length {args.max_prompt_length}, --max-new-tokens {args.max_new_tokens} and {soft} "
            f"soft tokens need {needed} positions, but the model has {limit}. Lower one of them"
        )
    _warn_of_own_maths(model, config, needed)


def _warn_of_own_maths(model: Tokens, config: Any, positions: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and positions > short:
        warn(f"{model.name} changes its positions' scale for a whole pass once a row in it is over {short} tokens")
    if model.trained and model.seq2seq and getattr(config, "output_router_logits", False):
        warn(f"{model.name} asks for a balancing loss, which is not trained in an encoder-decoder")


def sketch_network(model: Tokens, config: Any, dtype: torch.dtype, fp32: bool = False) -> Network:
    """What `build_network` would give, on the meta device and from the config alone, so that it can be counted."""
    with blame(model.name):
        return _sketch(model.name, model, config, dtype, model.trained, fp32)


def _sketch(name: str, model: Tokens, config: Any, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    hf = pretrained.sketch(config, torch.float32 if trained or fp32 else dtype, model.args)
    tuning = _tuning(name, model, trained)
    with torch.device("meta"):
        net, gaps = _assemble(hf, tuning, model, dtype, trained, fp32)
    if not trained:
        return net
    for gap in gaps:
        warn(f"{name}: --tune {tuning.flags.tune} {gap}")
    if any(in_tower(key) for key, _ in hf.named_parameters()):
        say(f"{name} is trained on text alone, so its weights for images or sound stay as they are.")
    return net


# --- Reading ---


def build_network(name: str, model: Tokens, config: Any, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    """Trained weights are in float32. Frozen matrices are in `dtype`, the computation's, unless `fp32` is asked for."""
    sketch = _sketch(name, model, config, dtype, trained, fp32)  # so that a refusal comes before the long wait
    _check_room(sketch)
    hf = pretrained.read(base_of(name), config, torch.float32 if trained or fp32 else dtype, model.args)
    merge_adapters(hf, name)
    for key, weight in hf.named_parameters():  # Reading thaws what the model froze.
        weight.requires_grad = sketch.hf.get_parameter(key).requires_grad
    if trained:
        _check_end_token(hf, model)

    net, _ = _assemble(hf, _tuning(name, model, trained), model, dtype, trained, fp32)
    if stored_tuning(name):
        load_tuning(net, name)
    net.stored_dtype = pretrained.stored_dtype(config)
    if net.seq2seq:
        net.start_token = pretrained.start_token(hf, model.tokenizer)
    return net


def _assemble(
    hf: Any, tuning: Tuning, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool
) -> tuple[Network, list[str]]:
    """The network with its tuning, and what that passes over."""
    args = model.args
    pretrained.adjust(hf, args.dropout if trained else None)
    net = Network(hf, dtype)
    torch.manual_seed(args.seed)
    with blame(f"--tune {tuning.flags.tune}"):
        gaps = tune(net, tuning, model.tokenizer)

    whole = trained and args.tune == "full"
    for key, weight in net.named_parameters():
        weight.requires_grad = trained and _is_trained(key, weight, args.tune, tuning.format_1)
        is_exact = fp32 or weight.requires_grad or weight.ndim < 2 or (whole and key.startswith("hf."))
        if not is_exact:
            weight.data = weight.data.to(dtype)
    net.has_dropout = any(getattr(module, key) for module, key in pretrained.dropouts(net))
    net.autocasts = trained or fp32 or tuning.flags.tune != "full"
    return net.eval(), gaps


def _is_trained(key: str, weight: Tensor, mode: str, format_1: bool) -> bool:
    if not key.startswith("hf."):
        return mode != "full"
    if not format_1 and (in_tower(key) or not weight.requires_grad):
        return False
    return mode == "full" or (mode == "bitfit" and key.endswith(".bias"))


def _check_room(sketch: Network) -> None:
    """Past this, the system would kill the process without a word."""
    count = sum(weight.numel() for key, weight in sketch.named_parameters() if not key.startswith("hf."))
    needed = 16 * count / 2**30  # float32 for each weight, its gradient and Adam's two moments
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    if needed > memory:
        raise Mistake(
            f"its tuning adds {count:,} weights, whose training takes {needed:,.0f} GiB, and this machine has "
            f"{memory:,.0f}. Lower --tune-size, or the mode's other sizes"
        )


@torch.no_grad()
def _check_end_token(hf: Any, model: Tokens) -> None:
    """Tokens that pretraining never met keep nearly the same row in the head, and so always get the same logit."""
    head = hf.get_output_embeddings()
    if head is None or head.weight.requires_grad:
        return
    distances = torch.cdist(head.weight[model.end_of_turn][None], head.weight)[0]
    typical = head.weight.norm(dim=1).median()
    alike = int((distances < 0.05 * typical).sum()) - 1
    if alike > 0:
        token = model.tokenizer.convert_ids_to_tokens(model.end_of_turn)
        warn(
            f"{model.name} can't learn to end a reply with {token}: the output head doesn't tell it from {alike} other "
            f"tokens, and --tune {model.args.tune} leaves the head frozen. Use --tune full, or a chat model"
        )


# --- Saving ---


def save_network(net: Network, model: Tokens, folder: Path) -> None:
    """`net` is a copy in float32 and in main memory, which may be changed."""
    model.tokenizer.save_pretrained(folder)
    if net.hf.can_generate():
        _set_special_tokens(net.hf.generation_config, net, model)
    save_tuned(net, _tuning(model.name, model, model.trained), model.name, _saved_dtype(net, model), folder)


def _set_special_tokens(generation: Any, net: Network, model: Tokens) -> None:
    """So that generate() starts and stops as the model has learnt to."""
    ends = set(model.stop_ids)
    if model.args.row_format == 1 and generation.eos_token_id is not None:  # Its end tokens leave these out.
        ends.update(torch.tensor(generation.eos_token_id).flatten().tolist())
    generation.eos_token_id = sorted(ends)
    if net.seq2seq:
        generation.decoder_start_token_id = net.start_token
    if len(model.forced_ids) == 1:
        generation.forced_bos_token_id = model.forced_ids[0]


def _saved_dtype(net: Network, model: Tokens) -> torch.dtype:
    if model.args.save_dtype != "auto":
        return _DTYPES[model.args.save_dtype]
    if net.stored_dtype == net.dtype == torch.bfloat16 and model.args.row_format != 1:
        return torch.bfloat16
    return torch.float32
