"""The ranks that torchrun starts: joining them, passing values between them, and printing once for all."""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from tqdm import tqdm

from .errors import Mistake
from .types import Scores, T

_patient_group: Any = None


def join_ranks(**options: Any) -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        gpus = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
            raise Mistake(f"--nproc_per_node is over the {gpus} GPUs here. Lower it, or set CUDA_VISIBLE_DEVICES=''")
        torch.cuda.set_device(device())
        backend = "cpu:gloo,cuda:nccl"  # Python objects travel over gloo.
    seconds = float(os.environ.get("PLAINKD_TIMEOUT_SECONDS", 600))  # A collective that takes longer has hung.
    dist.init_process_group(backend, timeout=timedelta(seconds=seconds), **options)
    global _patient_group
    _patient_group = dist.new_group(backend="gloo", timeout=timedelta(hours=12))


def patient_group() -> Any:
    """The group in which to wait while a rank tokenises, downloads or saves, which may take hours."""
    return _patient_group if dist.is_initialized() else None


def wait_for_ranks() -> None:
    if world_size() > 1:
        dist.barrier(patient_group())


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def prepare_device() -> None:
    """Refuse a GPU that this torch can't use, and choose the kernels that suit us."""
    try:
        torch.ones(1, device="cuda" if torch.cuda.device_count() else "cpu")
    except RuntimeError as error:
        raise Mistake(
            f"there is a GPU, but torch can't use it ({str(error).splitlines()[0]}). If it or its driver is too old "
            f"for CUDA {torch.version.cuda}, install a torch built for an earlier CUDA (see pytorch.org). Under WSL2, "
            "try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False. To use the CPU, set CUDA_VISIBLE_DEVICES=''"
        ) from None
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each shape, and ours keep changing.
    # Partial sums in 16 bits round so much that the probes would reject every fast path.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def to_device(numbers: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A list or an array as a tensor on the device. The host doesn't wait for the GPU's earlier work to send it."""
    tensor = torch.as_tensor(numbers, dtype=dtype)
    if dtype is None and tensor.numel() == 0:  # An empty list is taken for indices.
        tensor = tensor.long()
    if device().type == "cuda":
        return tensor.pin_memory().to(device(), non_blocking=True)
    return tensor


def gather(value: T, patient: bool = False) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, patient_group() if patient else None)
    return values


class Sums(dict[str, Any]):
    """Named running totals. A tensor's stays on its device, so that the host needn't wait for each one."""

    def add(self, **values: Any) -> None:
        for name, value in values.items():
            if torch.is_tensor(value):
                value = value.detach()
            self[name] = self.get(name, 0) + value


def sum_over_ranks(sums: Mapping[str, Any]) -> Scores:
    """Add up each named number over the ranks. A rank may lack a name, and a number may be a tensor."""
    own = {name: value.item() if torch.is_tensor(value) else value for name, value in sums.items()}
    totals: Scores = {}
    for part in gather(own):
        for name, value in part.items():
            totals[name] = totals.get(name, 0) + value
    return totals


def token_means(sums: Mapping[str, Any]) -> Scores:
    """Each sum over all ranks, divided by the one named "tokens". With no tokens there is nothing to report."""
    totals = sum_over_ranks(sums)
    tokens = totals.pop("tokens", 0)
    if not tokens:
        return {}
    return {name: total / tokens for name, total in totals.items()}


def on_rank_zero(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 while the others wait. Every rank gets its result, or its Mistake."""
    result: list[Any] = [None]
    if rank() == 0:
        try:
            result = [work()]
        except Mistake as mistake:
            result = [mistake]
    if world_size() > 1:
        dist.broadcast_object_list(result, group=patient_group())
    if isinstance(result[0], Mistake):
        raise result[0]
    return result[0]


def _printable(message: str) -> str:
    """Names and text from users' files may hold escape codes, which must not reach the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], message)


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(_printable(message))
        sys.stdout.flush()


def warn(message: str) -> None:
    if rank() == 0:
        tqdm.write(f"warning: {_printable(message)}", file=sys.stderr)


warn_once = cache(warn)


@cache
def say_once(message: str) -> None:
    """For what any rank may meet alone, such as a fallback. The first to meet it says so."""
    if world_size() == 1 or dist.group.WORLD.get_group_store().add(message, 1) == 1:  # type: ignore[union-attr]
        tqdm.write(_printable(message))
        sys.stdout.flush()


def with_progress(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    """In a terminal, a bar once the job has taken a few seconds. In a log, it is drawn once a minute."""
    delay, interval = (5, 0.1) if sys.stderr.isatty() else (60, 60)
    return tqdm(items, what, total, leave=False, delay=delay, mininterval=interval, maxinterval=60, disable=rank() > 0)


def stop(message: str, status: int) -> NoReturn:
    """End the job with one error message, though every rank has met the error."""
    if os.environ.get("LOCAL_RANK", "0") != "0":  # Rank 0 almost surely stops too, and torchrun then ends this one.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(10)
    print(f"error: {_printable(message)}", file=sys.stderr, flush=True)
    sys.exit(status)
