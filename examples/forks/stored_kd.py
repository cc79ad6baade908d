"""Distillation from stored scores: the teacher reads the answers once, and any number of students learn without it.

At each position the store keeps the teacher's k likeliest tokens, and the mass of all the others as one bucket: p.
The student's distribution q is put into the same k + 1 buckets, and then, as in kd.py,

    loss = (1 - r) cross-entropy + r divergence(p, q), as a mean over a step's answer tokens

The first command writes the store, lets the teacher go, and trains. Later ones need no --teacher.

    torchrun --nproc_per_node 8 stored_kd.py --teacher TEACHER --store scores --student STUDENT --train rows.jsonl

It follows no one paper, and has no results at size; examples/lab.py runs it.

Shapes: B rows, N answer positions, V vocabulary. t and s are the teacher's and the student's logits.
`common.chunked(f, logits, ...)` sums f over the positions, and computes only a few positions' logits at a time.
"""

import gc
import hashlib
import json
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

try:  # the common.py beside this file, or else the installed one, so that a fork is one file
    from common import plainkd_common as common
except ImportError as error:
    if error.name != "common":
        raise
    from plainkd import common  # type: ignore[no-redef]

Loss = Literal["forward_kl", "reverse_kl", "jsd", "tv", "skew_kl", "skew_reverse_kl", "topk_kl"]

STORE_VERSION = 2


@dataclass(kw_only=True)
class Args(common.DistillationArgs):
    # The store
    store: str = common.flag(MISSING, "folder of the teacher's scores")
    teacher: str = common.flag("", "Hub name or folder; needed only until the store is whole", free=True)
    store_top_k: int = common.flag(32, "k, the tokens kept at each position", low=1)
    kd_temperature: float = common.flag(1.0, "T, which divides both logits. A store serves only its own", low=1e-6)
    only_store: bool = common.flag(False, "stop once the store is whole", free=True)
    # The loss
    loss: Loss = common.flag("forward_kl", "the divergence. kd.py's other four need logits that aren't stored")
    beta: float = common.flag(0.5, "jsd: the teacher's weight in the mixture; 0 is forward KL, 1 reverse", high=1)
    alpha: float = common.flag(0.1, "skew_kl and skew_reverse_kl: the first argument's weight in the mixture", high=1)
    kd_ratio: float = common.flag(1.0, "r, the divergence's share", high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss == "topk_kl" and self.store_top_k == 1:
            raise common.Mistake("--loss topk_kl is always 0 with --store-top-k 1; use 2 or more")

    @property
    def samples_in_training(self) -> bool:
        return False


# --- The buckets, and the divergences between them ---


def buckets(logits: Tensor, ids: Tensor) -> Tensor:
    """The logits of k tokens, and then of all the others together: [N, V], [N, k] -> [N, k + 1]."""
    others = logits.scatter(1, ids, -1e30)  # Their mass is summed, since 1 - Σ would lose it to rounding.
    return torch.cat([logits.gather(1, ids), others.logsumexp(-1, keepdim=True)], 1)


def one_stop(logits: Tensor, stop_ids: Sequence[int]) -> Tensor:
    """All stop tokens count as one: the first has the probability of them all."""
    if len(stop_ids) < 2:
        return logits
    stops = common.to_device(stop_ids)
    together = logits.index_select(1, stops).logsumexp(1, keepdim=True)
    return logits.index_fill(1, stops, -1e30).index_copy(1, stops[:1], together)


def scores_to_store(t: Tensor, k: int, temperature: float, stop_ids: Sequence[int] = ()) -> dict[str, Tensor]:
    """The teacher's likeliest tokens, [N, k], their log-probabilities, [N, k], and that of all the others, [N]."""
    t = (one_stop(t, stop_ids) / temperature).clamp(min=-1e30)
    ids = t.topk(k).indices
    log_p = buckets(t, ids).log_softmax(-1).clamp(min=-1e4)  # finite, even in float16
    return {"ids": ids, "top": log_p[:, :-1], "tail": log_p[:, -1]}


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p || q) at each position, from finite logits: [N, V], [N, V] -> [N]."""
    log_p = p_logits.float().log_softmax(-1)
    log_q = q_logits.float().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def mixture(a: Tensor, b: Tensor, weight: float) -> Tensor:
    """Logits of weight * softmax(a) + (1 - weight) * softmax(b). In log space, so nothing underflows."""
    if weight in (0, 1):
        return a if weight else b
    from_a = a.log_softmax(-1) + math.log(weight)
    from_b = b.log_softmax(-1) + math.log(1 - weight)
    return torch.logaddexp(from_a, from_b)


def jsd(t: Tensor, s: Tensor, beta: float) -> Tensor:
    """β KL(p || m) + (1 - β) KL(q || m), with m = βp + (1 - β)q. At its ends it would be 0, and is taken as a KL."""
    if beta in (0, 1):
        return kl(s, t) if beta else kl(t, s)
    m = mixture(t, s, beta)
    return beta * kl(t, m) + (1 - beta) * kl(s, m)


def total_variation(t: Tensor, s: Tensor) -> Tensor:
    """½ Σ |p - q| (Wen et al., arXiv 2307.15190)."""
    return (t.softmax(-1) - s.softmax(-1)).abs().sum(-1) / 2


def skew_kl(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """KL(a || αa + (1 - α)b) (DistiLLM; Ko et al., arXiv 2402.03898)."""
    return kl(a, mixture(a, b, alpha))


def divergence(t: Tensor, ids: Tensor, s: Tensor, args: Args) -> Tensor:
    """The loss that --loss names, from the stored buckets [N, k + 1], their tokens [N, k] and the student's [N, V]."""
    if args.kd_temperature != 1:
        s = s / args.kd_temperature  # The teacher's were divided before they were stored.
    s = buckets(s, ids)
    match args.loss:
        case "forward_kl":
            return kl(t, s)
        case "reverse_kl":
            return kl(s, t)
        case "jsd":
            return jsd(t, s, args.beta)
        case "tv":
            return total_variation(t, s)
        case "skew_kl":
            return skew_kl(t, s, args.alpha)
        case "skew_reverse_kl":
            return skew_kl(s, t, args.alpha)
        case "topk_kl":
            return kl(t[:, :-1], s[:, :-1])


