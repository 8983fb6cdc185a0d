"""Replay a run of stored patches on cells of groups, wherever they were written."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint._lanes import Lane, Span, kind
from perturbax.checkpoint.batches import on_host
from perturbax.checkpoint.block_map import LEAST_CHUNK
from perturbax.checkpoint.codec import Arrays, Codec

_Rows = tuple[np.ndarray | None, np.ndarray]  # Which blocks (None is all), and a row for each.
# A call has room for this many patches, within this many bytes, however many it is given. So
# chains of any length share a program.
_MOST_PATCHES, _MOST_BYTES = 6, 2**27
_NUM_CHUNKS = 512  # Few enough to repay a dispatch each, and enough to take little memory.


class Part(NamedTuple):
    """One cell of one group."""

    codec: Codec
    blocks: Sequence[np.ndarray]  # `[count, width]` for each member.
    patches: Sequence[_Rows]  # Oldest first.


def replay_jobs(parts: Sequence[Part]) -> Iterator[Callable[[], None]]:
    """Jobs that update each part's `blocks` in place. They may run at the same time."""
    alike = collections.defaultdict(list)
    for part in parts:
        if part.codec.bits is None:
            yield functools.partial(_copy_rows, part)
        else:
            alike[kind(part.codec)].append(part)
    for codec, some in alike.items():
        count = sum(part.codec.blocks.count for part in some)
        most = max(LEAST_CHUNK // codec.blocks.width, count // _NUM_CHUNKS, 1)
        lane = Lane.of([part.codec for part in some], most)
        for spans in lane.chunks():
            yield functools.partial(_decode_chunk, lane.codec, [(some[s.group], s) for s in spans])


def _copy_rows(part: Part) -> None:
    """An exact row is its blocks' bytes, and only the last one of each block matters."""
    done = np.zeros(part.codec.blocks.count, bool)
    for ids, rows in reversed(part.patches):
        assert ids is not None
        new = ~done[ids]
        if new.any():
            done[ids] = True
            data, offset = rows[new].view(np.uint8), 0
            for x in part.blocks:
                size = x[0].nbytes
                x.view(np.uint8)[ids[new]] = data[:, offset : offset + size]
                offset += size + -size % 4


def _decode_chunk(codec: Codec, spans: Sequence[tuple[Part, Span]]) -> None:
    num_patches, shape = len(spans[0][0].patches), (codec.blocks.count, codec.row_size)
    room = min(max(_MOST_BYTES // math.prod(shape), 1), _MOST_PATCHES)
    blocks = [np.zeros(member.shape, member.dtype) for member in codec.blocks.members]
    for part, (_, start, offset, length) in spans:
        for x, source in zip(blocks, part.blocks, strict=True):
            x[offset : offset + length] = source[start : start + length]
    # NumPy's 64-bit leaves are never in blocks, so whatever is 64-bit here was so in JAX.
    with on_host(x.dtype for x in blocks):
        for first in range(0, num_patches, room):
            stack, chosen = _stack_rows(spans, first, (room, *shape))
            depth = np.int32(min(room, num_patches - first))
            blocks = _add_changes(codec, blocks, stack, chosen, depth)
    for m, x in enumerate(map(np.asarray, blocks)):
        for part, (_, start, offset, length) in spans:
            part.blocks[m][start : start + length] = x[offset : offset + length]


def _stack_rows(
    spans: Sequence[tuple[Part, Span]], first: int, shape: tuple[int, int, int]
) -> tuple[np.ndarray, np.ndarray | None]:
    """A chunk's rows in each patch from `first` on, and which were chosen (None is all)."""
    stack = np.zeros(shape, np.uint8)
    chosen = None if spans[0][0].patches[0][0] is None else np.zeros(shape[:2], bool)
    for part, (_, start, offset, length) in spans:
        for n, (ids, rows) in enumerate(part.patches[first : first + len(stack)]):
            if ids is None or chosen is None:
                stack[n, offset : offset + length] = rows[start : start + length]
            else:
                some = slice(*np.searchsorted(ids, [start, start + length]))
                places = ids[some] - start + offset
                stack[n, places], chosen[n, places] = rows[some], True
    return stack, chosen


@functools.partial(jax.jit, static_argnums=0)
def _add_changes(
    codec: Codec, blocks: Arrays, stack: jax.Array, chosen: jax.Array | None, depth: jax.Array
) -> Arrays:
    """Many patches in one program, so that the blocks stay in cache from one to the next."""

    def step(n: jax.Array, old: Arrays) -> Arrays:
        new = codec.decode(lax.dynamic_index_in_dim(stack, n, keepdims=False), old)
        if chosen is None:
            return new
        masks = (jnp.repeat(chosen[n], len(x) // chosen.shape[1]) for x in old)
        return [
            jnp.where(lax.expand_dims(m, range(1, a.ndim)), a, b)
            for m, a, b in zip(masks, new, old, strict=True)
        ]

    return codec.unfold(lax.fori_loop(np.int32(0), depth, step, codec.fold(blocks)))
