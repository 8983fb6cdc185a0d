"""The programs that a policy runs, each on one chunk of one group, shard by shard.

Called eagerly they compile once for all like chunks, and keep temporaries to the size of one.
Under the user's `jit` they become part of that program. An array with one part for each cell has
the parts one after another on axis 0.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from perturbax.checkpoint._distance import project, squared_distance
from perturbax.checkpoint.block_map import Distance
from perturbax.checkpoint.codec import Arrays, Codec
from perturbax.layout.blocks import Cells
from perturbax.layout.leaves import key_data


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What the programs for a chunk are compiled for."""

    codec: Codec
    order: str
    seed: int
    count: int
    batch: int

    def remember(self, blocks: Arrays) -> tuple[jax.Array, ...]:
        """The reference for saved blocks: what later changes are measured against."""
        if self.codec.bits:
            return tuple(blocks)
        if self.order == "projection":
            return (project(blocks[0], self.seed),)
        return (blocks[0],) if self.order == "copy" else ()

    def by_halves(self, function: Callable[["Chunk", jax.Array], jax.Array]) -> jax.Array:
        """`function(half, start)` for each half, joined. Temporaries are then a half's too."""
        half = dataclasses.replace(self, count=-(-self.count // 2))
        second = self.count - half.count  # With an odd count the halves overlap.
        both = lax.map(functools.partial(function, half), jnp.array([0, second], jnp.int32))
        return jnp.concatenate([both[0, :second], both[1]])

    def read(self, shards: Arrays, start: jax.Array) -> Arrays:
        blocks = cut(self.codec, shards)
        return [lax.dynamic_slice_in_dim(x, start, self.count) for x in blocks]

    def code(self, new: Arrays, reference: Arrays) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """The rows for some blocks, and their next reference."""
        codec = self.codec
        if not codec.bits:
            return codec.encode(new, ()), self.remember(new)
        old = codec.fold(reference)
        rows = codec.encode(codec.fold(new), old)
        return rows, tuple(codec.unfold(codec.decode(rows, old)))


def cut(codec: Codec, shards: Arrays) -> Arrays:
    blocks = codec.blocks
    return [m.cut(x, blocks.count) for m, x in zip(blocks.members, shards, strict=False)]


def on_shards(
    codec: Codec, body: Callable[..., Any], in_specs: Sequence[Any], out_specs: Any
) -> Callable[..., Any]:
    """`body(shards, *rest)` on every shard, as a function of the group's whole leaves."""

    def run(leaves: Arrays, *rest: Any) -> Any:
        placed = codec.blocks.place([key_data(x) for x in leaves])
        specs = tuple(member.partition for member in codec.blocks.members[: len(placed)])
        return codec.blocks.cells.map(body, (specs, *in_specs), out_specs)(placed, *rest)

    return run


def specs(cells: Cells) -> tuple[jax.P, jax.P]:
    """The specs of an array with a part for each cell, and of one with a part for each outer."""
    return jax.P(cells.axes or None), jax.P(cells.outer or None)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def zeros(cells: Cells, length: int, dtype: Any, outer: bool) -> jax.Array:
    """`length` zeros for each cell, or for each outer."""
    return cells.map(lambda: jnp.zeros(length, dtype), (), specs(cells)[outer])()


@functools.partial(jax.jit, static_argnums=0)
def blank(codec: Codec) -> tuple[jax.Array, ...]:
    """Room for a lane's chunk."""
    cells, members = codec.blocks.cells, codec.blocks.members
    body = lambda: tuple(jnp.zeros(m.shape, m.dtype) for m in members)  # noqa: E731
    return cells.map(body, (), specs(cells)[0])()


@functools.lru_cache(maxsize=1024)
def filler(codec: Codec, size: int, whole: bool) -> Callable[..., Any]:
    """`(leaves, rows, [start, offset]) -> rows`

    Copies a group's blocks from `start` on into a lane's chunk of `size` rows, from `offset` on.
    A `whole` span covers the group or the chunk: its length is static, and the copy is faster.
    """
    count, most = codec.blocks.count, min(codec.blocks.count, size)

    def body(shards: Arrays, rows: Arrays, at: jax.Array) -> Arrays:
        blocks = cut(codec, shards)
        if whole:
            new = (lax.dynamic_slice_in_dim(x, at[0], most) for x in blocks)
            pairs = zip(rows, new, strict=True)
            return tuple(lax.dynamic_update_slice_in_dim(*pair, at[1], 0) for pair in pairs)
        ids = jnp.arange(most, dtype=jnp.int32)
        new = [x.at[at[0] + ids].get(mode="clip") for x in blocks]
        return put(rows, jnp.where(at[0] + ids < count, at[1] + ids, size), new)

    each = specs(codec.blocks.cells)[0]
    return jax.jit(on_shards(codec, body, [each, jax.P()], each), donate_argnums=1)


@functools.lru_cache(maxsize=1024)
def rememberer(chunk: Chunk) -> Callable[..., Any]:
    """`(leaves, start) -> reference`"""

    def body(shards: Arrays, start: jax.Array) -> Any:
        if chunk.order != "projection":
            return chunk.remember(chunk.read(shards, start))
        return (chunk.by_halves(lambda half, at: half.remember(half.read(shards, start + at))[0]),)

    return jax.jit(on_shards(chunk.codec, body, [jax.P()], specs(chunk.codec.blocks.cells)[0]))


@functools.lru_cache(maxsize=4096)
def scorer(chunk: Chunk, distance: Distance | None, path: str) -> Callable[..., Any]:
    """`(leader, reference, scores, [start, first]) -> scores`, with the chunk's filled in."""
    cells = chunk.codec.blocks.cells

    def body(shards: Arrays, old: jax.Array, scores: jax.Array, at: jax.Array) -> jax.Array:
        def score(half: Chunk, start: jax.Array) -> jax.Array:
            (new,) = half.read(shards, at[0] + start)
            new = project(new, chunk.seed) if chunk.order == "projection" else new
            saved = lax.dynamic_slice_in_dim(old, start, half.count)
            return distance(path, new, saved) if distance else squared_distance(new, saved)

        found = lax.psum(chunk.by_halves(score).astype(scores.dtype), cells.inner)
        return lax.dynamic_update_slice_in_dim(scores, found, at[1], 0)

    each, outer = specs(cells)
    return jax.jit(on_shards(chunk.codec, body, [each, outer, jax.P()], outer), donate_argnums=2)


@functools.lru_cache(maxsize=1024)
def packer(chunk: Chunk, donate: bool) -> Callable[..., Any]:
    """`(leaves, reference, packed, used, chosen, [start, first]) -> (reference, packed, used)`

    Appends the rows of the chunk's chosen blocks to `packed`, of which `used` items are taken.
    A lane's chunk has `[0, length]` as its last argument: the rows from `length` on are padding.
    """
    each, outer = specs(chunk.codec.blocks.cells)
    run = on_shards(chunk.codec, _pack(chunk), [each, each, each, outer, jax.P()], each)
    return jax.jit(run, donate_argnums=(1, 2) if donate else (2,))


def _pack(chunk: Chunk) -> Callable[..., Any]:
    size = chunk.codec.row_size

    def pack_all(shards: Arrays, reference: Any, packed: Any, used: Any, _: Any, at: Any) -> Any:
        rows, reference = chunk.code(shards, reference)
        packed = lax.dynamic_update_slice(packed, rows.reshape(-1), used)
        return reference, packed, used + at[1] * size

    def pack(shards: Arrays, reference: Any, packed: Any, used: Any, chosen: Any, at: Any) -> Any:
        blocks = cut(chunk.codec, shards)

        def step(ids: jax.Array, done: jax.Array, carry: Any) -> Any:
            reference, packed = carry
            new = [x.at[at[0] + ids].get(mode="clip") for x in blocks]
            rows, saved = chunk.code(new, [x.at[ids].get(mode="clip") for x in reference])
            rows = jnp.where(ids[:, None] < chunk.count, rows, 0)
            packed = lax.dynamic_update_slice(packed, rows.reshape(-1), used + done * size)
            return put(reference, ids, saved), packed

        mask = lax.dynamic_slice_in_dim(chosen, at[1], chunk.count)
        total, (reference, packed) = for_chosen(mask, chunk.batch, step, (reference, packed))
        return reference, packed, used + total * size

    return pack_all if chunk.order == "all" else pack


def for_chosen(
    mask: jax.Array, batch: int, step: Callable[..., Any], carry: Any
) -> tuple[jax.Array, Any]:
    """Fold `step(ids, num_done, carry)` over the set places of `mask`, `batch` at a time.

    The last batch is padded with ids that are out of range. The loop runs only as often as there
    are chosen blocks, so the work follows the patch's size though every shape is static.
    """
    place = jnp.cumsum(mask, dtype=jnp.int32)
    ids = jnp.full(len(mask) + batch, len(mask), jnp.int32)
    ids = ids.at[jnp.where(mask, place - 1, len(ids))].set(
        jnp.arange(len(mask), dtype=jnp.int32), mode="drop"
    )

    def body(i: jax.Array, carry: Any) -> Any:
        return step(lax.dynamic_slice_in_dim(ids, i * batch, batch), i * batch, carry)

    return place[-1], lax.fori_loop(jnp.int32(0), (place[-1] + batch - 1) // batch, body, carry)


def put(arrays: Arrays, ids: jax.Array, rows: Arrays) -> tuple[jax.Array, ...]:
    return tuple(x.at[ids].set(new, mode="drop") for x, new in zip(arrays, rows, strict=True))
