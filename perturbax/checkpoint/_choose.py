"""Choose the blocks of a patch. Arrays are `[num_outer * count]`, one for each pool."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from perturbax.counts import share
from perturbax.errors import InputError
from perturbax.layout.blocks import Cells


class Survey(NamedTuple):
    """What is known of each leader's block. Those of the parts of a block add up."""

    score: jax.Array  # Its distance from its saved value.
    negative: jax.Array  # Above 0 if it has a negative value,
    positive: jax.Array  # and a positive one. Both are left at 0 where no `Kin` needs them.


class Kin(NamedTuple):
    """A family's `size` groups of `width` blocks each, which follow each other from `first` on.

    Blocks at the same place in them are chosen together, if one may be the other's divisor.
    """

    first: int
    size: int
    width: int
    is_certain: bool


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The blocks of one cell of a pool, of which a patch takes `quota`."""

    count: int
    quota: int
    kin: tuple[Kin, ...]

    @property
    def most_chosen(self) -> int:
        """The blocks at the ends of a choice may bring their kin along."""
        return self.quota + 2 * max((kin.size - 1 for kin in self.kin), default=0)

    def needs_signs(self, block: int) -> bool:
        """Whether the survey must say if this block has negative and positive values."""
        spans = ((x.first, x.first + x.size * x.width) for x in self.kin if not x.is_certain)
        return any(start <= block < stop for start, stop in spans)

    def tie(self, survey: Survey, *, has_scores: bool) -> jax.Array:
        """Which blocks go with the others at their place."""

        def find(kin: Kin, score: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
            if kin.is_certain:
                return jnp.ones(score.shape, bool)
            # A block that was and is all zeros is nobody's partner.
            matters = (score != 0) | (negative + positive > 0) | (not has_scores)
            return matters & jnp.any(matters & (negative == 0), axis=0, keepdims=True)

        return self._per_kin(find, jnp.zeros(self.count, bool), *survey)

    def level(self, scores: jax.Array, tied: jax.Array, *, by_first: bool) -> jax.Array:
        """`scores`, with tied blocks at the highest of theirs, or at the first."""

        def find(_: Kin, scores: jax.Array, tied: jax.Array) -> jax.Array:
            top = jnp.max(scores, axis=0, where=tied, initial=-jnp.inf, keepdims=True)
            return jnp.where(tied, scores[:1] if by_first else top, scores)

        return self._per_kin(find, scores, scores, tied)

    def turns(self) -> jax.Array:
        """Each block's turn. Kin are neighbours, so a run of turns breaks ties only at its ends."""

        def find(kin: Kin, numbers: jax.Array) -> jax.Array:
            group, place = (lax.broadcasted_iota(jnp.int32, numbers.shape, n) for n in (0, 1))
            return kin.first + place * kin.size + group

        numbers = jnp.arange(self.count, dtype=jnp.int32)
        return self._per_kin(find, numbers, numbers)

    def count_up(self, mask: jax.Array) -> jax.Array:
        """For each block, how many are set up to its turn."""

        def find(kin: Kin, mask: jax.Array, counts: jax.Array) -> jax.Array:
            within = jnp.cumsum(mask, axis=0, dtype=jnp.int32)
            earlier = jnp.cumsum(within[-1:], axis=1, dtype=jnp.int32) - within[-1:]
            return counts[0, 0] - within[0, 0] + earlier + within

        counts = jnp.cumsum(mask, dtype=jnp.int32)
        return self._per_kin(find, counts, mask, counts)

    def complete(self, mask: jax.Array, tied: jax.Array) -> jax.Array:
        """`mask` with no tie broken."""

        def find(_: Kin, mask: jax.Array, tied: jax.Array) -> jax.Array:
            return mask | (tied & jnp.any(mask & tied, axis=0, keepdims=True))

        return self._per_kin(find, mask, mask, tied)

    def _per_kin(
        self, find: Callable[..., jax.Array], rest: jax.Array, *xs: jax.Array
    ) -> jax.Array:
        for kin in self.kin:
            span = slice(kin.first, kin.first + kin.size * kin.width)
            found = find(kin, *(x[span].reshape(kin.size, kin.width) for x in xs))
            rest = lax.dynamic_update_slice_in_dim(rest, found.reshape(-1), kin.first, 0)
        return rest


