"""Gets data and models in and out for plainkd's scripts. It computes no loss, picks no token and steps no optimizer.

Here are the model, its logits, and `launch`. The other names are handed on from _common/, where each job has a module.
docs/reference.md lists them all.
"""

from __future__ import annotations

import errno
import importlib
import io
import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import datasets
import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

if __package__:  # Installed, the folder beside this file is plainkd._common.
    sys.modules["_common"] = importlib.import_module("._common", __package__)

from _common.data import batch as batching
from _common.data.batch import Batch, Example, show_example, split_in_step, uniform_numbers
from _common.data.encode import Encode, Encoder
from _common.data.files import read_rows
from _common.data.layouts import COT_MARKER
from _common.data.seqkd import answered_by
from _common.data.splits import Data, Split, load_data, load_split, step_indices
from _common.data.tasks import words
from _common.data.teacher_template import TeacherPrompts, retold
from _common.data.tokenizer import Tokens, tokenizer_difference
from _common.decoding.decoders import Decoder
from _common.decoding.scheduler import Scheduler
from _common.disk import FORMAT_VERSION, locked
from _common.distributed import (
    Sums,
    device,
    gather,
    join_ranks,
    on_rank_zero,
    prepare_device,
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
from _common.errors import Mistake, blame, is_out_of_memory
from _common.evaluation.final_answers import checks_value, judge, judge_all, parse_number, run_program, same_value
from _common.evaluation.loop import agreement, check_teacher, evaluate, predict_all
from _common.evaluation.metrics import Prediction, gather_predictions, mean_scores, predict, rouge, score_text
from _common.flags import (
    UNLIMITED,
    Args,
    DataArgs,
    DistillationArgs,
    ModelArgs,
    OptimizerArgs,
    RunArgs,
    SamplingArgs,
    Schedule,
    TuneArgs,
    flag,
    parse_flags,
    repeated_flags,
)
from _common.format_strings import as_text, fill_template, formatted_fields, template_fields
from _common.hub import fingerprint
from _common.model import load as loading
from _common.model.chunked_logits import Function, Head, Source, Vocabulary, join_chunks, run_chunk, sum_chunks
from _common.model.forward import Embed, Network, recomputed
from _common.model.fusion import compile_for_training, run_compiled
from _common.model.memory import estimate_memory, tokens_that_fit
from _common.model.probes import probe
from _common.model.save import save_network
from _common.model.sharding import PlainCopy, read_on_rank_zero, receive_blocks, weightless
from _common.run.run import Run
from _common.signals import Interrupted, interruptible
from _common.types import Row, Scores, T

# A script imports this module by a name that no other project's common.py has.
if TYPE_CHECKING:
    import common as plainkd_common
else:
    plainkd_common = sys.modules[__name__]


# --- The model ---


class Model(Tokens):
    """A language model, however it is tuned and distributed. Making one checks it; loading then reads the weights.

    `seq2seq` says whether it must be an encoder-decoder or must not; None takes either kind.
    `prefix_length` is the number of vectors that will go before its rows, and take a gradient.
    A frozen model's weights have the type of the computation. Ask for `fp32` if you will move them by small steps.
    """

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
        self.source = source = loading.locate(name, args, trained)
        self.config = source.config
        if seq2seq is None:
            seq2seq = bool(self.config.is_encoder_decoder)
        super().__init__(name, source.base, args, own=source.own, trained=trained, seq2seq=seq2seq)
        self.dtype = loading.compute_dtype(args.dtype)
        self.width: int | None = None  # how many logits are kept, so that two models' agree in shape
        self.prefix_length = prefix_length
        self.fp32 = fp32
        self.all_weights: dict[str, Tensor] = {}
        self.weights: dict[str, Tensor] = {}  # those to train; or of a frozen model, all
        self.tuning_targets: list[str] = []
        self.tokens_read = 0  # by passes that it learns from
        self.pair: Pair | None = None
        self.is_packed = True  # until its network is found to need padding
        self._prompts: TeacherPrompts | None = None  # of a teacher whose template is not its student's
        self._token_budget = 0
        prepare_device()
        if args.cpu_offload and device().type == "cuda" and torch.get_num_threads() == 1:  # as torchrun leaves it
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // torch.cuda.device_count()))  # for AdamW
        with blame(name):
            loading.check(self, source)
            self.context, self._rescaled_after = loading.length_limits(source, prefix_length)
            if args.check:  # Weights that have shapes and no values, to be counted.
                self._list_weights(loading.sketch_network(source, self, self.dtype, trained, fp32))
        self.embedded_tokens = self.config.get_text_config().vocab_size
        self.alone_from = self._rescaled_after  # the length from which a row shares no pass

    def join(self, pair: Pair, prompts: TeacherPrompts | None = None) -> None:
        """Take on what the pair shares. A teacher reads its student's examples as `prompts` gives them."""
        self.pair, self.width, self.reserved_per_turn = pair, pair.width, pair.reserved_per_turn
        self.alone_from = pair.alone_from
        self.stop_ids = sorted({*self.stop_ids, *pair.stop_ids})
        if self is pair.models[0]:
            self.context = pair.context
        elif prompts and prompts.differs:
            self._prompts = prompts
            self.context -= prompts.extra_tokens(exchanges=0)

    def read(self, folder: Path | None = None, for_fsdp: bool = False) -> Network:
        """The network, to be wrapped and given to `use`. Given a `folder` that `save` wrote, it is only to evaluate.

        `for_fsdp`, only rank 0 reads the weights, and `receive_blocks` sends them to the others.
        """
        source = loading.locate(str(folder), self.args) if folder else self.source

        def read_onto(place: torch.device) -> Network:
            with blame(source.name):
                net = loading.build_network(source, self, self.dtype, self.trained and not folder, self.fp32)
                probe(net.to(place), source.name)
            return net

        if not for_fsdp:
            net = read_onto(device())
            self._structure = weightless(net)
            return net
        if not dist.is_initialized():
            join_ranks(store=dist.HashStore(), rank=0, world_size=1)
        loading.on_meta_device(source.config, self.dtype, self.args)  # so that each rank imports the model's classes
        net, self._structure = read_on_rank_zero(lambda: read_onto(torch.device("cpu")))
        return net

    def use(self, wrapped: nn.Module) -> None:
        """From now on, run this: the network that `read` gave, as it is, sharded, or under DDP."""
        self._wrapped = wrapped
        self._net = cast(Network, wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped)
        self._list_weights(self._net)
        self.is_packed = self._net.paths.packed
        self.ends_with_eos |= not self._net.can_end_turn
        self._copy = copy = PlainCopy(self._structure, self.all_weights, self.dtype, device())
        longest_prompt = min(self.args.max_prompt_length, self.context)
        self._scheduler = Scheduler(
            self.name, copy, longest_prompt, self.forced_ids, self._rescaled_after, self.args.compile
        )
        wait_for_ranks()
        if any(weight.requires_grad for weight in self.weights.values()) and not isinstance(wrapped, FSDPModule):
            with self._scheduler.open():  # This probes decoding now, and not at the first evaluation.
                pass
        if isinstance(wrapped, DistributedDataParallel):
            # DDP lays out its buckets anew after one pass. Spend it now, so that a resumed step sums in the same order.
            chunked(lambda logits: {"loss": logits.sum(-1)}, self(Batch([])))["loss"].backward()
            wrapped.zero_grad()
        if self.args.compile:
            compile_for_training(self._net, self.name, backward=self.trained or self.prefix_length > 0)

    def load(self, folder: Path | None = None) -> None:
        """Read and wrap as --parallel says, for a script that has no `load` of its own."""
        if self.args.parallel == "fsdp":
            self.load_with_fsdp(folder)
        else:
            self.load_with_ddp(folder)

    def load_with_ddp(self, folder: Path | None = None) -> None:
        net = self.read(folder)
        learns = self.trained and not folder and world_size() > 1
        self.use(DistributedDataParallel(net, gradient_as_bucket_view=True) if learns else net)

    def load_with_fsdp(self, folder: Path | None = None) -> None:
        net = self.read(folder, for_fsdp=True)
        mesh = dist.device_mesh.init_device_mesh(device().type, (world_size(),))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=torch.cuda.is_available()) if self.args.cpu_offload else OffloadPolicy()
        for block in receive_blocks(net):
            fully_shard(
                block, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=block is not net
            )
        self.use(net)

    def _list_weights(self, net: Network) -> None:
        self.all_weights = dict(net.named_parameters())
        trained = {key: weight for key, weight in self.all_weights.items() if weight.requires_grad}
        self.weights = trained or self.all_weights
        self.tuning_targets = net.tuning_targets() if trained else []
        self._token_budget = 0

    @property
    def _group(self) -> Sequence[Model]:
        """The models that read the same micro-batches."""
        return self.pair.models if self.pair else [self]

    def micro_batches(self, examples: Sequence[Example], whole_prompt: bool = False) -> list[Batch]:
        """This rank's examples in parts for gradient accumulation, by --micro-batch-tokens or --micro-batch-size."""
        size, tokens = self.args.micro_batch_size or 8, UNLIMITED
        if self.args.batches_by_tokens:
            size, tokens = 0, self.token_budget
        padded = not all(model.is_packed for model in self._group)
        batches = batching.micro_batches(examples, size, tokens, padded, self.alone_from, whole_prompt)
        if self.ends_with_eos:
            for batch in batches:
                batch.labels = batch.labels.masked_fill(batch.labels == self.end_of_turn, self.tokenizer.eos_token_id)
        return batches

    @property
    def token_budget(self) -> int:
        """The most tokens in a micro-batch."""
        if not self._token_budget:
            loaded = [model for model in self._group if model.all_weights]
            self._token_budget = self.args.micro_batch_tokens or tokens_that_fit(loaded)
        return self._token_budget

    def accumulate(self, batches: Sequence[T]) -> Iterator[T]:
        """Go through a step's micro-batches, after which the gradients are averaged over the ranks."""
        for count, batch in enumerate(batches, 1):
            ddp = self._wrapped
            with ddp.no_sync() if isinstance(ddp, DistributedDataParallel) and count < len(batches) else nullcontext():
                yield batch
        self._scheduler.steps_trained += 1

    def in_own_template(self, batch: Batch) -> Batch:
        """A student's batch as its teacher reads it: each prompt in the teacher's chat template, if that differs."""
        return self._prompts.batch(batch) if self._prompts else batch

    def __call__(
        self, batch: Batch, prefix: Tensor | None = None, dropout: bool = False, embed: Embed | None = None
    ) -> Logits:
        """Logits at the batch's answer positions. A teacher reads the batch `in_own_template`.

        `prefix`, [m, D], goes before every row's input embeddings. For anything else, `embed(ids, embeddings)` gives
        the model's input; the rows may then have ids beyond the vocabulary, for it to fill in.
        """
        if not embed:
            batch = self.in_own_template(batch)
        if self._net.training != dropout:
            self._net.train(dropout)
        if isinstance(self._net, FSDPModule):
            self._net.reshard()  # A pass with no backward leaves the root gathered, and the shards may have changed.
        has_gradient = torch.is_grad_enabled()
        forward = self._wrapped if has_gradient else self._net
        with recomputed(self._net) if has_gradient and self._saves_memory(batch) else nullcontext():
            output = forward(batch, prefix, embed, learns=has_gradient and self.trained)
        balancing_loss = 0.0 if output.balancing_loss is None else output.balancing_loss * len(batch.labels)
        self.tokens_read += sum(map(batching.length, batch.examples)) * (has_gradient and self.trained)
        return Logits(output.hidden, Head(self._net, self._vocabulary), self, output.states, balancing_loss)

    def _saves_memory(self, batch: Batch) -> bool:
        """Whether to use activation checkpointing. A row that alone is longer than a micro-batch gets it too."""
        too_long = self.args.batches_by_tokens and max(map(batching.length, batch.examples)) > self.token_budget
        return self.args.activation_checkpointing or too_long

    @contextmanager
    def using_weights(self, others: dict[str, Tensor]) -> Iterator[None]:
        """Other values in place of some of `weights`, for passes without gradient. A backward pass must not be due."""
        self._exchange(others)
        try:
            yield
        finally:
            self._exchange(others)

    @contextmanager
    def using_prefix(self, vectors: Tensor) -> Iterator[None]:
        """`vectors`, [m, D], go before every row that the model reads or answers, and take no gradient."""
        self._net.prefix = self._copy.net.prefix = vectors.detach().to(device())
        try:
            yield
        finally:
            self._net.prefix = self._copy.net.prefix = None

    @torch.no_grad()
    def _exchange(self, others: dict[str, Tensor]) -> None:
        for key, other in others.items():
            own = self.weights[key].clone()
            self.weights[key].copy_(other)
            other.copy_(own)
        if isinstance(self._net, FSDPModule):
            self._net.reshard()  # What it has gathered is out of date.

    @property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.width, self.stop_ids)

    def head(self, hidden: Tensor) -> Tensor:
        """All the logits of a few positions, computed in float32: [n, D] -> [n, V]. For many, use `chunked`."""
        return Head(self._net, self._vocabulary, torch.float32)(hidden)

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        """The input embeddings of some tokens, [len(ids), D]."""
        if isinstance(self._net, FSDPModule):
            self._net.unshard()
        return self._net.hf.get_input_embeddings()(to_device(ids))

    @contextmanager
    def decoder(self, examples: Sequence[Example], steps: int) -> Iterator[Decoder]:
        """A decoder for these prompts. All ranks must enter. They next meet as they leave, even under FSDP."""
        prompts, limits = self._to_decode(examples, steps)
        with self._scheduler.open():
            if len(prompts) > 1 and max(map(batching.length, prompts)) + max(limits) >= self.alone_from:
                raise Mistake(f"{self.name}'s LongRoPE would let a long row rescale the rest; give --eval-batch-size 1")
            with self._scheduler.decoder(prompts, limits, self._vocabulary) as decoder:
                yield decoder
        wait_for_ranks()

    def decoders(self, examples: Sequence[Example], steps: int) -> Iterator[tuple[Sequence[Example], Decoder]]:
        """The prompts in order, as many at a time as there is memory for, each lot with its decoder."""
        prompts, limits = self._to_decode(examples, steps)
        with self._scheduler.open():
            for wave in self._scheduler.waves(prompts, limits, self.alone_from):
                with self._scheduler.decoder(prompts[wave], limits[wave], self._vocabulary) as decoder:
                    yield examples[wave], decoder
        wait_for_ranks()  # Another rank's answers may take far longer than a collective is allowed to.

    def _to_decode(self, examples: Sequence[Example], steps: int) -> tuple[list[Example], list[int]]:
        prompts = [example.with_answer([]) for example in examples]
        limits = [min(steps, self.sampling_limit(prompt)) for prompt in prompts]
        return list(map(self._prompts, prompts)) if self._prompts else prompts, limits

    def save(self, folder: Path) -> None:
        """Write the model so that transformers loads it, or if its tuning can't be merged, so that we do."""
        self._stop_if_ruined()
        copy = PlainCopy(self._structure, self.all_weights, torch.float32, torch.device("cpu"))
        copy.fill(wanted=rank() == 0)
        if rank() == 0:
            save_network(copy.net, self, self.source, folder)

    @torch.no_grad()
    def _stop_if_ruined(self) -> None:
        """Weights can be finite and yet so large that the logits aren't. With no dev rows, nothing else would tell."""
        logits = self.head(self(Batch([Example([5, 3], [4, 6])])).hidden)
        if not all(gather(bool(logits.isfinite().all()))):
            stop("the trained model's logits are not finite, so it is not saved. Try a lower --lr.", status=1)

    def fingerprint(self) -> str:
        """A cheap hash of the weights that it starts from, and of its tokenizer and template."""
        return fingerprint(self.name) + self.fingerprint_of_tokens()


