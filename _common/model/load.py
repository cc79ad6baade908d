"""From a model's name to its network in main memory: what is refused, what is read, and what is trained."""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ..data.tokenizer import Tokens
from ..distributed import say, warn
from ..errors import Mistake, blame
from ..flags import UNLIMITED, Args, ModelArgs, TuneArgs
from ..tuning.modes import check_flags, prompt_length, tune
from ..tuning.peft_format import merge_adapters
from ..tuning.projections import in_tower
from ..types import Row
from .forward import Network
from .save import base_of, load_tuning, save_tuned, stored_tuning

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


def tuning_of(name: str, args: Args, trained: bool) -> TuneArgs:
    """The flags of the tuning that a model has: a stored one's, or else the command's."""
    return stored_tuning(name) or (args if trained else TuneArgs())


# --- Before any weights are read ---


def check(model: Tokens, config: Any) -> None:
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

    if model.trained:
        check_flags(args, tuning_of(model.name, args, trained=True))
    if model.trained and model.seq2seq and getattr(config, "output_router_logits", False):
        raise Mistake(
            "an encoder-decoder's balancing loss can't be trained; turn output_router_logits off in its config"
        )


def length_limits(model: Tokens, config: Any, prefix_length: int) -> tuple[int, int]:
    """The tokens that a row may have beside any soft prompt, and the length from which it must share no pass.

    LongRoPE changes the scale of all positions in a pass once one row in it is long.
    """
    config = config.get_text_config()
    tuning = tuning_of(model.name, model.args, model.trained)
    soft = prefix_length + max(prompt_length(tuning), tuning.tune_decoder_size)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    if 0 < positions <= soft + 1:
        raise Mistake(f"a soft prompt of {soft} tokens leaves no room in its context of {positions}")
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
    alone_from = short - soft if rope.get("rope_type") == "longrope" else UNLIMITED
    return positions - soft if positions > 0 else UNLIMITED, alone_from


def sketch_network(model: Tokens, config: Any, dtype: torch.dtype, fp32: bool = False) -> Network:
    """What `build_network` would give, on the meta device and from the config alone, so that it can be counted."""
    with blame(model.name):
        return _sketch(model.name, model, config, dtype, model.trained, fp32)


