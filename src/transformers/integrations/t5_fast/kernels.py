"""
Triton kernels for self-attention with a position bias that is learned, and shared by the rows of a batch.

No kernel stores the scores, and each number of a result is written by one program, so a result is the same every time.
`states` is of shape (batch, length, 3, heads, dim). Arrays with a number for each token or pair are `padded` to whole
tiles, and the bias of a pair beyond `length` is minus infinity. `bias` and `key_mask` are in powers of 2.
"""

import triton
import triton.language as tl


LOG2_E = tl.constexpr(1.4426950408889634)
# Odd, and with no pattern in its bits.
SCRAMBLE = tl.constexpr(0x2C1B3C6D)


@triton.jit
def _load(start: tl.tensor, tokens: tl.tensor, length: int, STRIDE: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(start + tokens[:, None] * STRIDE + tl.arange(0, DIM)[None, :], tokens[:, None] < length, 0.0)


@triton.jit
def _store(start: tl.tensor, tile: tl.tensor, tokens: tl.tensor, length: int, STRIDE: tl.constexpr) -> None:
    places = tokens[:, None] * STRIDE + tl.arange(0, tile.shape[1])[None, :]
    tl.store(start + places, tile, tokens[:, None] < length)


@triton.jit
def _pairs(head: tl.tensor, rows: tl.tensor, columns: tl.tensor, padded: int) -> tl.tensor:
    return (head.to(tl.int64) * padded + rows[:, None]) * padded + columns[None, :]


@triton.jit
def _is_kept(lots: tl.tensor, queries: tl.tensor, keys: tl.tensor, padded: int, threshold: int) -> tl.tensor:
    """Each query and each key has drawn a random number. A pair's is made from the two, in two operations."""
    return (tl.load(lots + queries) ^ tl.load(lots + padded + keys)) * SCRAMBLE >= threshold


@triton.jit(do_not_specialize=["length", "threshold"])
def attend(
    states: tl.tensor,
    bias: tl.tensor,
    key_mask: tl.tensor,
    lots: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    length: int,
    padded: int,
    threshold: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes a tile of one head's queries through all keys."""
    WIDTH: tl.constexpr = HEADS * DIM
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    own, line = states + row * length * 3 * WIDTH + head * DIM, (row * HEADS + head) * padded
    query = _load(own, queries, length, 3 * WIDTH, DIM)
    largest = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, DIM], tl.float32)
    for first in tl.range(0, length, KEYS, num_stages=STAGES):
        keys = first + tl.arange(0, KEYS)
        scores = tl.dot(query, _load(own + WIDTH, keys, length, 3 * WIDTH, DIM).T) * LOG2_E
        scores += tl.load(bias + _pairs(head, queries, keys, padded))
        if key_mask is not None:
            scores += tl.load(key_mask + row * padded + keys)[None, :]
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - largest[:, None]), tl.exp2(before - largest)
        total = total * fade + tl.sum(weights, 1)
        if lots is not None:
            weights = tl.where(
                _is_kept(lots + 2 * line, queries[:, None], keys[None, :], padded, threshold), weights, 0
            )
        value = _load(own + 2 * WIDTH, keys, length, 3 * WIDTH, DIM)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None])
    total = tl.where(queries < length, total, 1.0)
    _store(output + row * length * WIDTH + head * DIM, mixed * (SCALE / total)[:, None], queries, length, WIDTH)
    tl.store(log_sums + line + queries, largest + tl.log2(total))


