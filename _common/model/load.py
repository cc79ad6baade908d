"""From a model's name to its network in main memory: what is refused, what is read, and what is trained."""

import copy
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from ..data.tokenizer import Tokens
from ..disk import read_json, read_stored
from ..distributed import say, warn
from ..errors import Mistake, blame
from ..flags import UNLIMITED, Args, TuneArgs
from ..hub import TUNING_FLAGS, TUNING_WEIGHTS, adapters_in, at_commit, find_file, lineage, read_files, stored_tuning
from ..migrate import stored_names
from ..tuning.modes import check_flags, prompt_length, tune
from ..tuning.peft_format import merge_adapter
from ..tuning.projections import in_tower
from ..types import Row
from .forward import Network
from .fusion import cast_experts, fuse_operators

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MTP_SETTING = r"use_mtp|mtp_num_\w*layers|num_(mtp|nextn)_\w+"  # of a multi-token-prediction head
_SAVED_FILES = ["config.json", "generation_config.json"]
_SAVED_FILES += ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]


def compute_dtype(name: str) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


# --- Before any weights are read ---


@dataclass(frozen=True)
class Source:
    """What a model's name stood for when it was first read."""

    name: str
    revision: tuple[str, str | None]  # the name's repository or folder, and any commit
    base: str  # where the pretrained weights are
    own: str  # where the tokenizer is
    is_adapter: bool
    config: Any
    tuning: TuneArgs  # the flags of a stored tuning, or else the command's
    files: dict[str, bytes]  # of the base, to be saved with new weights


def locate(name: str, args: Args, trained: bool = False) -> Source:
    if Path(name, "step.json").exists():
        raise Mistake(f"{name} is a checkpoint, for resuming. Give best/ or final/, or save models with --keep-models")
    with blame(f"can't load the model {name}", Exception):
        *over, base = lineage(name)
        files = read_files(base, _SAVED_FILES)
        config = _read_config(base, args)
        own = next((source for source in over if find_file(source, "tokenizer_config.json")), base)
        tuning = stored_tuning(name) or (args if trained else TuneArgs())
        source = Source(name, at_commit(name), base, own, bool(adapters_in(name)), config, tuning, files)
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        raise Mistake(f"{name} is an encoder, and encoders are not supported. Take a decoder or an encoder-decoder")
    return source


def _read_config(name: str, args: Args) -> Any:
    """It has a `quantization_config` only if the weights are in a format that we can dequantise."""
    source, revision = at_commit(name)
    config = transformers.AutoConfig.from_pretrained(
        source, revision=revision, trust_remote_code=args.trust_remote_code
    )
    settings = vars(config.get_text_config()).pop("quantization_config", None)
    settings = vars(config).pop("quantization_config", None) or settings
    if not settings and (apart := find_file(name, "hf_quant_config.json")):
        settings = {"quant_method": "modelopt"} | read_json(apart)["quantization"]
    if settings:
        config.quantization_config = _dequantisable(settings)
    return config


def _dequantisable(settings: Row) -> Row:
    """Other tools' FP8 differs from transformers' only in the scales' name."""
    method = settings.get("quant_method")
    if method in _DEQUANTISERS:
        return settings
    kind = " ".join(str(settings[key]) for key in ("quant_method", "quant_algo", "format") if key in settings)
    if kind in ("modelopt FP8", "fbgemm_fp8", "compressed-tensors float-quantized"):
        return {"quant_method": "fp8"}
    raise Mistake(f"it is quantised with {kind or settings}, and we read only FP8 and MXFP4. Use the unquantised model")


def check(model: Tokens, source: Source) -> None:
    """Refuse what the flags and the config show to be wrong."""
    args, config = model.args, source.config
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
    if max(model.tokenizer.vocab_size, model.end_of_turn + 1) > config.vocab_size:
        raise Mistake(f"the tokenizer has {len(model.tokenizer)} tokens, the model only {config.vocab_size}")

    if model.trained:
        check_flags(args, source.tuning)
    if model.trained and model.seq2seq and getattr(config, "output_router_logits", False):
        raise Mistake(
            "an encoder-decoder's balancing loss can't be trained; turn output_router_logits off in its config"
        )


