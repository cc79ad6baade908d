"""Flash attention, a row at a time in float32. torch's own `varlen_attn` and autograd formulas run on top of it.

Queries are [tokens, heads, D] with offsets, or [rows, tokens, heads, D] without. Keys may have fewer heads.
"""

import itertools

import torch

from . import counts

_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    _LIBRARY.impl("_flash_attention_forward", _forward, "CPU")
    _LIBRARY.impl("_flash_attention_backward", _backward, "CPU")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}")


def _check(q, k, v, dropout):
    _require(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    _require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    _require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "the last dimension must be contiguous")
    _require(q.shape[-1] in range(8, 257, 8), "the head size must be a multiple of 8, and at most 256")
    _require(k.shape == v.shape and k.shape[-1] == q.shape[-1], "key and value must have one shape and head size")
    _require(q.shape[-2] % k.shape[-2] == 0, "the number of key heads must divide the number of query heads")
    _require(0 <= dropout < 1, "dropout must be under 1")


def _rows(x, offsets, longest, used=None):
    """An index into x for each row. A real kernel trusts the offsets and `longest`, and is silently wrong."""
    _require(x.ndim == (4 if offsets is None else 3), "a tensor has 3 dimensions with offsets, and 4 without")
    if offsets is None:
        _require(used is None, "seqused_k is ignored without offsets")
        return list(range(len(x)))
    for numbers in (offsets, offsets if used is None else used):
        _require(numbers.dtype == torch.int32, "offsets and seqused_k must have dtype int32")
        _require(numbers.ndim == 1 and numbers.is_contiguous(), "offsets and seqused_k must be contiguous")
    spans = list(itertools.pairwise(offsets.tolist()))
    _require(spans, "the batch size must be positive")
    if used is not None:
        _require(len(used) == len(spans), "seqused_k must have one number a row")
        spans = [(start, start + count) for (start, _), count in zip(spans, used.tolist(), strict=True)]
    for start, end in spans:
        _require(0 <= start <= end <= len(x), "a row lies outside its tensor")
        _require(end - start <= longest, "a row is longer than max_q or max_k")
    return [slice(start, end) for start, end in spans]


def _by_head(x, heads):
    """[tokens, heads or fewer, D] -> [heads, tokens, D]"""
    return x.float().transpose(0, 1).repeat_interleave(heads // x.shape[1], 0)


def _scale(q, options):
    return q.shape[-1] ** -0.5 if options.get("scale") is None else options["scale"]


def _scores(q, k, causal, options):
    """The last query lines up with the last key. A window's side is unbounded if it is None or negative."""
    queries, keys = q.shape[1], k.shape[1]
    left = options.get("window_size_left")
    right = 0 if causal else options.get("window_size_right")
    visible = torch.ones(queries, keys, dtype=torch.bool)
    if left is not None and left >= 0:
        visible = visible.triu(keys - queries - left)
    if right is not None and right >= 0:
        visible = visible.tril(keys - queries + right)
    return (q @ k.mT * _scale(q, options)).masked_fill(~visible, -torch.inf)


def _dropout_factors(shape, dropout, generator):
    if not dropout:
        return 1.0
    return (torch.rand(shape, generator=generator) >= dropout) / (1 - dropout)


def _forward(q, k, v, q_offsets, k_offsets, max_q, max_k, dropout, causal, return_debug_mask, **options):
    _check(q, k, v, dropout)
    if return_debug_mask or options.get("alibi_slopes") is not None or options.get("block_table") is not None:
        raise NotImplementedError("the simulated device has no debug mask, ALiBi or paged cache")
    q_rows = _rows(q, q_offsets, max_q)
    k_rows = _rows(k, k_offsets, max_k, options.get("seqused_k"))
    _require(len(q_rows) == len(k_rows), "query and key must have as many rows")
    seed = int(torch.randint(2**31, ())) if dropout else 0
    generator = torch.Generator().manual_seed(seed)
    out = torch.full_like(q, torch.nan)  # Tokens in no row are never written.
    log_sums = torch.full(q.shape[:-1], torch.nan)
    for queries, keys in zip(q_rows, k_rows, strict=True):
        row_q, row_k, row_v = (_by_head(x, q.shape[-2]) for x in (q[queries], k[keys], v[keys]))
        counts["flash_keys"] += row_k.shape[1]
        scores = _scores(row_q, row_k, causal, options)
        log_sum = scores.logsumexp(2)
        log_sum[log_sum == -torch.inf] = torch.inf  # A query that sees no key gives zeros.
        weights = (scores - log_sum[..., None]).exp() * _dropout_factors(scores.shape, dropout, generator)
        out[queries] = (weights @ row_v).transpose(0, 1)
        log_sums[queries] = log_sum.T
    rng_state = torch.tensor([seed, 0], dtype=torch.uint64)
    return out, log_sums.mT.contiguous(), rng_state, torch.empty((), dtype=torch.uint64), q.new_empty(0)


def _backward(grad, q, k, v, out, log_sums, q_offsets, k_offsets, max_q, max_k, dropout, causal, rng, _, **options):
    _check(q, k, v, dropout)
    _require(grad.dtype == out.dtype == q.dtype, "query, output and its gradient must have the same dtype")
    generator = torch.Generator().manual_seed(rng.tolist()[0])
    grad_q, grad_k, grad_v = (torch.full_like(x, torch.nan) for x in (q, k, v))

    def sum_groups(x):
        return x.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1)

    for queries, keys in zip(_rows(q, q_offsets, max_q), _rows(k, k_offsets, max_k), strict=True):
        parts = (q[queries], k[keys], v[keys], out[queries], grad[queries])
        row_q, row_k, row_v, row_out, row_grad = (_by_head(x, q.shape[-2]) for x in parts)
        weights = (_scores(row_q, row_k, causal, options) - log_sums.mT[queries].T[..., None]).exp()
        factors = _dropout_factors(weights.shape, dropout, generator)
        grad_weights = row_grad @ row_v.mT * factors
        grad_scores = weights * (grad_weights - (row_grad * row_out).sum(2, keepdim=True)) * _scale(q, options)
        grad_q[queries] = (grad_scores @ row_k).transpose(0, 1)
        grad_k[keys] = sum_groups(grad_scores.mT @ row_q)
        grad_v[keys] = sum_groups((weights * factors).mT @ row_grad)
    return grad_q, grad_k, grad_v
