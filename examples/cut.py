"""Make a student by pruning a teacher's layers. The kept layers are evenly spaced, and saved as an ordinary model.

    python examples/cut.py --teacher runs/teacher/best --layers 6 --out models/student

After DistilBART (Shleifer and Rush, arXiv 2010.13002). The student must then be trained, on references at first.
Where the teacher has a small pretrained sibling, that is the better student. See docs/distillation.md.
"""

import argparse
import copy
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for common

import common
from _common.data.leaks import hand_on_record
from _common.disk import read_json, write_json
from _common.hub import stored_tuning
from _common.model import load, save
from common import Mistake

# What a config's fields say about its layers. A list can be as long as the layers by chance, so these go by name.
_DEPTHS = {
    "model": ("num_hidden_layers",),
    "encoder": ("encoder_layers", "num_layers"),
    "decoder": ("decoder_layers", "num_decoder_layers"),
}
_ONE_PER_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type", "layer_rope_theta")
_LAYER_NUMBERS = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "attn_layer_indices")
_LEADING_COUNTS = ("first_k_dense_replace", "num_dense_layers", "max_window_layers")
_TIED_TO_PLACE = (
    *("attn_layer_period", "num_kv_shared_layers", "hidden_size_per_layer_input", "per_layer_config"),
    *("attention_types", "scale_attn_by_inverse_layer_idx"),
)


class Cut(NamedTuple):
    stack: str  # "model", or an encoder-decoder's "encoder" or "decoder"
    field: str  # the config's name for the stack's depth
    depth: int  # the teacher's
    kept: list[int]


