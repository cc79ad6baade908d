"""Gets data and models in and out for plainkd's scripts. It computes no loss, picks no token and steps no optimizer.

Here are the model with its DDP and FSDP wrappers, its logits, and `launch`. The other names are handed on from
_common/, where each job has a module. docs/reference.md lists them all.
"""

from __future__ import annotations

import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

if __package__:  # Installed, the folder beside this file is plainkd._common.
    sys.modules["_common"] = importlib.import_module("._common", __package__)

from _common.aliases import Row, Scores, T
from _common.args import Args, DataArgs, ModelArgs, RunArgs, TuneArgs
from _common.data.batches import Batch, length, micro_batches, split_in_step, token_batches
from _common.data.encoding import Encode, Encoder
from _common.data.examples import Example, show_example
from _common.data.files import read_rows
from _common.data.judging import checks_value, judge, judge_all, parse_number, same_value
from _common.data.layouts import COT_MARKER
from _common.data.programs import run_program
from _common.data.retelling import Reteller, retold
from _common.data.scores import Prediction, gather_predictions, mean_scores, predict, rouge, score_text, words
from _common.data.seqkd import answered_by
from _common.data.splits import Data, Split, load_data, load_split, step_indices
from _common.data.tokens import Tokens, tokenizer_difference
from _common.disk import FORMAT_VERSION
from _common.errors import Mistake, blame, is_out_of_memory
from _common.fields import as_text, fill_template, formatted_fields, template_fields
from _common.flags import flag, parse_flags
from _common.models import readying, weights
from _common.models.chunks import Function, Source, join_chunks, sum_chunks
from _common.models.decoder_supply import DecoderSupply
from _common.models.decoding import Decoder
from _common.models.estimate import estimate_memory
from _common.models.head import Head
from _common.models.memory import tokens_that_fit
from _common.models.network import Network
from _common.models.plain_copy import PlainCopy, weightless
from _common.ranks import (
    Sums,
    device,
    gather,
    join_ranks,
    on_rank_zero,
    rank,
    say,
    stop,
    sum_over_ranks,
    to_device,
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
    "Sums",
    "T",
    "TuneArgs",
    "answered_by",
    "as_text",
    "checks_value",
    "chunked",
    "device",
    "estimate_memory",
    "fill_template",
    "flag",
    "formatted_fields",
    "gather",
    "gather_predictions",
    "judge",
    "judge_all",
    "launch",
    "load_data",
    "load_split",
    "mean_scores",
    "micro_batches",
    "on_rank_zero",
    "pair_models",
    "parse_flags",
    "parse_number",
    "per_position",
    "predict",
    "rank",
    "read_rows",
    "retold",
    "rouge",
    "run_program",
    "same_value",
    "say",
    "score_text",
    "show_example",
    "split_in_step",
    "step_indices",
    "sum_over_ranks",
    "template_fields",
    "to_device",
    "token_means",
    "tokenizer_difference",
    "warn",
    "words",
    "world_size",
]


# --- The model ---