@dataclass(frozen=True)
class Pair:
    """What a student shares with its teacher, or its teachers, besides any chat template that it adopts."""

    models: tuple[Model, ...]  # the student first
    stop_ids: tuple[int, ...]  # which count as one in `chunked`
    width: int | None  # how many logits are kept
    context: int
    reserved_per_turn: int  # of the context, for a teacher whose template is wordier
    alone_from: int


def pair_models(teacher: Model, student: Model) -> None:
    """Make two models' logits comparable. They come to share a chat template, stop tokens and a context length.

    The student takes the teacher's template only if it has none. In `chunked`, all their stop tokens count as one.
    """
    if teacher.seq2seq != student.seq2seq:
        raise Mistake("only one of --teacher and --student is an encoder-decoder. Go through text, with kd.py --seqkd")
    difference = tokenizer_difference(teacher, student)
    if difference:
        raise Mistake(
            f"the tokenizers of --teacher and --student differ, so their logits can't be compared: {difference}. "
            "Choose models that share one, go through text with kd.py --seqkd, or use examples/forks/cross_tokenizer.py"
        )
    student.adopt(teacher.template_for(student), teacher.stop_ids)
    prompts = TeacherPrompts(student, teacher)
    if prompts.differs:
        say("The teacher reads each prompt in its own template, followed by the student's tokens of the answer.")
    extra = prompts.extra_tokens(exchanges=0)
    sizes = [teacher.embedded_tokens, student.embedded_tokens, len(student.tokenizer)]
    is_alike = sizes[0] == sizes[1] and len(teacher.tokenizer) == len(student.tokenizer)
    pair = Pair(
        models=(*(student.pair.models if student.pair else [student]), teacher),
        stop_ids=tuple(student.stop_ids),
        width=student.width if is_alike else min(sizes),
        context=min(student.context, teacher.context - extra),
        reserved_per_turn=max(student.reserved_per_turn, math.ceil((prompts.extra_tokens(2) - extra) / 4)),
        alone_from=min(student.alone_from, teacher.alone_from - extra),
    )
    for model in pair.models:
        model.join(pair, prompts if model is teacher else None)


