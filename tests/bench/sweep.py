"""Which of transformers' architectures plainkd gets right, and how fast: docs/models.md's table.

    python tests/bench/sweep.py [MODEL_TYPE ...] [--keep FILE]

Each is built small with random weights, and held against its own forward pass on one row at a time.
On a GPU, real or simulated, the table instead says how each decodes there in bf16:

    python tests/simulated_cuda tests/bench/sweep.py

The exit status is 1 if any gives a wrong result or a traceback.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import get_args

import peft
import torch
import torch.nn.functional as F
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2]))
import helpers
from bench.small_models import CAUSAL, SEQ2SEQ, auto_class, small_model

import common
from _common.flags import Place
from _common.tuning.projections import Projections

WITH_IMAGES = ["llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]  # Only these of the many are tried.
STEPS = 4
EXAMPLES = [  # Two are longer than the small models' windows and chunks.
    common.Example([5, 9, 4, 7, 12, 3, 8, 15, 6, 10, 11, 4, 13], [8, 3, 6, 14]),
    common.Example([7, 3], [4, 4, 9, 5]),
    common.Example([5, 9, 4, 14, 6, 3, 10], [11, 7, 12, 3]),
]


class Wrong(Exception):
    pass


def expect(found, wanted, what):
    error = (found - wanted).norm() / wanted.norm()
    if not error < 2e-3:
        raise Wrong(f"{what} off by {error:.1%}")


def own_logits(plain):
    """From one unpadded row at a time."""
    found = []
    for example in EXAMPLES:
        if plain.config.is_encoder_decoder:
            ids = torch.tensor([[start_token(plain), *example.answer[:-1]]])
            output = plain(input_ids=torch.tensor([example.prompt]), decoder_input_ids=ids, use_cache=False)
        else:
            output = plain(input_ids=torch.tensor([example.prompt + example.answer[:-1]]), use_cache=False)
        found.append(output.logits[0, -STEPS:])
    return torch.cat(found)


def start_token(plain):
    token = getattr(plain.config, "decoder_start_token_id", None)
    if token is None:
        return plain.prepare_decoder_input_ids_from_labels(torch.tensor([[3, helpers.END]]))[0, 0]
    return token


def load(folder, plain, trained=True, **flags):
    settings = helpers.SMALL | {"tokenizer": str(Path(folder).parent / "tokenizer")} | flags
    seq2seq = plain.config.is_encoder_decoder
    model = common.Model(str(folder), common.Args(**settings), trained=trained, seq2seq=seq2seq)
    model.load()
    return model


def cross_entropy(logits, labels):
    return {"loss": F.cross_entropy(logits, labels, reduction="none")}


def backward(model):
    batch = common.Batch(EXAMPLES)
    common.chunked(cross_entropy, model(batch), batch.labels)["loss"].backward()


@torch.no_grad()
def decoded_logits(model):
    """The last logits of the last and the first row, after the one between has been dropped."""
    answers = common.to_device([example.answer for example in EXAMPLES])
    rows = common.to_device([2, 0])
    with model.decoder(EXAMPLES, STEPS) as decoder:
        decoder.next_logits(None)
        decoder.next_logits(answers[:, 0])
        decoder.keep(rows)
        for step in range(1, STEPS - 1):
            logits = decoder.next_logits(answers[rows, step])
    return logits, type(decoder)


def check_gradients(model, plain):
    ours, theirs = [], []
    for key, weight in plain.named_parameters():
        gradient = model.all_weights[f"hf.{key}"].grad
        if gradient is None and f"hf.{key}" in model.weights and not model._net.weights_that_may_idle():
            raise Wrong(f"{key} is trained and has no gradient")
        for found, value in ((ours, gradient), (theirs, weight.grad)):
            found.append(torch.zeros(weight.numel()) if value is None else value.flatten())
    expect(torch.cat(ours), torch.cat(theirs), "gradient")


@torch.no_grad()
def check_saved(folder, plain, wanted):
    saved = auto_class(plain.config).from_pretrained(folder, attn_implementation=plain.config._attn_implementation)
    if saved.config.architectures != [type(plain).__name__]:
        raise Wrong(f"saved as {saved.config.architectures}")
    expect(own_logits(saved), wanted, "saved model")


def check_training(root, plain):
    """Returns the fast paths that it lacks."""
    model = load(root / "base", plain)
    wanted = own_logits(plain)
    F.cross_entropy(wanted, helpers.labels_of(EXAMPLES), reduction="sum").backward()
    wanted = wanted.detach()
    with torch.no_grad():
        expect(helpers.our_logits(model, EXAMPLES), wanted, "logits")
    backward(model)
    check_gradients(model, plain)
    logits, decoder = decoded_logits(model)
    expect(logits, wanted[[3 * STEPS - 1, STEPS - 1]], "decoding")
    model.save(root / "full")
    check_saved(root / "full", plain, wanted)

    paths = model._net.paths
    has = {"packed rows": paths.packed, "a KV cache": decoder is not common.Decoder, "a chunked head": paths.head}
    return [name for name, works in has.items() if not works]


def check_on_gpu(root, plain):
    """Returns how it decodes. In fp32 that must give the logits of the model's own forward pass on the CPU."""
    with torch.no_grad():
        wanted = own_logits(plain)
    logits, _ = decoded_logits(load(root / "base", plain))
    expect(logits.cpu(), wanted[[3 * STEPS - 1, STEPS - 1]], "decoding")
    way = load(root / "base", plain, dtype="bf16")._scheduler.way
    kinds = {"GraphDecoder": "CUDA graphs", "SlotDecoder": "A fixed cache, without graphs"}
    kinds |= {"OwnCacheDecoder": "The model's own cache", "Decoder": "No cache"}
    return [kinds[way.kind.__name__] + " and flash attention" * way.flash]