class Model(Tokens):
    """A language model, however it is tuned and distributed. Making one checks it; loading then reads the weights.

    `seq2seq` says whether it must be an encoder-decoder or must not; None takes either kind.
    `prefix_length` is the number of vectors that will go before its rows, and take a gradient.
    A frozen model's weights have the type of the computation. Ask for `fp32` if you will move them by small steps.
    """

    _wrapped: Any  # the network, under DDP if it is trained on several ranks
    _supply: DecoderSupply

    def __init__(
        self,
        name: str,
        args: Args,
        *,
        trained: bool = True,
        seq2seq: bool | None = False,
        prefix_length: int = 0,
        fp32: bool = False,
    ) -> None:
        self.config, base = weights.load_config(name, args)
        if seq2seq is None:
            seq2seq = bool(self.config.is_encoder_decoder)
        super().__init__(name, base, args, trained=trained, seq2seq=seq2seq)
        self.dtype = weights.compute_dtype(args.dtype)
        self.width: int | None = None  # where logits are cut, so that two models' agree in shape
        self.prefix_length = prefix_length
        self._fp32 = fp32
        self._reteller: Reteller | None = None  # of a teacher whose template is not its student's
        self._group = [self]  # the models that read the same micro-batches
        self._weight_counts = 0, 0  # trained and frozen
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and ours keep changing.
        with blame(name):
            weights.check(self, self.config, prefix_length)
        if args.check:  # Weights that have shapes and no values, to be counted.
            self._list_weights(weights.sketch_network(self, self.config, self.dtype, fp32))

    def load(self, folder: Path | None = None) -> None:
        """Load as --parallel says. Given a `folder` that `save` wrote, these three read that one, only to score."""
        if self.args.parallel == "fsdp":
            self.load_with_fsdp(folder)
        else:
            self.load_with_ddp(folder)

    def load_with_ddp(self, folder: Path | None = None) -> None:
        """Every rank reads the whole model. DDP averages the gradients during a step's last backward pass."""
        net = self._read(folder, device())
        self._adopt(net, weightless(net))
        if not self.trained or folder:
            return
        self._supply.probe()  # Now, and not at the first dev score.
        if world_size() > 1:
            self._wrapped = DistributedDataParallel(net, gradient_as_bucket_view=True)
            # DDP lays out its buckets anew after one pass. Spend it now, so that a resumed step sums in the same order.
            chunked(lambda logits: {"loss": logits.sum(-1)}, self(Batch([])))["loss"].backward()
            net.zero_grad()

    def load_with_fsdp(self, folder: Path | None = None) -> None:
        """Rank 0 reads the model, and each rank keeps a shard of every layer.

        FSDP gathers a layer for each pass through it, and averages and shards its gradients in every backward pass.
        """
        if not dist.is_initialized():
            join_ranks(store=dist.HashStore(), rank=0, world_size=1)
        net, structure = readying.read_on_rank_zero(lambda: self._read(folder, torch.device("cpu")))
        if rank() > 0:
            # transformers learns which outputs a model can give, such as its router's, only by building one.
            weights.sketch_network(self, self.config, self.dtype)
        options = readying.fsdp_options(self.dtype, self.args.cpu_offload)
        for block in readying.receive_blocks(net):
            # The root holds the embedding and the head, which `chunked` needs after the forward pass has returned.
            fully_shard(block, reshard_after_forward=block is not net, **options)
        self._adopt(net, structure)

    def _read(self, folder: Path | None, on: torch.device) -> Network:
        name = str(folder or self.name)
        trained = self.trained and not folder
        with blame(name):
            net = weights.build_network(name, self, self.config, self.dtype, trained, self._fp32)
            readying.probe(net.to(on), name)
        return net

    def _adopt(self, net: Network, structure: Network) -> None:
        if self.args.compile:
            readying.compile_layers(net)
        self._net = net
        self._wrapped = net
        self._structure = structure
        self._list_weights(net)
        copy = PlainCopy(structure, self.all_weights, self.dtype, device())
        self._supply = DecoderSupply(self.name, copy, self.args.max_prompt_length, self.forced_ids)
        wait_for_ranks()

    def _list_weights(self, net: Network) -> None:
        self.all_weights: dict[str, Tensor] = dict(net.named_parameters())
        trained = {key: weight for key, weight in self.all_weights.items() if weight.requires_grad}
        self.weights = trained or self.all_weights  # those to train, or all of a frozen model's
        self._frozen = not trained
        trained_count = sum(weight.numel() for weight in trained.values())
        self._weight_counts = trained_count, sum(weight.numel() for weight in net.parameters()) - trained_count

    def micro_batches(self, examples: Sequence[Example], whole_prompt: bool = False) -> list[Batch]:
        """This rank's examples, cut into passes as --micro-batch-tokens or --micro-batch-size says."""
        if not self.args.batches_by_tokens:
            return micro_batches(examples, self.args.micro_batch_size, whole_prompt)
        loaded = [model._net for model in self._group if hasattr(model, "_net")]
        padded = not all(net.paths.packed for net in loaded)
        return token_batches(examples, self.token_budget, padded, whole_prompt)

    @property
    def token_budget(self) -> int:
        """Of one forward pass."""
        return self.args.micro_batch_tokens or tokens_that_fit(self._group)

    def accumulate(self, batches: Sequence[T]) -> Iterator[T]:
        """Go through a step's micro-batches, after which the gradients are averaged over the ranks."""
        for count, batch in enumerate(batches, 1):
            waits = isinstance(self._wrapped, DistributedDataParallel) and count < len(batches)
            with self._wrapped.no_sync() if waits else nullcontext():
                yield batch
        self._supply.has_trained = True

    def __call__(self, batch: Batch, prefix: Tensor | None = None, dropout: bool = False) -> Logits:
        """Logits at the batch's scored positions. `prefix`, [m, D], goes before every row's input embeddings."""
        if self._reteller:
            batch = self._reteller.batch(batch)
        if self._net.training != dropout:
            self._net.train(dropout)
        if isinstance(self._net, FSDPModule):
            self._net.reshard()  # A pass with no backward leaves the root gathered, and the shards may have changed.
        learns = torch.is_grad_enabled()
        forward = self._wrapped if learns else self._net
        recomputes = learns and self._saves_memory(batch)
        with readying.recomputed(self._net) if recomputes else nullcontext():
            output = forward(batch, prefix)

        logits = Logits(output.hidden, self)
        logits._states = output.states
        if output.balancing_loss is not None:
            logits.balancing_loss = output.balancing_loss * len(batch.labels)
        return logits

    def _saves_memory(self, batch: Batch) -> bool:
        """One row can be longer than the budget. A frozen model then keeps within it all the same."""
        if self.args.activation_checkpointing:
            return True
        too_long = max(map(length, batch.examples)) > self.token_budget
        return self._frozen and self.args.batches_by_tokens and too_long

    @contextmanager
    def using_weights(self, others: dict[str, Tensor]) -> Iterator[None]:
        """Other values in place of some of `weights`, for passes without gradient. A backward pass must not be due."""
        self._exchange(others)
        try:
            yield
        finally:
            self._exchange(others)

    @torch.no_grad()
    def _exchange(self, others: dict[str, Tensor]) -> None:
        for key, other in others.items():
            own = self.weights[key].clone()
            self.weights[key].copy_(other)
            other.copy_(own)
        if isinstance(self._net, FSDPModule):
            self._net.reshard()  # What it has gathered is out of date.

    def head(self, hidden: Tensor) -> Tensor:
        """All the logits of a few positions, computed in float32: [n, D] -> [n, V]. For many, use `chunked`."""
        return Head(self._net, self.width, torch.float32)(hidden)

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        """The input embeddings of some tokens, [len(ids), D]."""
        if isinstance(self._net, FSDPModule):
            self._net.unshard()
        return self._net.hf.get_input_embeddings()(to_device(ids))

    @contextmanager
    def decoder(self, examples: Sequence[Example], steps: int) -> Iterator[Decoder]:
        """A decoder for these prompts. All ranks must enter; after that none waits for another, even under FSDP."""
        with self._supply.open(), self._supply.decoder(self._prompts(examples), steps, self.width) as decoder:
            yield decoder

    def decoders(self, examples: Sequence[Example], steps: int) -> Iterator[tuple[Sequence[Example], Decoder]]:
        """The prompts in order, as many at a time as there is memory for, each lot with its decoder."""
        with self._supply.open():
            for wave in self._supply.waves(examples, steps):
                with self._supply.decoder(self._prompts(wave), steps, self.width) as decoder:
                    yield wave, decoder

    def _prompts(self, examples: Sequence[Example]) -> Sequence[Example]:
        if not self._reteller:
            return examples
        return [self._reteller(example.with_answer([])) for example in examples]

    def save(self, folder: Path) -> None:
        """Write the model so that transformers loads it, or if its tuning can't be merged, so that we do."""
        self._stop_if_ruined()
        copy = PlainCopy(self._structure, self.all_weights, torch.float32, torch.device("cpu"))
        copy.fill(wanted=rank() == 0)
        if rank() == 0:
            weights.save_network(copy.net, self, folder)

    @torch.no_grad()
    def _stop_if_ruined(self) -> None:
        """Weights can be finite and yet so large that the logits aren't. With no dev rows, nothing else would tell."""
        logits = self.head(self(Batch([Example([5, 3], [4, 6])])).hidden)
        if not all(gather(bool(logits.isfinite().all()))):
            stop("the trained model's logits are not finite, so it is not saved. Try a lower --lr.", status=1)

    def fingerprint(self) -> str:
        """A cheap hash of the weights that it starts from, and of its tokenizer and template."""
        tokens = "" if self.args.row_format == 1 else self.fingerprint_of_tokens()  # Format 1 fixes no date.
        return weights.fingerprint(self.name) + tokens