def rank(
    cells: tuple[Cells, ...],
    rankings: tuple[Ranking, ...],
    overall: float | None,
    surveys: list[Survey],
) -> list[jax.Array]:
    """The highest blocks of each pool: each cell's quota, or an `overall` share of all blocks."""
    if overall is None:
        each = zip(cells, rankings, surveys, strict=True)
        return [_highest((c,), (r,), None, [survey])[0] for c, r, survey in each]
    total = sum(r.count * c.num_outer for c, r in zip(cells, rankings, strict=True))
    return _highest(cells, rankings, share(overall, total), surveys)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _highest(
    cells: tuple[Cells, ...], rankings: tuple[Ranking, ...], k: int | None, surveys: list[Survey]
) -> list[jax.Array]:
    """The top `k` of all cells of these pools, or else the quota of each cell of one pool.

    Only counts pass between devices.
    """
    meshes = {each.mesh: each for each in cells if each.mesh is not None}
    if len(meshes) > 1:
        raise InputError("scope='global' needs the state on one mesh. Use scope='device'.")

    def body(surveys: list[Survey]) -> list[jax.Array]:
        pairs = list(zip(rankings, surveys, strict=True))
        tied = [ranking.tie(survey, has_scores=True) for ranking, survey in pairs]
        scores = [
            r.level(s.score, t, by_first=False) for (r, s), t in zip(pairs, tied, strict=True)
        ]
        masks = _top_k(
            k or rankings[0].quota, rankings, scores, [x.outer if k else () for x in cells]
        )
        return [r.complete(*rest) for r, *rest in zip(rankings, masks, tied, strict=True)]

    specs = [jax.P(each.outer or None) for each in cells]
    return next(iter(meshes.values()), cells[0]).map(body, (specs,), specs)(surveys)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def next_turn(
    cells: Cells, ranking: Ranking, seed: int | None, survey: Survey, cursor: jax.Array, outer: int
) -> tuple[jax.Array, jax.Array]:
    """The quota of blocks from `cursor` on, or drawn with `seed`; and the next cursor.

    `outer` says which cell to draw for, if `cells` has no mesh to say so.
    """
    count, k = ranking.count, ranking.quota

    def body(survey: Survey, cursor: jax.Array, outer: jax.Array) -> tuple[jax.Array, jax.Array]:
        tied = ranking.tie(survey, has_scores=False)
        if seed is None:
            mask = (ranking.turns() - cursor) % count < k
            return ranking.complete(mask, tied), (cursor + k) % count
        key = jax.random.fold_in(jax.random.key(seed), cursor[0])
        key = jax.random.fold_in(key, lax.axis_index(cells.outer) if cells.outer else outer)
        scores = ranking.level(jax.random.uniform(key, (count,), jnp.float32), tied, by_first=True)
        return ranking.complete(_top_k(k, [ranking], [scores], [()])[0], tied), cursor + 1

    spec = jax.P(cells.outer or None)
    return cells.map(body, (spec, spec, jax.P()), (spec, spec))(survey, cursor, outer)


def _top_k(
    k: int,
    rankings: Sequence[Ranking],
    scores: Sequence[jax.Array],
    axes: Sequence[tuple[str, ...]],
) -> list[jax.Array]:
    """Masks of the `k` highest scores, with each array spread over its `axes`.

    It finds the k-th highest a bit at a time. That takes linear time, where `lax.top_k` sorts
    and would need all scores on one device. Equal scores go by turn.
    """
    ranks = [_sortable(x) for x in scores]

    def total(masks: Sequence[jax.Array]) -> jax.Array:
        counts = (jnp.sum(mask, dtype=jnp.int32) for mask in masks)
        return functools.reduce(jnp.add, map(lax.psum, counts, axes))

    def next_bit(_: int, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        threshold, bit = found
        enough = total([x >= threshold | bit for x in ranks]) >= k
        return jnp.where(enough, threshold | bit, threshold), bit >> 1

    threshold, _ = lax.fori_loop(0, 32, next_bit, (jnp.uint32(0), jnp.uint32(2**31)))
    room = k - total([x > threshold for x in ranks])
    masks = []
    for x, ranking, over in zip(ranks, rankings, axes, strict=True):
        place = ranking.count_up(x == threshold)
        num_equal = place[-1]
        if over:
            counts = lax.all_gather(num_equal, over)
            earlier = jnp.arange(len(counts), dtype=jnp.int32) < lax.axis_index(over)
            place += jnp.sum(counts, where=earlier, dtype=jnp.int32)
            num_equal = jnp.sum(counts, dtype=jnp.int32)
        masks.append((x > threshold) | ((x == threshold) & (place <= room)))
        room -= num_equal
    return masks


def _sortable(scores: jax.Array) -> jax.Array:
    """Unsigned integers in the order of `scores`, with NaN last."""
    bits = lax.bitcast_convert_type(jnp.where(jnp.isnan(scores), -jnp.inf, scores), jnp.uint32)
    return jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(2**31))