@torch.no_grad()
def check_can_stop(student: Model, teacher: Model, train: Split) -> None:
    """Refuse a student that hardly ever stops where its teacher does, for a loss that could never teach it to.

    Reverse KL weighs each token by the student's own probability, so it can't raise one that the student rules out.
    """
    if not train or train.is_resumed:
        return
    examples = [train[index] for index in range(min(len(train), 8))]
    ended = [example for example in examples if example.answer[-1:] and example.answer[-1] in student.stop_ids]
    source = "" if ended else " --seqkd --kd-ratio 1"
    chances = []  # at each answer's end
    for example in ended or easy_question(student):
        batch = Batch([example.with_answer(example.answer)])
        p, q = (model.head(model(batch).hidden[-1:])[0].softmax(-1).cpu() for model in (teacher, student))
        token = teacher.end_token(example)
        chances.append([p[student.stop_ids].sum(), q[student.stop_ids].sum(), q[token : token + 1].sum()])
    teacher_stops, on_any, on_teachers_token = on_rank_zero(lambda: torch.tensor(chances).T)
    weights = teacher_stops / teacher_stops.sum()  # of two geometric means
    theirs, ours = teacher_stops.mean(), (on_any**weights).prod()
    # A wordy chat model also stops far less often than its teacher, but it doesn't rule out the teacher's stop token.
    if theirs > 0.1 and ours < theirs / 5 and (on_teachers_token**weights).prod() < 1e-4:
        command = repeated_flags(student.args.changed(teacher=teacher.name), "teacher", "student")
        raise Mistake(
            f"the student can't learn to stop with this loss: where an answer ends, it stops with probability "
            f"{ours:.1g}, and the teacher with {theirs:.2f}. Warm it up with forward KL, and then give "
            f"--student runs/warm-up/final:\n  kd.py {command}{source} --steps 100 --out runs/warm-up"
        )