def pair_models(teacher: Model, student: Model) -> None:
    """Make sure that a token id means the same to both, and let them agree on where logits and answers end."""
    if teacher.seq2seq != student.seq2seq:
        raise Mistake("only one of --teacher and --student is an encoder-decoder. Go through text, with kd.py --seqkd")
    difference = tokenizer_difference(teacher, student)
    if difference:
        raise Mistake(
            f"the tokenizers of --teacher and --student differ, so their logits can't be compared: {difference}. "
            "Choose models that share one, go through text with kd.py --seqkd, or use examples/forks/cross_tokenizer.py"
        )
    if _vocabulary(teacher) != _vocabulary(student):
        teacher.width = student.width = len(student.tokenizer)
    if teacher.stop_ids != student.stop_ids:
        warn(f"the teacher's end tokens are {teacher.stop_ids}, the student's {student.stop_ids}; answers stop on any")
    teacher.stop_ids = student.stop_ids = sorted({*teacher.stop_ids, *student.stop_ids})
    reteller = Reteller(student, teacher)
    if reteller.differs:
        say("The teacher reads each prompt in its own template, followed by the student's tokens of the answer.")
        teacher._reteller = reteller
    student._group.append(teacher)
    teacher._group = student._group


def _vocabulary(model: Model) -> int:
    return model.config.get_text_config().vocab_size