def objective(
    s: Tensor, labels: Tensor, t: Tensor, ids: Tensor, *, args: Args, stop_ids: Sequence[int] = ()
) -> dict[str, Tensor]:
    loss = args.kd_ratio * divergence(t, ids, one_stop(s, stop_ids), args)
    if args.kd_ratio < 1:
        loss = loss + (1 - args.kd_ratio) * F.cross_entropy(s, labels, reduction="none")
    return {"loss": loss}


# --- The store ---


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:8]


def _key(example: common.Example) -> int:
    """A row is known by its ids, which cover the template, any truncation and the stop token all at once."""
    ids = json.dumps([example.prompt, example.answer, example.learned])
    return int.from_bytes(_hash(ids), signed=True)


def _size(example: common.Example) -> int:
    """How many of its positions carry loss. Nothing predicts a row's first token."""
    return len(example.answer) + sum(place > 0 for place in example.learned)


def _index(splits: Sequence[common.Split]) -> np.ndarray:
    """For each of the rows, its key and the number of its answer positions: [rows, 2]."""
    examples = (split[place] for split in splits for place in range(len(split)))
    pairs = ((_key(example), _size(example)) for example in examples)
    return np.fromiter(pairs, np.dtype(("<i8", 2)))


class Store:
    """A folder of store.json, index.npy, checksums.bin and scores.bin, which is scores.partial until it is whole."""

    trained = False  # To a run it is a frozen model, which must be the same when the run resumes.
    weights: dict[str, Tensor] = {}

    def __init__(self, student: common.Model, teacher: common.Model | None, args: Args) -> None:
        """Refuse a store that was made for something else. Nothing is written yet."""
        self.name = args.store
        self.folder = Path(args.store)
        k = args.store_top_k
        if k >= len(student.tokenizer):
            raise common.Mistake(f"--store-top-k must be under the tokenizer's {len(student.tokenizer)} tokens")
        self.record = np.dtype([("ids", "<i4", (k,)), ("top", "<f2", (k,)), ("tail", "<f4")])  # of one position
        vocabulary = json.dumps(sorted(student.tokenizer.get_vocab().items()))
        wanted: common.Row = {"--store-top-k": k, "--kd-temperature": args.kd_temperature}
        wanted["encoder-decoder"] = student.seq2seq
        wanted["the tokenizer"] = _hash(vocabulary).hex()
        if teacher:
            wanted["the teacher"] = _hash(common.on_rank_zero(teacher.fingerprint)).hex()
            wanted["--dtype"] = str(teacher.dtype)

        new: common.Row = {"format_version": STORE_VERSION, "teacher": args.teacher, "made_for": wanted}
        if teacher:  # A student without --teacher needs these too.
            new["pairing"] = {"chat_template": teacher.template_for(student), "context": teacher.context}
            new["pairing"]["stop_ids"] = [token for token in teacher.stop_ids if token < len(student.tokenizer)]
        self.header = common.on_rank_zero(self._read_header) or new
        pairing = self.header.get("pairing", {})
        self.stop_ids: list[int] = pairing.get("stop_ids", [])
        student.adopt(pairing.get("chat_template"), self.stop_ids)
        student.context = min(student.context, pairing.get("context", student.context))
        for name, value in wanted.items():
            if self.header["made_for"].get(name) != value:
                made = f"{name} {self.header['made_for'].get(name)}, not {value}"
                raise common.Mistake(f"--store {self.name} was made for {made}. Match it, or write another")
        self.is_whole = common.on_rank_zero((self.folder / "scores.bin").exists)
        if not self.is_whole and not teacher:
            raise common.Mistake(f"--store {self.name} is not written yet, or only in part; give --teacher")

    def _read_header(self) -> common.Row:
        """Nothing, if no scores are there yet."""
        names = {path.name for path in self.folder.glob("*")}
        has_no_scores = names <= {".lock", "index.npy", "store.json", "checksums.bin"}
        if has_no_scores and not self.folder.is_file():
            return {}
        with suppress(OSError, ValueError, LookupError, TypeError, EOFError):
            header = json.loads((self.folder / "store.json").read_bytes())
            if header["format_version"] > STORE_VERSION:
                raise common.Mistake(f"--store {self.name} has format version {header['format_version']}; upgrade")
            if isinstance(header["made_for"], dict) and np.load(self.folder / "index.npy", mmap_mode="r").ndim == 2:
                return header
        raise common.Mistake(f"--store {self.name} is damaged, or holds other files; choose another")

    def fingerprint(self) -> str:
        return json.dumps(self.header["made_for"])

    def begin_writing(self, index: np.ndarray, cleanup: ExitStack) -> int:
        """On rank 0: claim the folder until `cleanup` closes. Returns how many rows an earlier attempt has written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(common.locked(self.folder))
        begun = self._read_header()
        if (self.folder / "scores.bin").exists() or begun not in ({}, self.header):
            raise common.Mistake(f"another process has just written to --store {self.name}; run this again")
        if not begun:
            np.save(self.folder / "index.npy", index)
            (self.folder / "store.json").write_text(json.dumps(self.header, indent=2) + "\n")
        if not np.array_equal(np.load(self.folder / "index.npy"), index):
            raise common.Mistake(f"--store {self.name} was begun on other rows. Finish it with those, or write another")

        self._scores_file = cleanup.enter_context((self.folder / "scores.partial").open("ab"))
        done = self._whole_rows("scores.partial", index[:, 1])
        self._scores_file.truncate(index[:done, 1].sum() * self.record.itemsize)  # A kill may have spoilt the rest.
        self._checksums_file = cleanup.enter_context((self.folder / "checksums.bin").open("ab"))
        self._checksums_file.truncate(4 * done)
        return done

    def _whole_rows(self, name: str, sizes: np.ndarray) -> int:
        """How many rows at the start of a file of scores have the CRC-32 that was stored for them."""
        path = self.folder / "checksums.bin"
        checksums = np.fromfile(path, "<u4") if path.exists() else np.zeros(0)
        with (self.folder / name).open("rb") as file:
            for row, (size, checksum) in enumerate(zip(sizes, checksums, strict=False)):
                if zlib.crc32(file.read(size * self.record.itemsize)) != checksum:
                    return row
        return min(len(sizes), len(checksums))

    def append(self, rows: Sequence[bytes]) -> None:
        self._scores_file.writelines(rows)
        self._scores_file.flush()
        self._checksums_file.writelines(zlib.crc32(row).to_bytes(4, "little") for row in rows)
        self._checksums_file.flush()

    def end_writing(self) -> None:
        os.fsync(self._scores_file.fileno())
        os.fsync(self._checksums_file.fileno())
        (self.folder / "scores.partial").rename(self.folder / "scores.bin")

    def open(self) -> None:
        """Map the scores into memory, so that only the rows in use are read."""
        keys, sizes = np.load(self.folder / "index.npy").T
        path = self.folder / "scores.bin"
        is_whole = path.stat().st_size == sizes.sum() * self.record.itemsize
        if is_whole and self.header["format_version"] > 1:  # The first had no checksums.
            is_whole = common.on_rank_zero(partial(self._whole_rows, path.name, sizes)) == len(sizes)
        if not is_whole:
            raise common.Mistake(f"{path} is damaged: it isn't as it was written. Restore it, or write another store")
        self._scores = np.memmap(path, self.record, "r")
        order = keys.argsort(kind="stable")
        self._keys = keys[order]
        self._starts = (sizes.cumsum() - sizes)[order]

    def missing_rows(self, split: common.Split) -> list[int]:
        """The places of those examples that have something to score, and no scores here."""
        keys, sizes = _index([split]).T
        return np.flatnonzero((sizes > 0) & ~np.isin(keys, self._keys)).tolist()

    def __call__(self, batch: common.Batch) -> tuple[Tensor, Tensor]:
        """The teacher's buckets at the batch's answer positions, [N, k + 1], and their tokens, [N, k]."""
        parts = [self._scores[:0]]
        for example in filter(_size, batch.examples):
            start = self._starts[self._keys.searchsorted(_key(example))]
            parts.append(self._scores[start : start + _size(example)])
        scores = np.concatenate(parts)
        t = np.column_stack([scores["top"], scores["tail"]])
        return common.to_device(t, torch.float32), common.to_device(scores["ids"].copy())


@torch.no_grad()
def _score_rows(
    teacher: common.Model, examples: Sequence[common.Example], store: Store, args: Args
) -> dict[int, bytes]:
    """What is stored for each example, by its place."""
    keep = partial(scores_to_store, k=args.store_top_k, temperature=args.kd_temperature, stop_ids=store.stop_ids)
    rows = {example.place: b"" for example in examples}
    for batch in teacher.micro_batches(examples):
        scores = np.empty(len(batch.labels), store.record)
        for name, values in common.per_position(keep, teacher(batch)).items():
            scores[name] = values.cpu().numpy()
        start = 0
        for example in filter(_size, batch.examples):
            rows[example.place] = scores[start : start + _size(example)].tobytes()
            start += _size(example)
        if np.isnan(scores["tail"]).any():
            raise common.Mistake("the teacher's logits are not finite. In place of fp16, try --dtype bf16 or fp32")
    return rows


def write_store(store: Store, teacher: common.Model, splits: Sequence[common.Split], args: Args) -> None:
    """Every rank scores its share of the rows, and rank 0 appends them all in order."""
    with ExitStack() as cleanup:
        done = common.on_rank_zero(lambda: store.begin_writing(_index(splits), cleanup))
        common.say(f"The teacher scores {sum(map(len, splits)) - done:,} rows, into {store.name}.")
        teacher.load()
        for split in splits:
            for examples in split.shares(args.eval_batch_size, start=done):
                rows: dict[int, bytes] = {}
                for share in common.gather(_score_rows(teacher, examples, store, args)):
                    rows |= share
                if common.rank() == 0:
                    store.append([rows[place] for place in sorted(rows)])
            done = max(0, done - len(split))
        common.on_rank_zero(store.end_writing)


# --- A step ---


def train_step(
    student: common.Model,
    store: Store,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    examples: Sequence[common.Example],
    lr: float,
    args: Args,
) -> common.Scores:
    batches = student.micro_batches(examples)
    tokens = sum(common.gather(sum(batch.answer_tokens for batch in batches)))
    # Gradients are averaged over the ranks, so dividing by this makes a loss the mean over all the step's tokens.
    tokens_per_rank = tokens / common.world_size()

    losses = partial(objective, args=args, stop_ids=store.stop_ids)
    sums = common.Sums()
    for batch in student.accumulate(batches):
        t, ids = store(batch)
        s = student(batch, dropout=True)
        loss = common.chunked(losses, s, batch.labels, t, ids)["loss"]
        loss = loss + s.balancing_loss  # 0, unless the student is a mixture of experts
        scaler.scale(loss / tokens_per_rank).backward()  # Here DDP or FSDP averages the gradients over the ranks.
        sums.add(loss=loss)
    grad_norm = update(optimizer, scaler, lr, args)

    return {"loss": common.sum_over_ranks(sums)["loss"] / tokens, "lr": lr, "grad_norm": grad_norm, "tokens": tokens}


# --- The run ---


def main(args: Args) -> None:
    with common.Run("stored_kd", args) as run:
        student = common.Model(args.student, args, seq2seq=None)
        student.width = len(student.tokenizer)  # Heads are padded to many widths, and one store serves them all.
        teacher = _teacher_of(student, args) if args.teacher else None
        store = Store(student, teacher, args)
        encode = common.Encoder(student, args, needs_prompt=student.seq2seq)
        data = common.load_data(args, encode, run.scratch)
        covers_modes = args.loss in ("forward_kl", "skew_kl", "topk_kl") or (args.loss == "jsd" and args.beta == 0)
        begins_training = data.train and not args.only_store and not data.train.is_resumed
        if begins_training and student.borrows_template and not covers_modes and args.kd_ratio == 1:
            raise common.Mistake(
                f"a base student can't learn to stop with --loss {args.loss}, which isn't mode covering. "
                "Warm it up by this command with --loss forward_kl, and give that run's final/ as --student"
            )
        splits = [split for split in (data.train, data.dev) if split]
        if store.is_whole:
            store.open()
            _check_rows(store, data.train)
        elif not data.train:
            raise common.Mistake("--steps 0 reads no training rows. To write a store and stop, give --only-store")
        elif args.check and teacher:
            positions = _index(splits)[:, 1].sum()
            common.say(f"The store would take {positions * store.record.itemsize / 1e6:,.1f} MB.")
            gib = sum(weight.nbytes for weight in teacher.all_weights.values()) / 2**30
            common.say(f"While it is written, the teacher's weights take {gib:,.1f} GiB. The estimate is of training.")
        common.estimate_memory(data, student)
        run.begin(data, student, store)

        if teacher and not store.is_whole:
            write_store(store, teacher, splits, args)
            store.open()
        del teacher
        gc.collect()  # Its modules refer to each other, so its memory isn't freed before this.
        if args.only_store:
            common.say(f"{store.name} is whole. To train from it, drop --only-store.")
            return
        if data.train:
            common.show_example(data.train[0], student.tokenizer)
        student.load()
        optimizer = adamw(student.weights.values(), args)
        scaler = torch.amp.GradScaler(common.device().type, enabled=args.dtype == "fp16")

        def measure(split: common.Split) -> tuple[common.Scores, list[common.Prediction]]:
            return evaluate(
                student, store if split is data.dev and not store.missing_rows(split) else None, split, args
            )

        run.evaluate_with(measure, student.save)

        for step in run.steps(len(data.train), student.weights, [optimizer], scaler):
            examples = data.train.step_share(step, args)
            lr = learning_rate(args.lr, step, run.total_steps, args)
            metrics = train_step(student, store, optimizer, scaler, examples, lr, args)
            run.log(step, metrics)
            run.end_step(step)
        run.save_final(student.save)

        if data.tests and run.best:
            student.load(run.best)
        for name, split in data.tests.items():
            run.report_test(name, *evaluate(student, None, split, args))
        run.finish()


def _teacher_of(student: common.Model, args: Args) -> common.Model:
    teacher = common.Model(args.teacher, args, trained=False, seq2seq=None)
    stand_in = common.Model(args.student, args, seq2seq=None)  # The student would keep its pair in memory.
    common.pair_models(teacher, stand_in)
    teacher.width = student.width
    return teacher


def _check_rows(store: Store, train: common.Split) -> None:
    """Refuse rows that aren't in the store, before the first step."""
    missing = common.on_rank_zero(partial(store.missing_rows, train))
    if missing:
        raise common.Mistake(
            f"--store {store.name} lacks {len(missing):,} of the {len(train):,} training examples, such as that of "
            f"row {train[missing[0]].index + 1:,}. Give the rows, template and maximum lengths that it was written with"
        )


