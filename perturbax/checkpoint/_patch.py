"""A patch, and replaying it on a saved state."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import Tracer

from perturbax.checkpoint import _coding, _copying
from perturbax.checkpoint._shards import without_paths, zeros
from perturbax.checkpoint.block_map import BlockMap, Pool, check_state
from perturbax.checkpoint.rows import row_size, split_rows
from perturbax.checkpoint.runs import RowChanges
from perturbax.checkpoint.sites import Site, sites_of
from perturbax.checkpoint.unchanged import Differ, Digests
from perturbax.errors import InputError
from perturbax.layout.boxes import as_bytes
from perturbax.layout.leaves import PyTree, copy, key_data, move
from perturbax.layout.lost import select


class Packed(NamedTuple):
    """A pool's part of a patch of exact blocks."""

    chosen: jax.Array
    rows: jax.Array  # Those of the chosen blocks, in order, then padding.
    used: jax.Array  # How much of each cell's part of `rows` is not padding.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Patch:
    """What a policy saves of a state. Its fields are private."""

    block_map: BlockMap = dataclasses.field(metadata={"static": True}, repr=False)
    packed: tuple[Packed, ...]  # For each pool, unless the policy is `delta`.
    changes: dict[int, _coding.Change]  # If it is, by the leaf's index.
    whole: tuple[Any, ...]  # The leaves that `block_map.whole` lists.

    def stored_size(self, saved: PyTree) -> int:
        """The bytes that this patch takes once compressed, as a Manager stores it, less headers.

        The arrays in memory say little of that: `delta(1)` and `delta(8)` have the same ones. This
        copies the patch to the host and compresses it, so call it outside `jit`, in one process.

        Args:
            saved: The running checkpoint before this patch. What it already holds costs nothing.
        """
        values = check_state(self.block_map, saved)
        for x in jax.tree.leaves((self, saved)):
            if isinstance(x, Tracer) or not getattr(x, "is_fully_addressable", True):
                raise InputError(
                    "A patch's size depends on all its values, which cannot be read here. Call "
                    "`stored_size` outside `jit`, `scan` and `vmap`, on a state of one process."
                )
        size = 0
        for i, x in zip(self.block_map.whole, self.whole, strict=True):
            size += _size_of_difference(_on_host(values[i]), _on_host(x))
        for p in range(len(self.block_map.pools)):
            found = _coded_rows(self, p) if self.block_map.bits else _exact_rows(self, p, values)
            for site, changes in found:
                size += sum(map(len, site.rows.pack(slice(0, site.rows.count), changes)))
        return size


def apply(saved: PyTree, patch: Patch) -> PyTree:
    """Bring a running checkpoint up to date with a patch, and return it.

    Apply every patch of a chain, in order, starting from the state that `policy.init` was given.

    Args:
        saved: The running checkpoint: the chain's first state, with all earlier patches applied.
        patch: The chain's next patch, from `Policy.update`.
    """
    block_map = patch.block_map
    values = check_state(block_map, saved)
    for i, x in zip(block_map.whole, patch.whole, strict=True):
        values[i] = copy(x)
    for p, pool in enumerate(block_map.pools):
        if block_map.bits:
            results = _add_changes(block_map, pool, values, patch.changes)
        else:
            results = _copy_rows(block_map, pool, values, patch.packed[p])
        for i, x in results:
            if isinstance(values[i], np.ndarray) and not isinstance(x, Tracer):
                x = np.array(x)
            values[i] = move(x, to_host=True) if block_map.leaves[i].offloaded else x  # type: ignore
    return jax.tree.unflatten(jax.tree.structure(saved), values)


def partial_restore(state: PyTree, saved: PyTree, lost: PyTree) -> PyTree:
    """Return `state`, with its lost parts taken from a running checkpoint.

    Args:
        state: The damaged state. Its lost values may be anything, NaN included.
        saved: The running checkpoint, a tree like `state`.
        lost: Masks that are true for what was lost, as `layout.select` takes them.
            `layout.lost_devices` and `layout.lost_hosts` make them.

    >>> import jax.numpy as jnp
    >>> state, saved = {"w": jnp.array([1.0, jnp.nan])}, {"w": jnp.array([5.0, 6.0])}
    >>> partial_restore(state, saved, {"w": jnp.array([False, True])})["w"].tolist()
    [1.0, 6.0]
    """
    return select(lost, saved, state)