def _sketch(name: str, model: Tokens, config: Any, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    hf = _on_meta_device(config, torch.float32 if trained or fp32 else dtype, model.args)
    tuning = tuning_of(name, model.args, trained)
    with torch.device("meta"):
        net, gaps = _assemble(hf, tuning, model, dtype, trained, fp32)
    if not trained:
        return net
    for gap in gaps:
        warn(f"{name}: --tune {tuning.tune} {gap}")
    if any(in_tower(key) for key, _ in hf.named_parameters()):
        say(f"{name} is trained on text alone, so its weights for images or sound stay as they are.")
    return net


# --- Reading ---


def build_network(name: str, model: Tokens, config: Any, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    """Trained weights are in float32. Frozen matrices are in `dtype`, the computation's, unless `fp32` is asked for."""
    sketch = _sketch(name, model, config, dtype, trained, fp32)  # so that a refusal comes before the long wait
    _check_room(sketch)
    hf = read(base_of(name), config, torch.float32 if trained or fp32 else dtype, model.args)
    merge_adapters(hf, name)
    for key, weight in hf.named_parameters():  # Reading thaws what the model froze.
        weight.requires_grad = sketch.hf.get_parameter(key).requires_grad

    net, _ = _assemble(hf, tuning_of(name, model.args, trained), model, dtype, trained, fp32)
    if stored_tuning(name):
        load_tuning(net, name)
    net.can_end_turn = not trained or _tells_apart(hf, model.end_of_turn)
    if not net.can_end_turn and not _tells_apart(hf, model.tokenizer.eos_token_id):
        raise Mistake(f"--tune {model.args.tune} leaves its head frozen, which knows no stop token; use --tune full")
    net.stored_dtype = stored_dtype(config)
    if net.seq2seq:
        net.start_token = start_token(hf, model.tokenizer)
    return net


def _assemble(
    hf: Any, tuning: TuneArgs, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool
) -> tuple[Network, list[str]]:
    """The network with its tuning, and what that passes over."""
    args = model.args
    adjust(hf, args.dropout if trained else None)
    net = Network(hf, dtype)
    torch.manual_seed(args.seed)
    with blame(f"--tune {tuning.tune}"):
        gaps = tune(net, tuning, model.tokenizer)

    whole = trained and args.tune == "full"
    for key, weight in net.named_parameters():
        weight.requires_grad = trained and _is_trained(key, weight, args.tune)
        is_exact = fp32 or weight.requires_grad or weight.ndim < 2 or (whole and key.startswith("hf."))
        if not is_exact:
            weight.data = weight.data.to(dtype)
    net.has_dropout = any(getattr(module, key) for module, key in dropouts(net))
    net.autocasts = trained or fp32 or tuning.tune != "full"
    return net.eval(), gaps


def _is_trained(key: str, weight: Tensor, mode: str) -> bool:
    if not key.startswith("hf."):
        return mode != "full"
    if in_tower(key) or not weight.requires_grad:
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
def _tells_apart(hf: Any, token: int) -> bool:
    """Tokens that pretraining never met keep nearly the same row in the head, and so always get the same logit."""
    head = hf.get_output_embeddings()
    if head is None or head.weight.requires_grad:
        return True
    distances = torch.cdist(head.weight[token][None].float(), head.weight.float())[0]
    return int((distances < 0.05 * head.weight.norm(dim=1).median()).sum()) <= 1


# --- Saving ---


def save_network(net: Network, model: Tokens, folder: Path) -> None:
    """`net` is a copy in float32 and in main memory, which may be changed."""
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.chat_template = model.learnt_template
    tokenizer.save_pretrained(folder)
    if net.hf.can_generate():
        _set_special_tokens(net.hf.generation_config, net, model)
    save_tuned(net, tuning_of(model.name, model.args, model.trained), model.name, _saved_dtype(net, model), folder)


def _set_special_tokens(generation: Any, net: Network, model: Tokens) -> None:
    """So that generate() starts and stops as the model has learnt to."""
    generation.eos_token_id = model.stop_ids
    if net.seq2seq:
        generation.decoder_start_token_id = net.start_token
    if len(model.forced_ids) == 1:
        generation.forced_bos_token_id = model.forced_ids[0]


def _saved_dtype(net: Network, model: Tokens) -> torch.dtype:
    if model.args.save_dtype != "auto":
        return _DTYPES[model.args.save_dtype]
    if net.stored_dtype == net.dtype == torch.bfloat16:
        return torch.bfloat16
    return torch.float32


# --- transformers' own model, and the few changes that we make to it ---

_UNPACKING: Row = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def _auto_class(config: Any, args: Args) -> Any:
    """A checkpoint with a vision tower is read whole, so that it is saved as the class that it was."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    for_text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    for_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    was_for_images = for_images in (config.architectures or ())
    if was_for_images or (for_images and not for_text):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _on_meta_device(config: Any, dtype: torch.dtype, args: Args) -> Any:
    """The model on the meta device. Unlike one that is read from files, it shows which weights it means to freeze."""
    with blame("transformers can't build it", Exception), torch.device("meta"):
        try:
            return _auto_class(config, args).from_config(copy.deepcopy(config), **_options(config, dtype, args))
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
    raise Mistake(f"a {config.model_type} model doesn't write text from text")


def read(source: str, config: Any, dtype: torch.dtype, args: Args) -> Any:
    kind = _auto_class(config, args)
    options = _options(config, dtype, args)
    unpacking = _UNPACKING.get(_quantization(config))
    if unpacking:
        options["quantization_config"] = unpacking(dequantize=True)
    with blame("can't load the weights", Exception):
        hf, report = kind.from_pretrained(source, output_loading_info=True, use_kernels=False, **options)
    if report["missing_keys"]:
        raise Mistake(f"it lacks a language model's weights, such as {min(report['missing_keys'])}")
    for weight in hf.parameters() if unpacking else ():
        if weight.dtype == torch.bfloat16:  # Unpacking gives this type, whatever was asked for.
            weight.data = weight.data.to(dtype)
    if unpacking:  # Otherwise transformers 5.17 saves the unpacked weights under the packed ones' names.
        hf._weight_conversions = None
    try:
        hf.generation_config.validate(strict=True)
    except ValueError:  # We never use these settings, but transformers would refuse to save a model with them.
        hf.generation_config = transformers.GenerationConfig.from_model_config(hf.config)
    return hf


def _quantization(config: Any) -> str:
    settings = getattr(config, "quantization_config", None) or {}
    return settings.get("quant_method", "")


def stored_dtype(config: Any) -> torch.dtype | None:
    if _quantization(config) in _UNPACKING:
        return torch.bfloat16
    return config.dtype or config.get_text_config().dtype


def _options(config: Any, dtype: torch.dtype, args: Args) -> Row:
    if not args.trust_remote_code:  # Some layers fetch a kernel whatever `use_kernels` says, all through this function.
        hub_kernels.get_kernel_hub = _refuse_kernel
    options: Row = {"dtype": dtype, "trust_remote_code": args.trust_remote_code}
    options |= {"attn_implementation": None, "experts_implementation": None}  # A config may name a kernel for these.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default one ignores the cap.
    return options


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    raise FileNotFoundError(f"it would fetch and run {name} from the Hub; to allow that, add --trust-remote-code")


def start_token(hf: Any, tokenizer: Any) -> int:
    """What an encoder-decoder's decoder reads first. mBART names none, and takes the target's language token."""
    token = getattr(hf.config, "decoder_start_token_id", None)
    if token is None:
        with suppress(AttributeError, TypeError, ValueError):
            labels = torch.tensor([tokenizer(text_target="a").input_ids])
            token = hf.prepare_decoder_input_ids_from_labels(labels)[0, 0].item()
    if token is None:
        token = hf.generation_config.decoder_start_token_id
    if token is None:
        raise Mistake("nothing says which token its decoder starts from; add decoder_start_token_id to config.json")
    return token


def dropouts(net: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module that keeps a dropout rate, and under what name."""
    found = []
    for module in net.modules():
        for key, value in vars(module).items():
            if type(value) in (int, float) and re.search("dropout|^p$", key):
                found.append((module, key))
    return found


def adjust(hf: Any, dropout: float | None) -> None:
    """Change the modules and not the config, so that a saved model keeps its own settings."""
    if dropout is not None:
        for module, key in dropouts(hf):
            setattr(module, key, dropout)
    for module in hf.modules():
        for key, value in [*vars(module).items(), *module.named_children()]:
            if isinstance(value, NewGELUActivation):
                setattr(module, key, nn.GELU("tanh"))  # the same function, in one kernel
            elif key == "layerdrop":
                setattr(module, key, 0.0)  # Ranks that skip different layers would wait for each other forever.
