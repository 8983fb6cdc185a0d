"""Replay a run of stored patches on one cell of one group, wherever it was written."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from perturbax.checkpoint._codec import Arrays, Codec

_Rows = tuple[np.ndarray | None, np.ndarray]  # Which blocks (None is all), and a row for each.


def replay(
    codec: Codec, chunk: int, blocks: Sequence[np.ndarray], patches: Sequence[_Rows]
) -> None:
    """Update `blocks`, `[count, width]` for each member, in place with `patches`, oldest first."""
    if codec.bits is None:
        _copy_rows(codec, blocks, patches)
        return
    count = codec.blocks.count
    for start in range(0, count, chunk):
        stop = min(start + chunk, count)
        chosen = None
        if patches[0][0] is None:
            stack = np.stack([rows[start:stop] for _, rows in patches])
        else:
            stack = np.zeros((len(patches), stop - start, codec.row_size), np.uint8)
            chosen = np.zeros(stack.shape[:2], bool)
            for n, (ids, rows) in enumerate(patches):
                assert ids is not None
                part = slice(*np.searchsorted(ids, [start, stop]))
                stack[n, ids[part] - start], chosen[n, ids[part] - start] = rows[part], True
        # NumPy's 64-bit leaves are never in blocks, so whatever is 64-bit here was so in JAX.
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in blocks)):
            results = _add_changes(codec, [x[start:stop] for x in blocks], stack, chosen)
        for x, result in zip(blocks, results, strict=True):
            x[start:stop] = result


def _copy_rows(codec: Codec, blocks: Sequence[np.ndarray], patches: Sequence[_Rows]) -> None:
    """An exact row is its blocks' bytes, and only the last one of each block matters."""
    done = np.zeros(codec.blocks.count, bool)
    for ids, rows in reversed(patches):
        assert ids is not None
        new = ~done[ids]
        if new.any():
            done[ids] = True
            data, offset = rows[new].view(np.uint8), 0
            for x in blocks:
                size = x[0].nbytes
                x.view(np.uint8)[ids[new]] = data[:, offset : offset + size]
                offset += size + -size % 4


@functools.partial(jax.jit, static_argnums=0)
def _add_changes(
    codec: Codec, blocks: Arrays, stack: jax.Array, chosen: jax.Array | None
) -> Arrays:
    """All the patches in one program, so that the blocks stay in cache from one to the next."""

    def step(old: Arrays, patch: tuple[jax.Array, jax.Array | None]) -> tuple[Arrays, None]:
        rows, mask = patch
        new = codec.decode(rows, old)
        if mask is not None:
            masks = (jnp.repeat(mask, len(x) // len(mask)) for x in old)
            new = [
                jnp.where(lax.expand_dims(m, range(1, a.ndim)), a, b)
                for m, a, b in zip(masks, new, old, strict=True)
            ]
        return new, None

    return codec.unfold(lax.scan(step, codec.fold(blocks), (stack, chosen))[0])
