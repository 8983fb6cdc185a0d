"""Weighted sums between hosts, in bounded chunks. This runs under `shard_map`.

Encoding and decoding are one operation with different routes: each host weights its own pieces
for each receiver in its group, and a sum over the group completes them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.codes._plans import direct_matrix, solver_for
from perturbax.codes._rows import Rows, in_chunks
from perturbax.codes.stripes import Piece, Stripe, Stripes


class Route(NamedTuple):
    """What every host sends and receives, for words or for values. The first axis is the host."""

    source: Any  # [hosts, receivers, slots]: which of its pieces goes into that receiver's slot.
    weights: Any  # [hosts, receivers, slots, d, d]
    gain: Any  # [hosts, slots]: what a receiver multiplies its sums by.
    rank: Any  # [hosts]: its place among its group's receivers, or -1.


def encoding_route(stripes: Stripes, matrix: np.ndarray) -> Route:
    """The route from the data to the checksums, under one of the code's two matrices."""
    holders = {piece.host for stripe in stripes.all for piece in stripe.checksums}
    route = _empty_route(stripes, matrix, holders, 0, stripes.num_slots)
    for stripe in stripes.all:
        _connect(route, stripes, stripe, stripe.checksums, matrix, range(stripes.code.num_data))
    return route


def decoding_route(stripes: Stripes, matrix: np.ndarray, lost: frozenset[int]) -> Route:
    """The route from the survivors to the lost data. Its shapes depend only on `len(lost)`."""
    receivers = {host for host in lost if host < stripes.num_hosts}
    width = min(len(lost), stripes.code.num_checksums)
    route = _empty_route(stripes, matrix, receivers, width, stripes.num_segments)
    for stripe, plan in stripes.damaged(lost):
        targets = [piece for piece in stripe.data if piece.host in lost]
        _connect(route, stripes, stripe, targets, *direct_matrix(matrix, plan))
        for piece in targets:
            route.gain[piece.host, piece.slot] = solver_for(matrix, plan).gain
    return route


def exchange(
    stripes: Stripes, route: Route, axis: Any, chunk_bytes: int, data: jax.Array, stored: Any = None
) -> jax.Array:
    """Follow `route` from this device's data to its checksums; or, given those, to decoded data."""
    dtype, host, decoding = data.dtype, lax.axis_index(axis), stored is not None
    source, weights, gain, rank = (jnp.asarray(table)[host] for table in route)
    weights, gain = weights.astype(dtype), gain.astype(dtype)
    num_receivers, num_slots, num_parts, _ = weights.shape
    groups = [list(group) for group in stripes.groups] if len(stripes.groups) > 1 else None
    to_everyone = not decoding and {len(group) for group in stripes.groups} == {num_receivers}
    width = data.size // (stripes.num_segments * num_parts)

    def parts(array: jax.Array) -> Rows:
        return Rows.of(array, array.size // width, by_column=True)

    inputs = parts(stored if decoding else data)

    def add_chunk(start: Any, size: int, result: Rows) -> Rows:
        own = jnp.hstack([rows.columns(start, size) for rows in [result] * decoding + [inputs]])
        # The axes before these two may be short, which a TPU would pad if they came last.
        own = own.reshape(-1, num_parts, *((1, size) if size % 128 else (size // 128, 128)))
        terms = 0
        for part in range(num_parts):
            weight = weights[..., part, None, None]
            # What has no weight may be garbage, and NaN times zero is NaN.
            terms += jnp.where(weight == 0, 0, weight * own[:, part][source][:, :, None])
        if to_everyone:
            sums = lax.psum_scatter(terms, axis, axis_index_groups=groups)
        else:
            sums = lax.psum(terms, axis, axis_index_groups=groups)[rank]
        if decoding:
            sums = jnp.where(rank < 0, own[:num_slots], sums * gain[:, None, None, None])
        return result.with_columns(start, sums)

    limit = max(chunk_bytes // (num_receivers * num_slots * num_parts * dtype.itemsize), 1)
    result = parts(data if decoding else jnp.zeros(num_slots * num_parts * width, dtype))
    return in_chunks(width, limit, add_chunk, result).array.ravel()


def copy(stripes: Stripes, piece: Any, axis: tuple[str, ...], decoding: bool) -> Any:
    """Send each host's data to the host that keeps its copy, or the copy back."""
    links = [(stripe.data[0].host, stripe.checksums[0].host) for stripe in stripes.all]
    return lax.ppermute(piece, axis, [link[::-1] for link in links] if decoding else links)


def _empty_route(
    stripes: Stripes, matrix: np.ndarray, receivers: set[int], width: int, num_slots: int
) -> Route:
    rank = np.full(stripes.num_hosts + stripes.num_holders, -1, np.int32)
    for group in stripes.groups:
        members = [host for host in group if host in receivers]
        rank[members] = range(len(members))
    shape = len(rank), max(width, rank.max() + 1), num_slots
    num_parts = len(matrix) // stripes.code.num_checksums
    weights = np.zeros((*shape, num_parts, num_parts), matrix.dtype)
    gain = np.ones((len(rank), num_slots), matrix.dtype)
    return Route(np.zeros(shape, np.int32), weights, gain, rank)


def _connect(
    route: Route,
    stripes: Stripes,
    stripe: Stripe,
    targets: Sequence[Piece],
    matrix: np.ndarray,
    sources: Sequence[int],
) -> None:
    """Make `targets` the product of `matrix` and the pieces numbered `sources`."""
    num_parts = route.weights.shape[-1]
    blocks = matrix.reshape(len(targets), num_parts, len(sources), num_parts)
    column = {number: i for i, number in enumerate(sources)}
    for piece in stripe.data + stripe.checksums:
        if piece.number in column:
            after_data = piece.number >= stripes.code.num_data
            for row, target in enumerate(targets):
                at = piece.host, route.rank[target.host], target.slot
                route.source[at] = piece.slot + after_data * stripes.num_segments
                route.weights[at] = blocks[row, :, column[piece.number]]
