"""A policy: the walk over a state's groups that turns it into a patch."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from perturbax.checkpoint import _choose, _coding, _copying
from perturbax.checkpoint._patch import Packed, Patch, fetch
from perturbax.checkpoint._shards import zeros
from perturbax.checkpoint.block_map import BlockMap, Pool, Settings, check_state, map_blocks
from perturbax.layout.leaves import PyTree, copy, move

_References = dict[int, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PolicyState:
    """What a policy remembers between patches. Its fields are private."""

    block_map: BlockMap = dataclasses.field(metadata={"static": True}, repr=False)
    references: _References  # By the leaf's index: its saved blocks, or their projections.
    cursors: tuple[jax.Array, ...]  # For each pool: the turn of round robin, the draw of random.


@dataclasses.dataclass(frozen=True)
class Policy:
    """A pure `init` and `update` pair, made by `delta`, `lossless`, `priority` or a baseline."""

    _settings: Settings

    def init(self, state: PyTree, *, shardings: PyTree = None) -> PolicyState:
        """Start a chain of patches, and return the carry for the first `update`.

        Args:
            state: The state that the first patch will build on.
            shardings: The state's shardings, as a prefix of its tree. They are needed only under
                `jit` on a mesh with auto axes, where the state's own cannot be seen.
        """
        settings, values = self._settings, jax.tree.leaves(state)
        block_map, references = map_blocks(settings, state, shardings), {}
        for group in (group for pool in block_map.pools for group in pool.groups):
            for m, i in enumerate(settings.remembered(group)):
                run = _copying.rememberer(group.blocks.only(m), group.chunk, settings.projects_by)
                references[i] = self._park(run(fetch(block_map, [i], values)))
        cursors = tuple(zeros(pool.cells, 1, np.int32, True) for pool in block_map.pools)
        return PolicyState(block_map, references, cursors)

    def update(
        self, carry: PolicyState, state: PyTree, *, donate: bool = False
    ) -> tuple[PolicyState, Patch]:
        """Return the next carry, and a patch that moves the running checkpoint towards `state`.

        Args:
            carry: What `init` or the previous `update` returned.
            state: The current state, with the structure, shapes and dtypes that `init` was given.
            donate: Let an eager call reuse the memory of `carry`, which must not be used again.
        """
        carry, patch = self._update_blocks(carry, state, donate)
        values = jax.tree.leaves(state)
        return carry, dataclasses.replace(
            patch, whole=tuple(copy(values[i]) for i in carry.block_map.whole)
        )

    def _update_blocks(
        self, carry: PolicyState, state: PyTree, donate: bool
    ) -> tuple[PolicyState, Patch]:
        block_map, references = carry.block_map, dict(carry.references)
        values = check_state(block_map, state)
        choices, cursors = self._select(carry, values)
        packed, changes = [], {}
        for pool, chosen in zip(block_map.pools, choices, strict=True):
            if block_map.bits:
                changes |= self._code(block_map, pool, values, chosen, references, donate)
            else:
                packed.append(self._pack(block_map, pool, values, chosen, references, donate))
        patch = Patch(block_map, tuple(packed), changes, ())
        return PolicyState(block_map, references, tuple(cursors)), patch

    def _code(
        self,
        block_map: BlockMap,
        pool: Pool,
        values: list[Any],
        chosen: jax.Array | None,
        references: _References,
        donate: bool,
    ) -> dict[int, _coding.Change]:
        """The change of each of a pool's leaves. It renews their `references`."""
        changes = {}
        for group, first in pool.walk():
            for m, i in enumerate(group.leaves):
                run = _coding.coder(group.blocks.only(m), block_map.bits, donate)
                old = self._unpark(references[i])
                new, changes[i] = run(fetch(block_map, [i], values), old, chosen, np.int32(first))
                self._renew(references, i, new, donate)
        return changes

    def _pack(
        self,
        block_map: BlockMap,
        pool: Pool,
        values: list[Any],
        chosen: jax.Array,
        references: _References,
        donate: bool,
    ) -> Packed:
        """The chosen blocks of a pool. It renews their `references`."""
        rows = zeros(pool.cells, pool.capacity, np.uint32, False)
        used = zeros(pool.cells, 1, np.int32, False)
        for group, first in pool.walk():
            run = _copying.packer(group.blocks, group.batch, self._settings.projects_by, donate)
            remembered = self._settings.remembered(group)
            olds = tuple(self._unpark(references[i]) for i in remembered)
            arrays = fetch(block_map, group.leaves, values)
            news, rows, used = run(arrays, olds, rows, used, chosen, np.int32(first))
            for i, new in zip(remembered, news, strict=True):
                self._renew(references, i, new, donate)
        return Packed(chosen, rows, used)

    def _select(self, carry: PolicyState, values: list[Any]) -> tuple[Any, Any]:
        settings, pools = self._settings, carry.block_map.pools
        if settings.order == "all" or not pools:
            return [None] * len(pools), carry.cursors
        surveys = [self._survey(carry, pool, values) for pool in pools]
        cells, rankings = tuple(x.cells for x in pools), tuple(x.ranking for x in pools)
        if settings.is_ranked:
            k = settings.fraction if settings.scope == "global" else None
            return _choose.rank(cells, rankings, k, surveys), carry.cursors
        picks = [
            _choose.next_turn(*pair, settings.draws_by, *rest, 0)
            for pair, *rest in zip(
                zip(cells, rankings, strict=True), surveys, carry.cursors, strict=True
            )
        ]
        return [chosen for chosen, _ in picks], [cursor for _, cursor in picks]

    def _survey(self, carry: PolicyState, pool: Pool, values: list[Any]) -> _choose.Survey:
        settings, block_map, ranking = self._settings, carry.block_map, pool.ranking
        survey = _choose.Survey(
            *(zeros(pool.cells, ranking.count, np.float32, True) for _ in "xyz")
        )
        for group, first in pool.walk():
            i, signed = group.leaves[0], ranking.needs_signs(first)
            if not (settings.is_ranked or signed):
                continue
            how = settings.distance, block_map.leaves[i].path if settings.distance else "", signed
            run = _copying.surveyor(group.blocks.only(0), group.chunk, settings.projects_by, *how)
            old = self._unpark(carry.references[i]) if settings.is_ranked else None
            survey = run(fetch(block_map, [i], values), old, survey, np.int32(first))
            if settings.offload:  # As in `_park`.
                jax.block_until_ready(survey)
        return survey

    def _renew(self, references: _References, i: int, new: jax.Array, donate: bool) -> None:
        old, references[i] = references[i], self._park(new)
        if donate and self._settings.offload and not isinstance(old, Tracer):
            old.delete()

    def _park(self, reference: jax.Array) -> jax.Array:
        if not self._settings.offload:
            return reference
        # Without the wait, eager calls would run ahead and bring every leaf to the device.
        return jax.block_until_ready(move(reference, to_host=True))

    def _unpark(self, reference: jax.Array) -> jax.Array:
        return move(reference, to_host=False) if self._settings.offload else reference


def settings_of(policy: Policy) -> Settings:
    """The arguments that `policy` was made with."""
    return policy._settings


def update_blocks(
    policy: Policy, carry: PolicyState, state: PyTree, *, donate: bool
) -> tuple[PolicyState, Patch]:
    """`policy.update`, without copying the whole leaves, for a caller that has them already."""
    return policy._update_blocks(carry, state, donate)