def check_bf16(root, plain):
    model = load(root / "base", plain, dtype="bf16", activation_checkpointing=True)
    backward(model)
    if not decoded_logits(model)[0].isfinite().all():
        raise Wrong("decoding in bf16 is not finite")


def check_lora(root, plain):
    """On the default targets, and on all others that the model has. It comes last, since peft changes `plain`."""
    places = {"q", "v"}
    for place in get_args(Place):
        with contextlib.suppress(common.Mistake):
            Projections(plain).find(place, experts=True)
            places.add(place)
    model = load(root / "base", plain, tune="lora", tune_size=2, tune_targets=tuple(sorted(places)))
    for weight in model.weights.values():
        weight.data.normal_(std=0.1)
    with torch.no_grad():
        wanted = helpers.our_logits(model, EXAMPLES)
        model.save(root / "lora")
        check_saved(root / "lora", plain, wanted)
        theirs = peft.PeftModel.from_pretrained(plain, root / "lora/adapter")
        expect(own_logits(theirs.get_base_model()), wanted, "peft's adapter")


def attempt(check, *arguments):
    """What a check returns, or what went wrong in words."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return check(*arguments) or []
    except common.Mistake as mistake:
        return f"refused: {mistake}"
    except Wrong as error:
        return f"wrong: {error}"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"traceback: {error!r:.300} in {Path(frame.filename).name}:{frame.lineno}"


def sweep(model_type, root):
    try:
        built = small_model(model_type)
        built.save_pretrained(root / "base")
        config = built.config
        plain = auto_class(config).from_pretrained(root / "base", attn_implementation="eager")
        for key, weight in plain.named_parameters():  # Reading thaws what the model froze.
            weight.requires_grad = built.get_parameter(key).requires_grad
        with torch.no_grad():
            own_logits(plain)
    except Exception as error:
        return {"unbuilt": f"{error!r:.100}"}
    helpers.word_tokenizer(end=config.is_encoder_decoder).save_pretrained(root / "tokenizer")

    if torch.cuda.is_available():
        return {"gpu": attempt(check_on_gpu, root, plain)}
    result = {"training": attempt(check_training, root, plain)}
    if isinstance(result["training"], list):
        result["bf16"] = attempt(check_bf16, root, plain)
        result["lora"] = attempt(check_lora, root, plain)
    return result


def verdicts(result):
    """The table's lines on which a model stands."""
    if "unbuilt" in result:
        return ["Not checked"]
    lacks = result.get("training", result.get("gpu"))
    if isinstance(lacks, str):
        return [lacks.partition(":")[0].capitalize()]
    if "gpu" in result:
        return lacks
    found = [f"Right, without {' or '.join(lacks)}" if lacks else "Right and fast"]
    for name, option in (("bf16", "`--dtype bf16`"), ("lora", "`--tune lora`")):
        if result[name]:
            found.append(f"{result[name].partition(':')[0].capitalize()} with {option}")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=sorted({*CAUSAL, *SEQ2SEQ, *WITH_IMAGES}))
    parser.add_argument("--keep", type=Path, help="a file of results, a line each; those in it are not made again")
    args = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    kept = {}
    if args.keep and args.keep.exists():
        kept = dict(helpers.read_lines(args.keep))
    table = defaultdict(list)
    for model_type in args.model_types:
        if model_type not in kept:
            with tempfile.TemporaryDirectory() as root:
                kept[model_type] = sweep(model_type, Path(root))
            print(model_type, kept[model_type], file=sys.stderr)
            if args.keep:
                args.keep.write_text("".join(json.dumps(line) + "\n" for line in kept.items()))
        for verdict in verdicts(kept[model_type]):
            table[verdict].append(model_type)

    print("| Result | Model types |\n|---|---|")
    for verdict, model_types in sorted(table.items()):
        print(f"| {verdict} ({len(model_types)}) | {', '.join(model_types)} |")
    sys.exit(any(verdict.startswith(("Wrong", "Traceback")) for verdict in table))


if __name__ == "__main__":
    main()
