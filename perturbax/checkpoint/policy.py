"""A policy: the loop over chunks that turns a state into a patch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from perturbax.checkpoint import _choose, _kernels
from perturbax.checkpoint._patch import Patch, fetch
from perturbax.checkpoint.block_map import BlockMap, Pool, Settings, check_state, map_blocks, share
from perturbax.checkpoint.codec import unit
from perturbax.layout.leaves import PyTree, copy, move

_Reference = tuple[jax.Array, ...]
_Work = tuple[_kernels.Chunk, Sequence[jax.Array], np.ndarray]  # A chunk, its leaves, its place.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PolicyState:
    """What a policy remembers between patches. Its fields are private."""

    block_map: BlockMap = dataclasses.field(metadata={"static": True}, repr=False)
    references: tuple[tuple[_Reference, ...], ...]  # For each pool, for each chunk.
    cursors: tuple[jax.Array, ...]  # For each pool: the turn of round robin, the draw of random.


@dataclasses.dataclass(frozen=True)
class Policy:
    """A pure `init` and `update` pair, made by `priority`, `round_robin`, `random` or `delta`."""

    _settings: Settings

    def init(self, state: PyTree, *, shardings: PyTree = None) -> PolicyState:
        """Start a chain of patches at `state`.

        `shardings`, a prefix of the state's tree, is needed only under `jit` on a mesh with auto
        axes, where the state's own cannot be seen.
        """
        block_map = map_blocks(self._settings, state, shardings)
        values = jax.tree.leaves(state)
        references = tuple(
            tuple(
                self._park(_kernels.rememberer(chunk)(arrays, at[0]))
                for chunk, arrays, at in self._chunks(block_map, pool, values)
            )
            for pool in block_map.pools
        )
        cursors = tuple(_kernels.zeros(pool.cells, 1, np.int32, True) for pool in block_map.pools)
        return PolicyState(block_map, references, cursors)

    def update(
        self, carry: PolicyState, state: PyTree, *, donate: bool = False
    ) -> tuple[PolicyState, Patch]:
        """The next carry, and the patch that brings the running checkpoint towards `state`.

        With `donate`, an eager call reuses the memory of `carry`, which must not be used again.
        """
        block_map = carry.block_map
        values = check_state(block_map, state)
        choices, cursors = self._choose(carry, values)
        done = [
            self._pack(block_map, pool, values, chosen, olds, donate)
            for pool, chosen, olds in zip(block_map.pools, choices, carry.references, strict=True)
        ]
        references, packs, uses = (tuple(each[n] for each in done) for n in range(3))
        whole = tuple(copy(values[i]) for i in block_map.whole)
        patch = Patch(block_map, tuple(choices), packs, uses, whole)
        return PolicyState(block_map, references, tuple(cursors)), patch

    def _pack(
        self,
        block_map: BlockMap,
        pool: Pool,
        values: list[Any],
        chosen: jax.Array | None,
        olds: Sequence[_Reference],
        donate: bool,
    ) -> tuple[Any, ...]:
        """A pool's next references, its packed rows, and how much of those is used."""
        packed = _kernels.zeros(pool.cells, pool.capacity(), unit(block_map.bits), False)
        used = _kernels.zeros(pool.cells, 1, np.int32, False)

        def code(old: _Reference, chunk: _kernels.Chunk, arrays: Any, at: Any) -> _Reference:
            nonlocal packed, used
            run = _kernels.packer(chunk, donate)
            new, packed, used = run(arrays, old, packed, used, chosen, at)
            return new

        news = self._renew(olds, self._chunks(block_map, pool, values), code, donate)
        return news, packed, used

    def _renew(
        self,
        olds: Sequence[_Reference],
        chunks: Iterator[_Work],
        code: Callable[..., _Reference],
        donate: bool,
    ) -> tuple[_Reference, ...]:
        """Each chunk's next reference. If they are offloaded, one at a time is on the device."""
        news = []
        for old, work in zip(olds, chunks, strict=True):
            news.append(self._park(code(self._unpark(old), *work)))
            if donate and self._settings.offload:
                jax.tree.map(_delete, old)
        return tuple(news)

    def _choose(self, carry: PolicyState, values: list[Any]) -> tuple[Any, Any]:
        settings, pools = self._settings, carry.block_map.pools
        if settings.order == "all" or not pools:
            return [None] * len(pools), carry.cursors
        if settings.order in ("round_robin", "random"):
            picks = [
                _choose.in_turn(pool.cells, pool.count, pool.quota, cursor)
                if settings.order == "round_robin"
                else _choose.at_random(pool.cells, pool.count, pool.quota, settings.seed, cursor)
                for pool, cursor in zip(pools, carry.cursors, strict=True)
            ]
            return [chosen for chosen, _ in picks], [cursor for _, cursor in picks]
        scores = [
            self._score(carry.block_map, pool, references, values)
            for pool, references in zip(pools, carry.references, strict=True)
        ]
        if settings.scope == "global":
            k = share(settings.fraction, sum(pool.count * pool.cells.num_outer for pool in pools))
            cells = tuple(pool.cells for pool in pools)
            return _choose.highest_overall(cells, k, scores), carry.cursors
        pairs = zip(pools, scores, strict=True)
        return [_choose.highest(pool.cells, pool.quota, x) for pool, x in pairs], carry.cursors

    def _score(
        self, block_map: BlockMap, pool: Pool, references: tuple[_Reference, ...], values: list[Any]
    ) -> jax.Array:
        distance = self._settings.distance
        scores = _kernels.zeros(pool.cells, pool.count, np.float32, True)
        chunks = self._chunks(block_map, pool, values)
        groups = (group for group in pool.groups for _ in group.chunks())
        for group, (chunk, arrays, at), old in zip(groups, chunks, references, strict=True):
            path = block_map.leaves[group.leaves[0]].path if distance else ""
            run = _kernels.scorer(chunk, distance, path)
            scores = run(arrays[:1], self._unpark(old[:1])[0], scores, at)
            if self._settings.offload:  # As in `_park`.
                jax.block_until_ready(scores)
        return scores

    def _chunks(self, block_map: BlockMap, pool: Pool, values: list[Any]) -> Iterator[_Work]:
        """Each chunk, its group's leaves, and its first block's number in the group and pool."""
        order, seed = self._settings.order, self._settings.seed
        if pool.lanes:
            yield from _lane_chunks(block_map, pool, values)
            return
        for group, first in pool.walk():
            arrays = fetch(block_map, group, values)
            for start, count in group.chunks():
                chunk = _kernels.Chunk(group.codec, order, seed, count, min(group.batch, count))
                yield chunk, arrays, np.array([start, first + start], np.int32)

    def _park(self, reference: _Reference) -> _Reference:
        if not self._settings.offload:
            return reference
        # Without the wait, eager calls would run ahead and bring every chunk to the device.
        return jax.block_until_ready(tuple(move(x, to_host=True) for x in reference))

    def _unpark(self, reference: _Reference) -> _Reference:
        if not self._settings.offload:
            return reference
        return tuple(move(x, to_host=False) for x in reference)


def _lane_chunks(block_map: BlockMap, pool: Pool, values: list[Any]) -> Iterator[_Work]:
    """Each chunk of a pool's lanes, copied into arrays that the next one reuses, and its length."""
    groups = iter(pool.groups)
    for lane in pool.lanes:
        chunk = _kernels.Chunk(lane.codec, "all", 0, lane.size, lane.size)
        rows, own, arrays = _kernels.blank(lane.codec), [next(groups) for _ in lane.counts], []
        for spans in lane.chunks():
            for n, start, offset, length in spans:
                arrays = arrays if start else fetch(block_map, own[n], values)
                fill = _kernels.filler(
                    own[n].codec, lane.size, length in (lane.size, lane.counts[n])
                )
                rows = fill(arrays, rows, np.array([start, offset], np.int32))
            yield chunk, rows, np.array([0, sum(span.length for span in spans)], np.int32)


def settings_of(policy: Policy) -> Settings:
    """The arguments that `policy` was made with."""
    return policy._settings


def _delete(x: jax.Array) -> None:
    if not isinstance(x, Tracer):
        x.delete()
