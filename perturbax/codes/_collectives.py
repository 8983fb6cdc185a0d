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

from perturbax.codes._solvers import direct_matrix
from perturbax.codes.stripes import Piece, Stripe, Stripes


class Route(NamedTuple):
    """What every host sends and receives, for words or for values. The first axis is the host."""

    source: Any  # [hosts, receivers, slots]: which of its pieces goes into that receiver's slot.
    weights: Any  # [hosts, receivers, slots, d, d]
    gain: Any  # [hosts, slots]: what a receiver multiplies its sums by.
    rank: Any  # [hosts]: its place among its group's receivers, or -1.


def encoding_route(stripes: Stripes, words: bool) -> Route:
    """The route from the data to the checksums, for the words or else for the values."""
    matrix = stripes.code._matrices.binary if words else stripes.code.matrix
    holders = {piece.host for stripe in stripes.all for piece in stripe.checksums}
    route = _empty_route(stripes, matrix, holders, 0, stripes.num_slots)
    for stripe in stripes.all:
        _connect(route, stripes, stripe, stripe.checksums, matrix, range(stripes.code.num_data))
    return route


def decoding_route(stripes: Stripes, words: bool, lost: frozenset[int]) -> Route:
    """The route from the survivors to the lost data. Its shapes depend only on `len(lost)`."""
    code = stripes.code
    matrix = code._matrices.binary if words else code.matrix
    receivers = {host for host in lost if host < stripes.num_hosts}
    width = min(len(lost), code.num_checksums)
    route = _empty_route(stripes, matrix, receivers, width, stripes.num_segments)
    for stripe, plan in stripes.damaged(lost):
        solver = plan.words if words or plan.values is None else plan.values
        targets = [piece for piece in stripe.data if piece.host in lost]
        weights, sources = direct_matrix(matrix, code.num_data, stripe.losses(lost), solver)
        _connect(route, stripes, stripe, targets, weights, sources)
        for piece in targets:
            route.gain[piece.host, piece.slot] = solver.gain
    return route


def exchange(
    stripes: Stripes,
    pieces: Sequence[jax.Array],
    route: Route,
    axis: tuple[str, ...],
    chunk_bytes: int,
    decoding: bool,
) -> jax.Array:
    """Follow `route`: the checksums of a host that holds any, or the data after decoding.

    Args:
        pieces: This device's data segments, and when decoding its checksums: `[slots, n]` each.
    """
    dtype, host = pieces[0].dtype, lax.axis_index(axis)
    source, weights, gain, rank = (jnp.asarray(table)[host] for table in route)
    weights, gain = weights.astype(dtype), gain.astype(dtype)
    num_receivers, num_slots, num_parts, _ = weights.shape
    width = pieces[0].shape[1] // num_parts
    size = chunk_bytes // (num_receivers * num_slots * num_parts * dtype.itemsize)
    num_chunks = -(-width // max(size, 1))
    size = -(-width // num_chunks)
    groups = [list(group) for group in stripes.groups] if len(stripes.groups) > 1 else None
    to_everyone = not decoding and {len(group) for group in stripes.groups} == {num_receivers}
    parts = [piece.reshape(len(piece), num_parts, width) for piece in pieces]

    def add_chunk(chunk: jax.Array, result: jax.Array) -> jax.Array:
        start = chunk * size  # The last chunk is moved back to fit, and redoes a few columns.
        inputs = [result, *parts[1:]] if decoding else parts
        own = jnp.concatenate([lax.dynamic_slice_in_dim(p, start, size, axis=2) for p in inputs])
        terms = jnp.zeros((num_receivers, num_slots, num_parts, size), dtype)
        for part in range(num_parts):
            weight = weights[..., part, None]
            # What has no weight may be garbage, and NaN times zero is NaN.
            terms += jnp.where(weight == 0, 0, weight * own[:, part][source][:, :, None])
        if to_everyone:
            sums = lax.psum_scatter(terms, axis, axis_index_groups=groups)
        else:
            sums = lax.psum(terms, axis, axis_index_groups=groups)[rank]
        if decoding:
            sums = jnp.where(rank < 0, own[:num_slots], sums * gain[:, None, None])
        return lax.dynamic_update_slice_in_dim(result, sums, start, axis=2)

    result = parts[0] if decoding else jnp.zeros((num_slots, num_parts, width), dtype)
    return lax.fori_loop(0, num_chunks, add_chunk, result).reshape(num_slots, num_parts * width)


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
            after_data = stripes.rotated and piece.number >= stripes.code.num_data
            for row, target in enumerate(targets):
                at = piece.host, route.rank[target.host], target.slot
                route.source[at] = piece.slot + after_data * stripes.num_segments
                route.weights[at] = blocks[row, :, column[piece.number]]
