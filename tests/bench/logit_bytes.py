"""The bytes that PromptKD's two losses move for each logit, forward and backward, with and without --compile.

    python tests/bench/logit_bytes.py

Each kernel counts as reading its inputs once and writing its outputs once. Logits come in bf16, as on a GPU, and the
head's matrix products are left out.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from torch._inductor import compile_fx, metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

sys.path.insert(0, str(Path(__file__).parents[2]))
import promptkd

SHAPE = (64, 151936)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Traffic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            tensors = filter(torch.is_tensor, tree_leaves([args, result]))
            self.total += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        return result


def loss_of(function, *logits):
    return function(*(x.float() for x in logits))["loss"].sum()


def both_phases(loss_of, logits):
    phase_2 = partial(promptkd.prompt_losses, anchor=0.5, args=promptkd.Args(teacher="", student=""))
    torch.autograd.grad(loss_of(phase_2, *logits), logits[0])
    torch.autograd.grad(loss_of(promptkd.student_losses, *logits[:2]), logits[0])


def main() -> None:
    logits = [torch.randn(SHAPE, dtype=torch.bfloat16, device=DEVICE, requires_grad=i == 0) for i in range(3)]
    with Traffic() as traffic:
        both_phases(loss_of, logits)
    torch.compiler.config.force_disable_caches = True
    compile_fx.inductor_metrics_log.setLevel("INFO")  # Only then does the compiler count.
    both_phases(torch.compile(loss_of, dynamic=True), logits)
    size = logits[0].numel()
    print(f"{traffic.total / size:.0f} bytes a logit, and {metrics.num_bytes_accessed / size:.0f} with --compile")


if __name__ == "__main__":
    main()
