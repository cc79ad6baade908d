"""transformers' model for a config: which class it is, reading its weights, and the few changes that we make to it."""

import copy
import re
from contextlib import suppress
from typing import Any, NoReturn

import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ..aliases import Row
from ..args import Args
from ..errors import Mistake, blame

_UNPACKING: Row = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def _auto_class(config: Any, args: Args) -> Any:
    """A checkpoint with a vision tower is read whole, so that it is saved as the class that it was."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    for_text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    for_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    was_for_images = for_images in (config.architectures or ()) and args.row_format != 1
    if was_for_images or (for_images and not for_text):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def sketch(config: Any, dtype: torch.dtype, args: Args) -> Any:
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


def configs_in(hf: nn.Module) -> list[Any]:
    """The model's config, and those of its parts."""
    return [module.config for module in hf.modules() if isinstance(module, transformers.PreTrainedModel)]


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