def easy_question(model: Model) -> list[Example]:
    """An answer that has plainly ended, for rows that have none. A format string gets the question in each field."""
    question, answer = "What is the capital of France?", "The capital of France is Paris."
    row, args = {"instruction": question, "output": answer}, DataArgs()
    if names := template_fields(model.args.template):
        row = dict.fromkeys(names, question) | {"reply": answer}
        args = DataArgs(template=model.args.template, target="{reply}")
    return Encoder(model, args)(row, False, Counter())


def count_answers(answers: Sequence[Sequence[int]], model: Model) -> Scores:
    """Over all ranks: the `tokens` of some sampled answers, and `hit_limit`, the share of them that didn't stop."""
    unfinished = sum(answer[-1] not in model.stop_ids for answer in answers)
    counts = sum_over_ranks({"rows": len(answers), "tokens": sum(map(len, answers)), "unfinished": unfinished})
    return {"tokens": counts["tokens"], "hit_limit": counts["unfinished"] / counts["rows"]}


# --- Its logits ---


@dataclass
class Logits:
    """Logits that haven't been computed yet, since N x vocabulary is too much to hold. See `chunked`."""

    hidden: Tensor  # what `model.head` takes: [N, D], or the logits themselves where the head can't be run apart
    head: Head
    model: Model
    _states: Tensor | None = None
    balancing_loss: Tensor | float = 0.0  # of a mixture of experts whose config asks for it, as a sum over the N

    @property
    def states(self) -> Tensor:
        """The last hidden states, [N, D]."""
        if self._states is None:
            raise Mistake(f"{self.model.name} gives no hidden states before its head")
        return self._states

    def at(self, positions: Tensor) -> Logits:
        """Those at some of the N positions, in any order and as often as they are named."""
        return replace(
            self, hidden=self.hidden[positions], _states=None if self._states is None else self._states[positions]
        )