def fetch(block_map: BlockMap, indices: Sequence[int], values: list[Any]) -> list[jax.Array]:
    """Some leaves, in device memory."""
    return [
        move(values[i], to_host=False) if block_map.leaves[i].offloaded else values[i]
        for i in indices
    ]


def _add_changes(
    block_map: BlockMap, pool: Pool, values: list[Any], changes: dict[int, _coding.Change]
) -> Iterator[tuple[int, jax.Array]]:
    for group in pool.groups:
        for m, i in enumerate(group.leaves):
            kind, traced = without_paths([block_map.leaves[i]]), isinstance(changes[i].ids, Tracer)
            run = _coding.adder(group.blocks.only(m), kind, traced)
            yield i, run(fetch(block_map, [i], values), changes[i])[0][0]


def _copy_rows(
    block_map: BlockMap, pool: Pool, values: list[Any], packed: Packed
) -> Iterator[tuple[int, jax.Array]]:
    used = zeros(pool.cells, 1, np.int32, False)
    for group, first in pool.walk():
        kinds = without_paths([block_map.leaves[i] for i in group.leaves])
        run = _copying.unpacker(group.blocks, group.batch, kinds, isinstance(packed.rows, Tracer))
        arrays = fetch(block_map, group.leaves, values)
        arrays, used = run(arrays, packed.rows, used, packed.chosen, np.int32(first))
        yield from zip(group.leaves, arrays, strict=True)


def _sites(block_map: BlockMap, p: int) -> Iterator[list[list[Site]]]:
    """For each cell of pool `p`, each group's sites."""
    pool = block_map.pools[p]
    groups = [(group.leaves, group.blocks) for group in pool.groups]
    return ([*sites_of(groups, p, cell, block_map.bits)] for cell in range(pool.cells.count))


def _coded_rows(patch: Patch, p: int) -> Iterator[tuple[Site, RowChanges]]:
    count = patch.block_map.pools[p].cells.count
    for groups in _sites(patch.block_map, p):
        for site in itertools.chain(*groups):
            own = functools.partial(_part, n=site.cell, count=count)
            coded, ids, rows = jax.tree.map(own, patch.changes[site.leaf])
            used = ids < site.rows.count
            yield site, RowChanges(ids[used], rows[used], np.arange(site.rows.count), coded)


def _exact_rows(patch: Patch, p: int, values: list[Any]) -> Iterator[tuple[Site, RowChanges]]:
    """The chosen blocks, without those that `values` already has."""
    cells, packed = patch.block_map.pools[p].cells, patch.packed[p]
    for cell, groups in enumerate(_sites(patch.block_map, p)):
        chosen = _part(packed.chosen, cell * cells.num_outer // cells.count, cells.num_outer)
        data = _part(packed.rows, cell, cells.count).view(np.uint8)
        for sites in groups:
            ids, members = np.flatnonzero(chosen[sites[0].span]), [site.member for site in sites]
            width = 4 * row_size(members)
            rows, data = np.split(data, [len(ids) * width])
            for site, new in zip(sites, split_rows(rows.reshape(-1, width), members), strict=True):
                old = site.cut(_on_host(values[site.leaf])[tuple(slice(*x) for x in site.box)])
                digests, every = Digests(site.rows.count), slice(0, site.rows.count)
                digests.remember(old, every)
                yield site, digests.changed(every, RowChanges(ids, new))


def _size_of_difference(old: np.ndarray, new: np.ndarray) -> int:
    differ, size = Differ(old.nbytes, old.dtype), 0
    for piece in differ.rows.pieces:
        differ.remember(as_bytes(old), piece)
        size += sum(map(len, differ.rows.pack(piece, differ.changes(as_bytes(new), piece))))
    return size


def _on_host(x: Any) -> np.ndarray:
    return np.asarray(key_data(x) if isinstance(x, jax.Array) else x)


def _part(x: Any, n: int, count: int) -> np.ndarray:
    """The `n`-th of the `count` equal parts of `x`."""
    return np.split(np.asarray(x), count)[n]