def evaluate(
    student: common.Model, store: Store | None, split: common.Split, args: Args
) -> tuple[common.Scores, list[common.Prediction]]:
    """Cross-entropy and the buckets' divergence on the references, and the metrics of the student's answers."""

    def losses(s: Tensor, labels: Tensor, *stored: Tensor) -> dict[str, Tensor]:
        values = {"loss": F.cross_entropy(s, labels, reduction="none")}
        if store:
            t, ids = stored
            values["divergence"] = divergence(t, ids, one_stop(s, store.stop_ids), args)
        return values

    def sums(batch: common.Batch) -> dict[str, Tensor]:
        return common.chunked(losses, student(batch), batch.labels, *(store(batch) if store else ()))

    return common.evaluate(student, split, sums, sample, args)


# --- The same in every script: sampling and the optimizer ---


def pick(logits: Tensor, history: Tensor, uniform: Tensor, args: Args) -> Tensor:
    """The next token of each row: logits [B, V], the tokens so far [B, L] and a uniform number each [B] -> [B]."""
    penalty = args.repetition_penalty
    if penalty != 1:
        seen = logits.gather(1, history)
        lowered = torch.where(seen > 0, seen / penalty, seen * penalty)
        logits = logits.scatter(1, history, lowered)
    if args.temperature == 0:
        return logits.argmax(-1)
    vocabulary = logits.shape[-1]
    if 0 < args.top_k < vocabulary:
        least = logits.topk(args.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least, -math.inf)
    probs = (logits / args.temperature).softmax(-1)
    if args.top_p < 1:
        ranked, order = probs.sort(dim=-1, descending=True, stable=True)
        beyond = ranked.cumsum(-1) - ranked >= args.top_p  # The token that crosses the threshold stays.
        probs = probs.scatter(1, order, ranked.masked_fill(beyond, 0))
    cdf = probs.cumsum(-1, dtype=torch.float64)
    drawn = uniform[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, drawn, right=True)
    return tokens[:, 0].clamp(max=vocabulary - 1)  # only reached by NaN, which the loss then reports


