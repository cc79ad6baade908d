"""Where the time of a script's steps goes, and what share of the device's peak they reach.

The teacher's part is its passes up to its head, and the student's is the rest: its passes, both heads, the loss and the
optimizer. The peak is the rate of one large matrix product. Only the models' matrix products count toward it, and a
beginning that rows share counts once.
"""

import time
from collections import Counter

import torch
from workload import DEVICE, DTYPE, SIMULATOR


class Clock:
    """A moment in the device's own work, which the host needn't wait for."""

    def __init__(self):
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if DEVICE.type == "cuda" and not SIMULATOR else None
        if self._event:
            self._event.record()

    def since(self, start):
        if not self._event:
            return self._time - start._time
        self._event.synchronize()
        return start._event.elapsed_time(self._event) / 1000


def peak_rate():
    """Operations a second, at the best of ten tries."""
    size = 64 if SIMULATOR else 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    tries = []
    for _ in range(10):
        start = Clock()
        torch.mm(matrix, matrix)
        tries.append(Clock().since(start))
    return 2 * size**3 / min(tries)


def operations(model, rows, scored):
    """Of a forward pass over these rows of tokens, with logits at `scored` positions."""
    known = {}
    for row in rows:
        before = None
        for token in row:
            before = known.setdefault((before, token), len(known))
    in_layers = sum(w.numel() for key, w in model.all_weights.items() if ".layers." in key or ".h." in key)
    return 2 * (in_layers * len(known) + model.config.vocab_size * model.config.hidden_size * scored)


class Parts:
    def __init__(self, script):
        self._spans, self._passes = [], []
        self._last = None  # the model whose pass a backward pass would go through
        model_class = script.common.Model
        sample, forward, backward = script.sample, model_class.__call__, torch.Tensor.backward

        def timed_sample(model, examples, *rest):
            answers = self._timed("sampling", sample, model, examples, *rest)
            rows = [example.prompt + answer[:-1] for example, answer in zip(examples, answers, strict=True)]
            self._passes.append((1, model, rows, sum(map(len, answers))))
            return answers

        def timed_forward(model, batch, *args, **options):
            products = 1 if not torch.is_grad_enabled() else 3 if model.trained else 2
            rows = [example.prompt + example.answer[:-1] for example in batch.examples]
            self._passes.append((products, model, rows, len(batch.labels)))
            self._last = model if torch.is_grad_enabled() else self._last
            return self._timed("student" if model.trained else "teacher", forward, model, batch, *args, **options)

        def timed_backward(*args, **options):
            return self._timed("student" if self._last.trained else "teacher", backward, *args, **options)

        script.sample, model_class.__call__, torch.Tensor.backward = timed_sample, timed_forward, timed_backward

    def _timed(self, part, function, /, *args, **options):
        start, result = Clock(), function(*args, **options)
        self._spans.append((part, start, Clock()))
        return result

    def clear(self):
        self._spans, self._passes = [], []

    def shares(self, seconds):
        """Of the `seconds` that the steps since `clear` took."""
        spent = Counter()
        for part, start, end in self._spans:
            spent[part] += end.since(start) / seconds
        work = sum(products * operations(*rest) for products, *rest in self._passes)
        shares = {"sampling": spent["sampling"], "teacher": spent["teacher"]}
        return shares | {"student": 1 - sum(shares.values()), "of_peak": work / seconds / peak_rate()}