def length_limits(source: Source, prefix_length: int) -> tuple[int, int]:
    """The tokens that a row may have beside any soft prompt, and the length from which it must share no pass.

    LongRoPE changes the scale of all positions in a pass once one row in it is long.
    """
    config, tuning = source.config.get_text_config(), source.tuning
    soft = prefix_length + max(prompt_length(tuning), tuning.tune_decoder_size)
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    if 0 < positions <= soft + 1:
        raise Mistake(f"a soft prompt of {soft} tokens leaves no room in its context of {positions}")
    rope = getattr(config, "rope_parameters", None) or {}
    short = rope.get("original_max_position_embeddings") or getattr(config, "original_max_position_embeddings", 0)
    alone_from = short - soft if rope.get("rope_type") == "longrope" else UNLIMITED
    return positions - soft if positions > 0 else UNLIMITED, alone_from


def sketch_network(source: Source, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    """What `build_network` would give, on the meta device and from the config alone, so that it can be counted."""
    name, tuning = source.name, source.tuning
    hf = on_meta_device(source.config, torch.float32 if trained or fp32 else dtype, model.args)
    with torch.device("meta"):
        net, gaps = _assemble(hf, tuning, model, dtype, trained, fp32)
    if not trained:
        return net
    for gap in gaps:
        warn(f"{name}: --tune {tuning.tune} {gap}")
    if any(in_tower(key) for key, _ in hf.named_parameters()):
        say(f"{name} is trained on text alone, so its weights for images or sound stay as they are.")
    declares_mtp = re.search(rf'"({MTP_SETTING})": *(true|[1-9])', source.files["config.json"].decode())
    if declares_mtp and not any("mtp" in key for key in hf.state_dict()):
        say(f"{name}: transformers skips this model's multi-token-prediction head, so the saved model has none.")
    return net


# --- Reading ---


def build_network(source: Source, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    """Trained weights are in float32. Frozen matrices are in `dtype`, the computation's, unless `fp32` is asked for."""
    sketch = sketch_network(source, model, dtype, trained, fp32)  # so that a refusal comes before the long wait
    _check_room(sketch)
    hf = read(source, torch.float32 if trained or fp32 else dtype, model.args)
    fuse_operators(hf)
    for key, weight in hf.named_parameters():  # Reading thaws what the model froze.
        weight.requires_grad = sketch.hf.get_parameter(key).requires_grad

    net, _ = _assemble(hf, source.tuning, model, dtype, trained, fp32)
    if stored_tuning(source.name):
        _load_tuning(net, source)
    net.can_end_turn = not trained or _tells_apart(hf, model.end_of_turn)
    if not net.can_end_turn and not _tells_apart(hf, model.tokenizer.eos_token_id):
        raise Mistake(f"--tune {model.args.tune} leaves its head frozen, which knows no stop token; use --tune full")
    for token in model.learnt_tokens if trained else ():
        if token not in model.stop_ids and not _tells_apart(hf, token):
            problem = f"--tune {model.args.tune} leaves its head frozen, which can't tell the answers' token"
            raise Mistake(f"{problem} {model.tokenizer.decode(token)} from other new ones; use --tune full")
    config = source.config
    net.stored_dtype = torch.bfloat16 if _quantisation(config) else config.dtype or config.get_text_config().dtype
    if net.seq2seq:
        net.start_token = _start_token(hf, model.tokenizer)
    return net


def _assemble(
    hf: Any, tuning: TuneArgs, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool
) -> tuple[Network, list[str]]:
    """The network with its tuning, and what that passes over."""
    args = model.args
    _adjust(hf, args.dropout if trained else None)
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
    if whole and dtype != torch.float32:
        cast_experts(hf, dtype)
    net.has_dropout = any(getattr(module, key) for module, key in _dropouts(net))
    net.autocasts = trained or fp32 or tuning.tune != "full"
    return net.eval(), gaps


def _load_tuning(net: Network, source: Source) -> None:
    """Fill in the weights that `tune` has added."""
    with blame(f"can't read {TUNING_WEIGHTS}", Exception):
        tensors = load_file(Path(source.name, TUNING_WEIGHTS))
        version = read_stored(Path(source.name, TUNING_FLAGS))["format_version"]
        names = stored_names(version, net.added_weights(), tensors, net.tuning_targets(), source.tuning.tune)
        if tensors.keys() != set(names.values()):
            raise Mistake(f"its tensors are not those that {TUNING_FLAGS} describes")
        net.load_state_dict({key: tensors[stored] for key, stored in names.items()}, strict=False)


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


# --- transformers' own model, and the few changes that we make to it ---

_DEQUANTISERS: Row = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}

# Tensors that are no weights: masks and positions, which a model computes, and scales for activations in FP8.
_NO_WEIGHTS = (
    r"\.((attn|(cross)?attention)\.(masked_)?bias|causal_mask|inv_freq|position_ids|embed_positions\.\w+|version"
    r"|(input|activation|k|v|kv)_scale(_ub)?)$"
)


def _auto_class(config: Any) -> Any:
    """A checkpoint with a vision tower is read whole, so that it is saved as the class that it was."""
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    for_text = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    for_images = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    was_for_images = for_images in (config.architectures or ())
    if was_for_images or (for_images and not for_text):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def on_meta_device(config: Any, dtype: torch.dtype, args: Args) -> Any:
    """The model on the meta device. Unlike one that is read from files, it shows which weights it means to freeze."""
    with blame("transformers can't build it", Exception), torch.device("meta"):
        try:
            return _auto_class(config).from_config(copy.deepcopy(config), **_options(config, dtype, args))
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
    raise Mistake(f"a {config.model_type} model doesn't write text from text")


def read(source: Source, dtype: torch.dtype | str, args: Args) -> Any:
    """transformers' model with all its weights, dequantised, and with any peft adapters merged in."""
    name, config = source.name, source.config
    base, revision = at_commit(source.base)
    options = _options(config, dtype, args) | {"revision": revision, "use_kernels": False}
    method = _quantisation(config)
    if method:
        options |= {"config": config, "quantization_config": _DEQUANTISERS[method](dequantize=True)}
    if method == "fp8":
        options["key_mapping"] = {r"\.weight_scale$": ".weight_scale_inv"}
    hf = _read_whole(_auto_class(config), name, base, options)
    if method:
        hf._weight_conversions = None  # Otherwise transformers saves these weights under the quantised ones' names.
        for weight in hf.parameters():
            if weight.dtype == torch.bfloat16 and dtype != "auto":  # Dequantising gives it, whatever was asked for.
                weight.data = weight.data.to(dtype)
    for adapter, weights in reversed(adapters_in(name)):
        merge_adapter(hf, adapter, weights)
    return hf


def _read_whole(kind: Any, name: str, source: str, options: Row) -> Any:
    """Refuse a checkpoint that lacks a weight, or has one inside the model that nothing reads. Name the others."""
    with blame("can't load the weights", Exception):
        hf, report = kind.from_pretrained(source, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise Mistake(f"it lacks a language model's weights, such as {min(report['missing_keys'])}")
    parts = {key for module in (hf, hf.base_model) for key, _ in module.named_children()}
    unread = [key for key in report["unexpected_keys"] if not re.search(_NO_WEIGHTS, key)]
    inside = [key for key in unread if key.partition(".")[0] in parts]
    if inside:
        raise Mistake(
            f"{type(hf).__name__} doesn't read {len(inside)} of its tensors, such as {min(inside)}, so it would not be "
            "the same model. See whether config.json describes them and their quantisation, or else remove them"
        )
    if unread:
        say(f"{name}: {len(unread)} tensors, such as {min(unread)}, are no part of its language model and are dropped.")
    return hf


def _quantisation(config: Any) -> str:
    return getattr(config, "quantization_config", {}).get("quant_method", "")


def _options(config: Any, dtype: torch.dtype | str, args: Args) -> Row:
    if not args.trust_remote_code:  # Some layers fetch a kernel whatever `use_kernels` says, all through this function.
        hub_kernels.get_kernel_hub = _refuse_kernel
    options: Row = {"dtype": dtype, "trust_remote_code": args.trust_remote_code}
    options |= {"attn_implementation": None, "experts_implementation": None}  # A config may name a kernel for these.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default one ignores the cap.
    return options


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    raise FileNotFoundError(f"it would fetch and run {name} from the Hub; to allow that, add --trust-remote-code")


def _start_token(hf: Any, tokenizer: Any) -> int:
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


def _dropouts(net: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module that keeps a dropout rate, and under what name."""
    found = []
    for module in net.modules():
        for key, value in vars(module).items():
            if type(value) in (int, float) and re.search("dropout|^p$", key):
                found.append((module, key))
    return found


def _adjust(hf: Any, dropout: float | None) -> None:
    """Change the modules and not the config, so that a saved model keeps its own settings."""
    if dropout is not None:
        for module, key in _dropouts(hf):
            setattr(module, key, dropout)
    for module in hf.modules():
        if hasattr(module, "layerdrop"):
            module.layerdrop = 0.0  # Ranks that skip different layers would wait for each other forever.