def sampling_loop(decoder: common.Decoder, uniform: Tensor, stop_ids: Tensor, args: Args) -> Tensor:
    """From a uniform number for each row and step, [B, steps], to a token for each, or -1 past an answer's end."""
    answers = torch.full_like(uniform, -1, dtype=torch.long)
    rows = torch.arange(len(answers), device=answers.device)  # those that are still in the decoder
    running = torch.ones_like(rows, dtype=torch.bool)
    tokens = None
    for i in range(args.max_new_tokens):
        logits = decoder.next_logits(tokens)
        tokens = decoder.call(pick, logits, decoder.history, uniform[:, i], args)  # On a GPU, this replays a graph.
        answers[rows, i] = tokens
        running &= torch.isin(tokens, stop_ids, invert=True)
        kept = decoder.drop_finished(running)
        rows, running = rows[kept], running[kept]
        tokens, uniform = tokens[kept], uniform[kept]
        if len(rows) == 0:
            break
    ends = torch.isin(answers, stop_ids)  # A finished row may have stayed for a few more steps.
    ends_before = ends.cumsum(1) - ends.long()
    return answers.masked_fill(ends_before > 0, -1)


def sample(model: common.Model, examples: Sequence[common.Example], key: Sequence[int], args: Args) -> list[list[int]]:
    """An answer to each prompt, with its stop token if it got there. It doesn't depend on the other rows or ranks."""
    uniform = common.uniform_numbers(examples, key, args.max_new_tokens)
    stop_ids = common.to_device(model.stop_ids)
    answers: list[list[int]] = []
    for prompts, decoder in model.decoders(examples, args.max_new_tokens):  # all at once, if their KV cache fits
        first = len(answers)
        tokens = sampling_loop(decoder, uniform[first : first + len(prompts)], stop_ids, args)
        answers += [[token for token in row if token >= 0] for row in tokens.tolist()]
    return answers


