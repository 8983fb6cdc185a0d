"""Exact blocks as rows of words. A row holds one block of every member of a group."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from perturbax.layout.blocks import Member
from perturbax.layout.words import from_words, num_words, to_words


def row_size(members: Sequence[Member]) -> int:
    """The words in a row."""
    return _edges(members)[-1]


def to_rows(blocks: Sequence[jax.Array]) -> jax.Array:
    """Each member's `[num_blocks, width]` as one `uint32[num_blocks, row_size]`."""
    return jnp.concatenate([jax.vmap(to_words)(x) for x in blocks], axis=1)


def from_rows(rows: jax.Array, members: Sequence[Member]) -> list[jax.Array]:
    """Undo `to_rows`."""
    parts = jnp.split(rows, _edges(members)[1:-1], axis=1)
    return [
        jax.vmap(lambda words, m=m: from_words(words, (m.width,), m.dtype))(part)
        for m, part in zip(members, parts, strict=True)
    ]


def split_rows(rows: np.ndarray, members: Sequence[Member]) -> list[np.ndarray]:
    """`from_rows` on the host, for rows of bytes. The results are views."""
    pairs = zip(members, _edges(members), strict=False)
    return [rows[:, 4 * at :][:, : m.width * m.dtype.itemsize].view(m.dtype) for m, at in pairs]


def _edges(members: Sequence[Member]) -> list[int]:
    return [0, *itertools.accumulate(num_words((m.width,), m.dtype) for m in members)]