def kept_layers(depth: int, count: int) -> list[int]:
    """Evenly spaced from the first to the last, with halves rounded up."""
    if count == 1:
        return [0]
    return [(2 * i * (depth - 1) + count - 1) // (2 * (count - 1)) for i in range(count)]


# --- The config ---


def _text_config(config: Any) -> Any:
    return config if config.is_encoder_decoder else config.get_text_config()


def _plan(config: Any, stack: str, count: int, option: str) -> Cut:
    config = _text_config(config)
    fields = [name for name in _DEPTHS[stack] if hasattr(config, name)]
    if not fields:
        raise Mistake(f"the config of {config.model_type} has no {' or '.join(_DEPTHS[stack])}, so it can't be pruned")
    depth = getattr(config, fields[0])
    if not 1 <= count <= depth:
        raise Mistake(f"{option} is {count}, but must be from 1 to {depth}, the layers of the teacher's {stack}")
    return Cut(stack, fields[0], depth, kept_layers(depth, count))


def _cut_config(config: Any, cut: Cut) -> None:
    """Change it in place, so that each kept layer is built as the teacher's was."""
    config = _text_config(config)
    stored = config.to_dict()  # Some models work these fields out from others, and don't store them.
    refused = [name for name in _TIED_TO_PLACE if stored.get(name)]
    if stored.get("decoder_sparse_step", 1) > 1:
        refused.append("decoder_sparse_step")
    if refused:
        raise Mistake(f"the teacher's {refused[0]} ties what a layer does to its number, so it can't be pruned")

    setattr(config, cut.field, len(cut.kept))
    for name in filter(stored.get, _ONE_PER_LAYER + _LAYER_NUMBERS + _LEADING_COUNTS):
        value = stored[name]
        if name in _ONE_PER_LAYER:
            setattr(config, name, [value[layer] for layer in cut.kept])
            kinds = [f"has {entry!r} in" for entry in value]
        elif name in _LAYER_NUMBERS:
            setattr(config, name, [new for new, old in enumerate(cut.kept) if old in value])
            kinds = ["is among its" if layer in value else "is outside its" for layer in range(cut.depth)]
        else:
            setattr(config, name, sum(layer < value for layer in cut.kept))
            kinds = ["lies within its" if layer < value else "lies past its" for layer in range(cut.depth)]
        for lost in sorted(set(kinds) - {kinds[layer] for layer in cut.kept}):
            common.warn(f"no kept layer {lost} {name}. Another --layers may keep one")


def _record_cut(path: Path, whole: Any, cut: Any) -> None:
    """Write the fields that pruning has changed into the teacher's own config.json."""
    before, after = (_text_config(config).to_dict() for config in (whole, cut))
    stored = read_json(path)
    section = next((stored[key] for key in whole.sub_configs if getattr(whole, key) is _text_config(whole)), stored)
    section.update({key: value for key, value in after.items() if before.get(key) != value})
    write_json(path, stored)


# --- The weights ---


def _layers(model: Any, cut: Cut) -> tuple[str, nn.ModuleList]:
    """The stack's list of layers, and its name in the model."""
    stack = model.get_encoder() if cut.stack == "encoder" else model.get_decoder()
    inside = set(stack.modules())
    for name, module in model.named_modules():
        if module in inside and isinstance(module, nn.ModuleList) and len(module) == cut.depth:
            return name, module
    raise Mistake(f"{type(model).__name__} keeps its {cut.depth} layers in no single list, so it can't be pruned")


def _renumbered(weights: dict[str, Tensor], stack: str, kept: list[int]) -> dict[str, Tensor]:
    result = {}
    for key, weight in weights.items():
        if not key.startswith(f"{stack}."):
            result[key] = weight
            continue
        layer, rest = key.removeprefix(f"{stack}.").split(".", 1)
        if int(layer) in kept:
            result[f"{stack}.{kept.index(int(layer))}.{rest}"] = weight
    return result


def _build(teacher: Any, config: Any, cuts: list[Cut]) -> Any:
    """A new model. Deleting layers in place would leave each its old number, its index in the KV cache."""
    weights = teacher.state_dict()
    for cut in cuts:
        name, _ = _layers(teacher, cut)
        weights = _renumbered(weights, name, cut.kept)
    options = {"config": config, "state_dict": weights, "dtype": teacher.dtype, "output_loading_info": True}
    student, report = type(teacher).from_pretrained(None, **options)
    unmatched = sorted({*report["missing_keys"], *report["unexpected_keys"]})
    if unmatched:
        raise Mistake(f"the kept layers don't fit their new places, at {unmatched[0]}, so this model can't be pruned")
    return student


# --- The check ---


def _return_input(_: nn.Module, inputs: tuple, options: dict[str, Any], output: Any) -> Any:
    hidden = inputs[0] if inputs else options["hidden_states"]
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


@torch.no_grad()
def logit_difference(teacher: Any, student: Any, cuts: list[Cut]) -> float:
    """The student's largest error against the teacher with its pruned layers skipped, relative to the largest logit."""
    ids = torch.arange(3, 27)[None] % teacher.get_input_embeddings().num_embeddings
    inputs = {"input_ids": ids, "use_cache": False}
    if teacher.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with ExitStack() as hooks:
        for cut in cuts:
            _, layers = _layers(teacher, cut)
            for dropped in set(range(cut.depth)) - set(cut.kept):
                hooks.enter_context(layers[dropped].register_forward_hook(_return_input, with_kwargs=True))
        expected = teacher(**inputs).logits.float()
    found = student(**inputs).logits.float()
    return ((found - expected).abs().max() / expected.abs().max()).item()


@torch.no_grad()
def _check_cache(student: Any) -> None:
    """A hybrid that has lost all its attention layers, for one, runs only without a KV cache."""
    ids = torch.tensor([[3, 4]])
    inputs = {"decoder_input_ids": ids} if student.config.is_encoder_decoder else {}
    try:
        student(input_ids=ids, use_cache=True, **inputs)
    except (ValueError, IndexError, RuntimeError) as error:
        raise Mistake(f"the student couldn't generate ({error}). Try another --layers") from None


# --- The command ---


def _cuts(config: Any, args: argparse.Namespace) -> list[Cut]:
    cuts = [_plan(config, "decoder" if config.is_encoder_decoder else "model", args.layers, "--layers")]
    if args.encoder_layers is None:
        return cuts
    if not config.is_encoder_decoder:
        raise Mistake(f"{args.teacher} has no encoder, so drop --encoder-layers")
    cuts.append(_plan(config, "encoder", args.encoder_layers, "--encoder-layers"))
    if cuts[1].field == "num_layers" and args.encoder_layers < args.layers:
        raise Mistake(
            "transformers sizes a T5's KV cache by its encoder, so --encoder-layers must be at least --layers"
        )
    return cuts


def write_student(args: argparse.Namespace) -> None:
    out = args.out.resolve()
    if out.exists() and any(out.iterdir()):
        raise Mistake(f"--out {args.out} already holds files; choose another")
    if stored_tuning(args.teacher):
        raise Mistake(f"{args.teacher} holds a tuning that can't be merged into its weights. Give a whole model")
    flags = common.Args(trust_remote_code=args.trust_remote_code, dtype="fp32")
    model = common.Model(args.teacher, flags, trained=False, seq2seq=None)
    cuts = _cuts(model.config, args)

    teacher = load.read(model.source, "auto", flags)
    config = copy.deepcopy(teacher.config)
    for cut in cuts:
        _cut_config(config, cut)
        print(f"Of the {cut.stack}'s {cut.depth} layers, keeping {', '.join(map(str, cut.kept))}.")

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:  # Only a checked student gets the name.
        folder = Path(scratch, "student")
        save.save_model(_build(teacher, config, cuts), model.source, teacher.dtype, folder)
        _record_cut(folder / "config.json", teacher.config, config)
        save.save_tokenizer(model, folder)
        save.follow_umask(folder)
        student = load.read(load.locate(str(folder), flags), "auto", flags)
        difference = logit_difference(teacher, student, cuts)
        if not difference <= max(1e-5, torch.finfo(student.dtype).eps):
            raise Mistake(
                f"the student's logits differ by {difference:.2g} from the teacher's without the dropped layers. "
                f"A layer of {config.model_type} seems to depend on its number, so it can't be pruned"
            )
        _check_cache(student)
        folder.rename(out)
    hand_on_record(args.teacher, out)  # so that no run scores the student on rows that its teacher was trained on
    print(f"Checked: it computes what the teacher does when that skips the other layers (error {difference:.2g}).")
    print(f"{args.out} has {student.num_parameters():,} of the teacher's {teacher.num_parameters():,} parameters.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", required=True, help="Hub name or folder")
    parser.add_argument("--layers", type=int, required=True, help="layers to keep; in a seq2seq model, the decoder's")
    parser.add_argument("--encoder-layers", type=int, help="encoder layers to keep (default: all)")
    parser.add_argument("--out", type=Path, required=True, help="the student's folder, new or empty")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code in the teacher's repository")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        write_student(args)
    except (Mistake, OSError, ValueError) as error:  # transformers refuses a model with one of the last two.
        parser.exit(2, f"error: {str(error)[:800]}\n")


if __name__ == "__main__":
    main()