# --- Its logits ---


class _Pair(NamedTuple):
    hidden: Tensor  # what `model.head` takes: [N, D], or the logits themselves where the head can't be run apart
    model: Model


class Logits(_Pair):
    """Logits that haven't been computed yet, since N x vocabulary is too much to hold. See `chunked`."""

    balancing_loss: Tensor | float = 0.0  # of a mixture of experts whose config asks for it, as a sum over the N
    _states: Tensor | None = None

    @property
    def states(self) -> Tensor:
        """The last hidden states, [N, D]."""
        if self._states is None:
            raise Mistake(f"{self.model.name} doesn't show us its hidden states")
        return self._states

    def at(self, positions: Tensor) -> Logits:
        """Those at some of the N positions, in any order and as often as they are named."""
        logits = Logits(self.hidden[positions], self.model)
        if self._states is not None:
            logits._states = self._states[positions]
        return logits


def _source(argument: Logits | Tensor, learns: bool) -> Source:
    if not isinstance(argument, Logits):
        return Source(argument)
    head = Head(argument.model._net, argument.model.width)
    if learns:
        return Source(argument.hidden, head)
    return Source(argument.hidden.detach(), head.detached())


def _widest(*arguments: Logits | Tensor) -> int:
    return max(_vocabulary(logits.model) for logits in arguments if isinstance(logits, Logits))


def chunked(function: Callable[..., dict[str, Tensor]], learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Sum `function(learner, *fixed)` over all positions, with only a chunk of the logits in memory at a time.

    `function` gets [n, V] for each Logits and n rows of each tensor, and returns named values per position.
    The one named "loss" carries gradient: to the learner and to the tensors, but to no other model's logits.
    """
    head = Head(learner.model._net, learner.model.width)
    others = [_source(argument, learns=False) for argument in fixed]
    return sum_chunks(function, learner.hidden, head, others, _widest(learner, *fixed))


def per_position(function: Function, learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Like `chunked`, but it gives each value at every position, [N], and all carry gradient. It is slower."""
    sources = [_source(learner, learns=True)]
    sources += [_source(argument, learns=False) for argument in fixed]
    return join_chunks(function, sources, _widest(learner, *fixed))


# --- Starting a script ---

_OUT_OF_MEMORY = (
    "error: out of memory. Lower --micro-batch-tokens, --micro-batch-size or --eval-batch-size, or add --parallel fsdp "
    "or --activation-checkpointing, and the run resumes. In a new run, lower --batch-size, --max-prompt-length or "
    "--max-new-tokens, or use --tune lora. --check estimates what a run needs."
)


def launch(main: Callable[[T], None], kind: type[T]) -> None:
    """Join the other ranks, if torchrun started any, and run `main` on the command line's flags."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if "RANK" in os.environ:
            join_ranks()
        main(parse_flags(kind, description=sys.modules[main.__module__].__doc__))
    except Mistake as mistake:
        stop(str(mistake), status=2)
    except (RuntimeError, MemoryError, OSError) as error:
        if is_out_of_memory(error):
            sys.exit(_OUT_OF_MEMORY)
        if isinstance(error, OSError):
            sys.exit(f"error: {error}. What was saved before is whole, and the same command resumes the run.")
        raise
    if dist.is_initialized():
        wait_for_ranks()
        dist.destroy_process_group()