def adamw(weights: Iterable[Tensor], args: Args) -> torch.optim.AdamW:
    weights = list(weights)
    matrices = [weight for weight in weights if weight.ndim > 1]
    vectors = [weight for weight in weights if weight.ndim <= 1]
    groups = [
        {"params": matrices, "weight_decay": args.weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=args.betas, fused=True)


def learning_rate(peak: float, step: int, total_steps: int, args: Args) -> float:
    """At a step, counted from 1. The first step after the warm-up has the peak."""
    warmup = int(args.warmup)
    if args.warmup < 1:
        warmup = round(args.warmup * total_steps)
    if step <= warmup:
        return peak * step / warmup
    progress = (step - 1 - warmup) / (total_steps - warmup)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "noam": math.sqrt(1 - progress),  # as PromptKD's code names it; not the Transformer's inverse square root
    }
    floor = 0.0
    if args.schedule in ("cosine", "noam"):
        floor = min(peak, 1e-7)
    return floor + (peak - floor) * shares[args.schedule]


def update(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, lr: float, args: Args) -> float:
    """Clip, step and clear the gradients. Returns their norm before clipping. The scaler acts only in fp16."""
    weights = []
    for group in optimizer.param_groups:
        group["lr"] = lr
        weights += group["params"]
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(weights, args.clip or math.inf)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm.item()


if __name__ == "__main__":
    common.launch(main, Args)
