"""The parameter-efficient modes: which flags each reads, and which module adds its weights."""

from dataclasses import fields
from typing import Any, NamedTuple

from ..args import TuneArgs
from ..errors import Mistake
from ..flags import option
from ..ranks import warn
from . import bottlenecks, prefixes, updates
from .network import Network
from .projections import Projections

_FLAGS_READ = {
    "lora": ["tune_size", "tune_alpha", "tune_targets", "tune_dropout"],
    "prompt": ["tune_size", "tune_init", "tune_decoder_size"],
    "prefix": ["tune_size", "tune_bottleneck"],
    "adapter": ["tune_size"],
    "parallel-adapter": ["tune_size"],
    "compacter": ["tune_size", "tune_factors"],
}


class Tuning(NamedTuple):
    flags: TuneArgs
    format_1: bool  # If so, its weights go exactly where the first release put them.

    @property
    def prompt_length(self) -> int:
        """How many positions it takes before each prompt."""
        if self.flags.tune != "prompt":
            return 0
        return self.flags.tune_size or prefixes.DEFAULT_LENGTH


def check_flags(given: TuneArgs, tuning: Tuning) -> None:
    """Speak up about a flag that would have no effect. `tuning` has other flags if the model was tuned before."""
    mode = tuning.flags.tune
    if given.tune not in ("full", mode):
        raise Mistake(f"it was tuned with --tune {mode}. Go on in that mode, or with --tune full")
    if mode == "lora" and given.tune_alpha == 0 and not tuning.format_1:
        raise Mistake("--tune-alpha 0 would scale the update to nothing. Give a positive number, or leave it out")

    for field in fields(TuneArgs)[1:]:
        value = getattr(given, field.name)
        if value == getattr(type(given), field.name):
            continue
        if field.name not in _FLAGS_READ.get(mode, []):
            warn(f"{option(field.name)} has no effect with --tune {mode}")
        elif value != getattr(tuning.flags, field.name):
            warn(f"{option(field.name)} has no effect: the model goes on with the tuning that it has")


def tune(net: Network, tuning: Tuning, tokenizer: Any) -> list[str]:
    """Add a mode's weights, and return what it passes over, in words.

    They act through hooks, so the model's own modules and their names stay as they were.
    """
    args = tuning.flags
    projections = Projections(net.hf, tuning.format_1)
    match args.tune:
        case "lora":
            net.tuning.extend(updates.lora(projections, args, rank=args.tune_size or 8))
        case "ia3":
            net.tuning.extend(updates.ia3(projections))
        case "prompt":
            prefixes.add_prompts(net, args, tokenizer)
        case "prefix":
            prefixes.add_prefixes(net, projections, args)
        case "adapter" | "compacter":
            net.tuning.extend(bottlenecks.serial_adapters(projections, args))
        case "parallel-adapter":
            net.tuning.extend(bottlenecks.parallel_adapters(projections, args))
        case "bitfit":
            net.tuning.extend(bottlenecks.missing_biases(net.hf, projections))
    return projections.gaps()
