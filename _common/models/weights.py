"""From a model's name to its network, in main memory."""

import copy
import hashlib
import math
import re
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.integrations import hub_kernels

from ..aliases import Row
from ..args import Args, ModelArgs, TuneArgs
from ..data.tokens import Tokens
from ..errors import Mistake, blame
from .exports import base_of, merge_peft_adapter, save_tuned, stored_tuning
from .network import Network
from .tuning import SIZES, tune


def compute_dtype(name: str) -> torch.dtype:
    if name != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[name]
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def load_config(name: str, args: ModelArgs) -> tuple[Any, str]:
    """A model's config, and where its pretrained files are."""
    with blame(f"can't load the model {name}", Exception):
        base = base_of(name)
        return transformers.AutoConfig.from_pretrained(base, trust_remote_code=args.trust_remote_code), base


def _tuning(name: str, trained: bool, args: Args) -> TuneArgs:
    return stored_tuning(name) or (args if trained else TuneArgs())


def check(model: Tokens, config: Any, prefix_length: int) -> None:
    """Refuse what can be seen to be wrong before any weights are read."""
    args = model.args
    if config.is_encoder_decoder and not model.seq2seq:
        raise Mistake("this script trains decoder-only models. For an encoder-decoder use seq2seq_ft.py")
    if model.seq2seq and not config.is_encoder_decoder:
        raise Mistake("this script trains encoder-decoders, such as T5. For a decoder-only model use sft.py")
    if args.cpu_offload and args.parallel != "fsdp":
        raise Mistake("--cpu-offload needs --parallel fsdp")
    config = config.get_text_config()
    if len(model.tokenizer) > config.vocab_size:
        raise Mistake(f"the tokenizer has {len(model.tokenizer)} tokens, the model only {config.vocab_size}")
    stored = stored_tuning(model.name)
    if stored and model.trained and args.tune not in ("full", stored.tune):
        raise Mistake(f"it was tuned with --tune {stored.tune}. Go on in that mode, or with --tune full")

    tuning = _tuning(model.name, model.trained, args)
    soft = prefix_length
    if tuning.tune == "prompt":
        soft += tuning.tune_size or SIZES["prompt"]
    prompt = args.max_prompt_length + soft
    answer = args.max_new_tokens + tuning.tune_decoder_size
    needed = max(prompt, answer) if model.seq2seq else prompt + answer
    limit = getattr(config, "max_position_embeddings", None) or math.inf
    if needed > limit:
        raise Mistake(
            f"--max-prompt-length {args.max_prompt_length}, --max-new-tokens {args.max_new_tokens} and {soft} "
            f"soft tokens need {needed} positions, but the model has {limit}. Lower one of them"
        )


def fingerprint(name: str) -> str:
    """A hash of each file of weights, by its size and 64 pieces of it. It doesn't depend on where the files are."""
    digest = hashlib.sha256()
    for path in sorted(Path(name).glob("*.safetensors")):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with open(path, "rb") as file:
            for piece in range(64):
                file.seek(size * piece // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()


def build_network(name: str, model: Tokens, config: Any, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    """Trained weights are in float32. Frozen matrices are in `dtype`, the computation's, unless `fp32` is asked for."""
    hf = _load_pretrained(name, config, torch.float32 if trained or fp32 else dtype, model.args)
    net = _assemble(hf, name, model, dtype, trained, fp32)
    if stored_tuning(name):
        net.load_state_dict(load_file(Path(name, "tuning.safetensors")), strict=False)
    return net


def sketch_network(model: Tokens, config: Any, dtype: torch.dtype, fp32: bool = False) -> Network:
    """What `build_network` would give, on the meta device and from the config alone, so that it can be counted."""
    options = _options(config, torch.float32 if model.trained or fp32 else dtype, model.args)
    del options["use_kernels"]
    with blame(model.name), torch.device("meta"):
        with blame("can't build it", Exception):
            hf = _auto_class(config).from_config(copy.deepcopy(config), **options)
        return _assemble(hf, model.name, model, dtype, model.trained, fp32)


def _assemble(hf: Any, name: str, model: Tokens, dtype: torch.dtype, trained: bool, fp32: bool) -> Network:
    args = model.args
    whole = trained and args.tune == "full"
    frozen_dtype = torch.float32 if fp32 else dtype
    hf.warn_if_padding_and_no_attention_mask = _no_warning
    _adjust_layers(hf, args.dropout if trained else None)
    net = Network(hf.requires_grad_(whole), dtype)

    tuning = _tuning(name, trained, args)
    torch.manual_seed(args.seed)
    with blame(f"--tune {tuning.tune}"):
        tune(net, tuning, model.tokenizer)
    for key, weight in net.named_parameters():
        weight.requires_grad &= trained and (key.startswith("hf.") or not whole)
        if not weight.requires_grad and weight.ndim > 1:
            weight.data = weight.data.to(frozen_dtype)
    net.has_dropout = any(getattr(module, key) for module, key in _dropouts(net))
    net.autocasts = trained or fp32 or tuning.tune != "full"
    return net.eval()


def save_network(net: Network, model: Tokens, folder: Path) -> None:
    """`net` is a copy in float32 and in main memory, which may be changed."""
    model.tokenizer.save_pretrained(folder)
    save_tuned(net, _tuning(model.name, model.trained, model.args), model.name, folder)


def _no_warning(*_: Any) -> None:
    """transformers looks for the pad token among the ids, which makes the host wait for the GPU."""


def _refuse_kernel(name: str, **_: Any) -> NoReturn:
    raise FileNotFoundError(f"it would fetch and run {name} from the Hub; to allow that, add --trust-remote-code")


def _auto_class(config: Any) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _options(config: Any, dtype: torch.dtype, args: ModelArgs) -> Row:
    if not args.trust_remote_code:  # Some layers fetch a kernel whatever `use_kernels` says, all through this function.
        hub_kernels.get_kernel_hub = _refuse_kernel
    options: Row = {"dtype": dtype, "trust_remote_code": args.trust_remote_code, "use_kernels": False}
    options |= {"attn_implementation": None, "experts_implementation": None}  # A config may name a kernel for these.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default one ignores the cap.
    return options


def _load_pretrained(name: str, config: Any, dtype: torch.dtype, args: ModelArgs) -> Any:
    kind, options = _auto_class(config), _options(config, dtype, args)
    with blame("can't load the weights", Exception):
        hf, report = kind.from_pretrained(base_of(name), output_loading_info=True, **options)
    if report["missing_keys"]:
        raise Mistake(f"it lacks a language model's weights, such as {sorted(report['missing_keys'])[0]}")
    try:
        hf.generation_config.validate(strict=True)
    except ValueError:  # We never use these settings, but transformers would refuse to save a model with them.
        hf.generation_config = transformers.GenerationConfig.from_model_config(hf.config)
    merge_peft_adapter(hf, name)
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