@triton.jit
def _through_softmax(
    scores: tl.tensor,
    grad_weights: tl.tensor,
    log_sum: tl.tensor,
    mean: tl.tensor,
    key_mask: tl.tensor,
    lots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    row: tl.tensor,
    line: tl.tensor,
    padded: int,
    threshold: int,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's weights after dropout, less its `SCALE`, and the gradient of its scores. It may lie either way."""
    if key_mask is not None:
        scores += tl.load(key_mask + row * padded + keys)
    weights = tl.exp2(scores - log_sum)
    kept = weights
    if lots is not None:
        is_kept = _is_kept(lots + 2 * line, queries, keys, padded, threshold)
        kept, grad_weights = tl.where(is_kept, weights, 0), tl.where(is_kept, grad_weights * SCALE, 0)
    return kept, weights * (grad_weights - mean)


@triton.jit(do_not_specialize=["length", "threshold"])
def query_gradient(
    states: tl.tensor,
    bias: tl.tensor,
    key_mask: tl.tensor,
    lots: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    means: tl.tensor,
    grad_states: tl.tensor,
    length: int,
    padded: int,
    threshold: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """It also writes `means`, each query's weighted mean of its weights' gradients, for the two kernels below."""
    WIDTH: tl.constexpr = HEADS * DIM
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    own, line = row * length * 3 * WIDTH + head * DIM, (row * HEADS + head) * padded
    query = _load(states + own, queries, length, 3 * WIDTH, DIM)
    grad_mixed = _load(grad_output + row * length * WIDTH + head * DIM, queries, length, WIDTH, DIM)
    mixed = _load(output + row * length * WIDTH + head * DIM, queries, length, WIDTH, DIM)
    mean = tl.sum(mixed.to(tl.float32) * grad_mixed.to(tl.float32), 1)
    tl.store(means + line + queries, mean)
    log_sum = tl.load(log_sums + line + queries)
    grad_query = tl.zeros([QUERIES, DIM], tl.float32)
    for first in tl.range(0, length, KEYS, num_stages=STAGES):
        keys = first + tl.arange(0, KEYS)
        key = _load(states + own + WIDTH, keys, length, 3 * WIDTH, DIM)
        value = _load(states + own + 2 * WIDTH, keys, length, 3 * WIDTH, DIM)
        scores = tl.dot(query, key.T) * LOG2_E + tl.load(bias + _pairs(head, queries, keys, padded))
        _, grad_scores = _through_softmax(
            scores, tl.dot(grad_mixed, value.T), log_sum[:, None], mean[:, None], key_mask, lots,
            queries[:, None], keys[None, :], row, line, padded, threshold, SCALE,
        )  # fmt: skip
        grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query)
    _store(grad_states + own, grad_query, queries, length, 3 * WIDTH)


@triton.jit(do_not_specialize=["length", "threshold"])
def key_and_value_gradients(
    states: tl.tensor,
    transposed_bias: tl.tensor,
    key_mask: tl.tensor,
    lots: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    means: tl.tensor,
    grad_states: tl.tensor,
    length: int,
    padded: int,
    threshold: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes a tile of one head's keys through all queries."""
    WIDTH: tl.constexpr = HEADS * DIM
    keys = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    own, line = row * length * 3 * WIDTH + head * DIM, (row * HEADS + head) * padded
    key = _load(states + own + WIDTH, keys, length, 3 * WIDTH, DIM)
    value = _load(states + own + 2 * WIDTH, keys, length, 3 * WIDTH, DIM)
    grad_key = tl.zeros([KEYS, DIM], tl.float32)
    grad_value = tl.zeros([KEYS, DIM], tl.float32)
    for first in tl.range(0, length, QUERIES, num_stages=STAGES):
        queries = first + tl.arange(0, QUERIES)
        query = _load(states + own, queries, length, 3 * WIDTH, DIM)
        grad_mixed = _load(grad_output + row * length * WIDTH + head * DIM, queries, length, WIDTH, DIM)
        log_sum, mean = tl.load(log_sums + line + queries), tl.load(means + line + queries)
        scores = tl.dot(key, query.T) * LOG2_E + tl.load(transposed_bias + _pairs(head, keys, queries, padded))
        weights, grad_scores = _through_softmax(
            scores, tl.dot(value, grad_mixed.T), log_sum[None, :], mean[None, :], key_mask, lots,
            queries[None, :], keys[:, None], row, line, padded, threshold, SCALE,
        )  # fmt: skip
        grad_value = tl.dot(weights.to(value.dtype), grad_mixed, grad_value)
        grad_key = tl.dot(grad_scores.to(key.dtype), query, grad_key)
    _store(grad_states + own + WIDTH, grad_key, keys, length, 3 * WIDTH)
    _store(grad_states + own + 2 * WIDTH, grad_value * SCALE, keys, length, 3 * WIDTH)


@triton.jit(do_not_specialize=["batch_size", "length", "threshold"])
def bias_gradient(
    states: tl.tensor,
    bias: tl.tensor,
    key_mask: tl.tensor,
    lots: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    means: tl.tensor,
    grad_biases: tl.tensor,
    batch_size: int,
    length: int,
    padded: int,
    threshold: int,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program takes a tile of one head's pairs through a share of the rows. Each share has a gradient of its own."""
    WIDTH: tl.constexpr = HEADS * DIM
    across = tl.cdiv(length, KEYS)
    queries = tl.program_id(0) // across * QUERIES + tl.arange(0, QUERIES)
    keys = tl.program_id(0) % across * KEYS + tl.arange(0, KEYS)
    head, share = tl.program_id(1), tl.program_id(2)
    own_bias = tl.load(bias + _pairs(head, queries, keys, padded))
    grad_bias = tl.zeros([QUERIES, KEYS], tl.float32)
    for index in tl.range(share, batch_size, tl.num_programs(2), num_stages=STAGES):
        row = tl.cast(index, tl.int64)
        own, line = states + row * length * 3 * WIDTH + head * DIM, (row * HEADS + head) * padded
        query = _load(own, queries, length, 3 * WIDTH, DIM)
        key = _load(own + WIDTH, keys, length, 3 * WIDTH, DIM)
        value = _load(own + 2 * WIDTH, keys, length, 3 * WIDTH, DIM)
        grad_mixed = _load(grad_output + row * length * WIDTH + head * DIM, queries, length, WIDTH, DIM)
        log_sum, mean = tl.load(log_sums + line + queries), tl.load(means + line + queries)
        _, grad_scores = _through_softmax(
            tl.dot(query, key.T) * LOG2_E + own_bias, tl.dot(grad_mixed, value.T), log_sum[:, None], mean[:, None],
            key_mask, lots, queries[:, None], keys[None, :], row, line, padded, threshold, SCALE,
        )  # fmt: skip
        grad_bias += grad_scores
    tl.store(grad_biases + _pairs(share * HEADS + head, queries, keys, padded), grad_bias)