def _chunk_arguments(learner: Logits, fixed: Sequence[Logits | Tensor]) -> tuple[Tensor, Head, list[Source], int]:
    sources = []
    widest, pair = learner.model.embedded_tokens, learner.model.pair
    for argument in fixed:
        if not isinstance(argument, Logits):
            sources.append(Source(argument))
            continue
        joint = to_device(pair.stop_ids) if pair and argument.model.pair is pair and len(pair.stop_ids) > 1 else None
        sources.append(Source(argument.hidden.detach(), argument.head.detached(), joint))
        widest = max(widest, argument.model.embedded_tokens)
    return learner.hidden, learner.head, sources, widest


def chunked(function: Function, learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Sum `function(learner, *fixed)` over all positions, with only a chunk of the logits in memory at a time.

    `function` gets [n, V] for each Logits and n rows of each tensor, and returns named values per position, [n].
    The one named "loss" carries gradient: to the learner and to the tensors, but to no other model's logits.
    """
    run = run_compiled if learner.model.args.compile else run_chunk
    return sum_chunks(function, *_chunk_arguments(learner, fixed), run)


def per_position(function: Function, learner: Logits, *fixed: Logits | Tensor) -> dict[str, Tensor]:
    """Like `chunked`, but it gives each value at every position, [N], and all carry gradient. It is slower."""
    return join_chunks(function, *_chunk_arguments(learner, fixed))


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
    warnings.filterwarnings("ignore", ".*no current CUDA context")  # torch then makes one, in the first backward pass.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():  # It is read once, as CUDA starts.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # Our shapes vary, which fragments memory.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Huge pages spare large CPU tensors most of their page faults.
    try:
        if "RANK" in os.environ:
            join_ranks()
        main(parse_flags(kind, description=sys.modules[main.__module__].__doc__))
    except Mistake as mistake:
        stop(str(mistake), status=2)
    except (RuntimeError, MemoryError, OSError) as error:
        if is_out_of_memory(error):
            sys.exit(_OUT_OF_MEMORY)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(f"error: {error.strerror}. What was saved before is whole, and the same command resumes the run.")
        raise
    if dist.is_initialized():
        wait_for_ranks()
        dist.destroy_process_group()
