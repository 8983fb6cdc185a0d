"""A policy that works on shards in host memory, and whose references never leave the host.

It makes the patches that `Policy.update` makes on devices. Blocks of all leaves are laid end to
end, so it needs one program on the host's CPU for each block width and type, whatever the shapes.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from perturbax.checkpoint import _choose, quantise
from perturbax.checkpoint._distance import project, signs, squared_distance
from perturbax.checkpoint.batches import (
    Job,
    RunJobs,
    Task,
    batch_jobs,
    batch_length,
    jit_for_host,
    on_host,
)
from perturbax.checkpoint.block_map import BlockMap, Distance, Settings
from perturbax.checkpoint.runs import RowChanges, piece_length, spans
from perturbax.checkpoint.sites import Site, sites_of
from perturbax.layout.blocks import Cells
from perturbax.layout.boxes import Box, allocate

Read = Callable[[int, Box], np.ndarray]  # The values of a box of the leaf with this index.
# Takes the changes to one of a site's `rows.pieces`, numbered from its start, on any thread.
Keep = Callable[[Site, slice, RowChanges], None]
_Place = tuple[int, int]  # A pool and one of its cells, or of its outers.
_BySite = dict[tuple[int, int], np.ndarray]  # By the site's key.
_ONE_CELL = Cells(None, (), (), ())
_SAMPLE = 16  # Rows of a site, which show whether most of them have moved.


class HostPolicy:
    """One chain of patches of some `cells` of each pool.

    Where blocks are ranked, those cells must include all that share a ranking.
    """

    def __init__(
        self, settings: Settings, block_map: BlockMap, cells: Sequence[Sequence[int]], run: RunJobs
    ) -> None:
        self._settings, self._map, self._run = settings, block_map, run
        self._places = [(p, cell) for p, some in enumerate(cells) for cell in some]
        pools = [[(x.leaves, x.blocks) for x in pool.groups] for pool in block_map.pools]
        groups = [x for p, c in self._places for x in sites_of(pools[p], p, c, settings.bits)]
        self._sites, self._leaders = [x for xs in groups for x in xs], [xs[0] for xs in groups]
        self._references: _BySite = {}
        self._cursors: dict[_Place, Any] = {}

    def start(self, read: Read) -> None:
        """Begin a chain at this state."""
        settings, self._cursors = self._settings, {}
        if settings.order == "projection":
            self._references = self._project(read)
        elif settings.bits or settings.is_ranked:
            self._run(self._remember(read, self._sites if settings.bits else self._leaders))

    def update(self, read: Read, keep: Keep) -> None:
        """Make the patch towards this state. `keep` may not hear of an unchanged piece."""
        projections = self._project(read) if self._settings.order == "projection" else {}
        chosen = self._select(read, projections)
        coded = [site for site in self._sites if site.rows.is_coded]
        masks = {x.key: _chosen_rows(x, chosen[x.pool, x.cell]) for x in self._sites if chosen}
        if not chosen:
            self._run(self._find_moved(read, coded, masks))
        self._run(self._copy(read, masks, projections, keep))
        self._run(self._quantise(read, coded, masks, keep))

    def _remember(self, read: Read, sites: Iterable[Site]) -> Iterator[Job]:
        for site in sites:
            rows = site.cut(read(site.leaf, site.box))
            if site.key not in self._references:
                self._references[site.key] = allocate(rows.shape, rows.dtype)
            for piece in site.rows.pieces:
                yield functools.partial(np.copyto, self._references[site.key][piece], rows[piece])

    def _find_moved(self, read: Read, sites: list[Site], masks: _BySite) -> Iterator[Job]:
        """Jobs that set `masks` to the rows that differ; to all, if most of a sample do."""

        def compare(new: np.ndarray, old: np.ndarray, mask: np.ndarray) -> None:
            np.any(new != old, axis=1, out=mask)

        for site in sites:
            both = site.cut(read(site.leaf, site.box)), self._references[site.key]
            new, old = (x.view(f"u{x.itemsize}") for x in both)
            masks[site.key] = mask = np.ones(len(new), bool)
            sample = slice(0, None, len(new) // _SAMPLE + 1)
            if 2 * np.count_nonzero((new[sample] != old[sample]).any(axis=1)) <= len(new[sample]):
                for piece in site.rows.pieces:
                    yield functools.partial(compare, new[piece], old[piece], mask[piece])

    def _copy(self, read: Read, masks: _BySite, projections: _BySite, keep: Keep) -> Iterator[Job]:
        """Jobs for the sites that are not coded, whose chosen rows go into the patch exactly."""

        def copy(site: Site, piece: slice, new: np.ndarray) -> None:
            ids = masks[site.key][piece].nonzero()[0]
            if not len(ids):
                return
            rows = new[piece][ids]
            if site.key in self._references:
                saved = projections[site.key][piece][ids] if projections else rows
                self._references[site.key][piece][ids] = saved
            keep(site, piece, RowChanges(ids, rows))

        for site in self._sites:
            if not site.rows.is_coded:
                new = site.cut(read(site.leaf, site.box))
                yield from (functools.partial(copy, site, x, new) for x in site.rows.pieces)

    def _quantise(self, read: Read, sites: list[Site], masks: _BySite, keep: Keep) -> Iterator[Job]:
        def finish(
            site: Site, piece: slice, ids: np.ndarray, new: np.ndarray, *outputs: np.ndarray
        ) -> None:
            *coded, missed, decoded = outputs
            old, exact = self._references[site.key][piece], missed.nonzero()[0]
            old[slice(None) if len(ids) == len(old) else ids] = decoded
            old[ids[exact]] = rows = new[exact]
            keep(site, piece, RowChanges(ids[exact], rows, ids, quantise.Coded(*coded)))

        def tasks(site: Site) -> Iterator[Task]:
            both = site.cut(read(site.leaf, site.box)), self._references[site.key]
            for piece in site.rows.pieces:
                mask = masks[site.key][piece]
                if len(ids := mask.nonzero()[0]):
                    new, old = (x[piece] if len(ids) == len(mask) else x[piece][ids] for x in both)
                    yield Task([new, old], functools.partial(finish, site, piece, ids, new))

        program = lambda _: _coder(self._settings.bits)  # noqa: E731
        return _jobs(sites, program, lambda site: (site.rows.count, site.rows.width), tasks)

    def _project(self, read: Read) -> _BySite:
        seed, found = self._settings.seed, {}

        def tasks(site: Site) -> Iterator[Task]:
            blocks = site.blocks(read(site.leaf, site.box))
            row = _projected(blocks.shape[1], blocks.dtype, seed)
            found[site.key] = np.empty((len(blocks), row.shape[1]), row.dtype)
            return _filling([blocks], [found[site.key]])

        self._run(_jobs(self._leaders, lambda _: _projector(seed), _blocks_shape, tasks))
        return found

    def _survey(self, read: Read, projections: _BySite) -> dict[_Place, np.ndarray]:
        """The fields of a `Survey` as rows, by pool and cell."""
        pools, distance = self._map.pools, self._settings.distance
        found = {x: np.zeros((3, pools[x[0]].ranking.count), np.float32) for x in self._places}

        def score(site: Site) -> Iterator[Task]:
            old = self._references[site.key]
            old = quantise.unfold(old, site.member.width) if site.is_folded else old
            new = projections[site.key] if projections else site.blocks(read(site.leaf, site.box))
            return _filling([new, old], [found[site.pool, site.cell][0, site.span]])

        def scored_shape(site: Site) -> tuple[int, ...]:
            return projections[site.key].shape if projections else _blocks_shape(site)

        def look(site: Site) -> Iterator[Task]:
            blocks = site.blocks(read(site.leaf, site.box))
            return _filling([blocks], list(found[site.pool, site.cell][1:, site.span]))

        def scorer(site: Site) -> Callable[..., Any]:
            return _scorer(distance, self._map.leaves[site.leaf].path if distance else "")

        signed = [x for x in self._leaders if pools[x.pool].ranking.needs_signs(x.span.start)]
        if self._settings.is_ranked:
            self._run(_jobs(self._leaders, scorer, scored_shape, score))
        self._run(_jobs(signed, lambda _: _signs, _blocks_shape, look))
        return found

    def _select(self, read: Read, projections: _BySite) -> dict[_Place, np.ndarray]:
        """The blocks of each pool and cell that go into the patch; nothing, if all do."""
        settings, pools = self._settings, self._map.pools
        if settings.order == "all" or not self._places:
            return {}
        # Cells that hold parts of the same blocks make one choice, by the sum of their surveys.
        outers = {
            (p, cell): (p, cell * pools[p].cells.num_outer // pools[p].cells.count)
            for p, cell in self._places
        }
        totals: dict[_Place, Any] = collections.defaultdict(int)
        for place, fields in self._survey(read, projections).items():
            totals[outers[place]] += fields
        surveys = [_choose.Survey(*fields) for fields in totals.values()]
        rankings, masks = tuple(pools[p].ranking for p, _ in totals), []
        with on_host():
            if settings.is_ranked:
                overall = settings.fraction if settings.scope == "global" else None
                masks = _choose.rank((_ONE_CELL,) * len(totals), rankings, overall, surveys)
            else:
                for place, ranking, survey in zip(totals, rankings, surveys, strict=True):
                    cursor = self._cursors.get(place, np.zeros(1, np.int32))
                    arguments = _ONE_CELL, ranking, settings.draws_by, survey, cursor, place[1]
                    mask, self._cursors[place] = map(np.asarray, _choose.next_turn(*arguments))
                    masks.append(mask)
        by_outer = dict(zip(totals, map(np.asarray, masks), strict=True))
        return {place: by_outer[outer] for place, outer in outers.items()}


def _jobs(
    sites: Iterable[Site],
    program: Callable[[Site], Callable[..., Any]],
    shape: Callable[[Site], tuple[int, ...]],
    tasks: Callable[[Site], Iterable[Task]],
) -> Iterator[Job]:
    """Jobs for each site's tasks, whose inputs are pieces of arrays of this `shape`.

    Sites whose program, width and type agree share batches.
    """
    alike = collections.defaultdict(list)
    for site in sites:
        alike[program(site), shape(site)[1], site.member.dtype].append(site)
    for (run, width, _), some in alike.items():
        length = batch_length(sum(shape(site)[0] for site in some), width)
        yield from batch_jobs(run, (task for site in some for task in tasks(site)), length)


def _filling(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Iterator[Task]:
    """Tasks that put a program's results for `inputs` into `outputs`."""

    def fill(piece: slice, *results: np.ndarray) -> None:
        for out, result in zip(outputs, results, strict=True):
            out[piece] = result

    count, width = inputs[0].shape
    for piece in spans(count, piece_length(width)):
        yield Task([x[piece] for x in inputs], functools.partial(fill, piece))


def _blocks_shape(site: Site) -> tuple[int, int]:
    return site.span.stop - site.span.start, site.member.width


def _chosen_rows(site: Site, chosen: np.ndarray) -> np.ndarray:
    """A mask of the rows of a site's chosen blocks."""
    mask = chosen[site.span]
    return mask.repeat(site.rows.count // len(mask))


@functools.cache
def _coder(bits: int) -> Callable[..., Any]:
    def code(new: jax.Array, old: jax.Array) -> tuple[jax.Array, ...]:
        coded, missed = quantise.encode(new, old, bits)
        return *coded, missed, quantise.decode(coded, old)

    return jit_for_host(code)


_signs = jax.jit(signs)


@functools.lru_cache(maxsize=256)
def _projector(seed: int) -> Callable[..., Any]:
    return jit_for_host(lambda blocks: [project(blocks, seed)])


@functools.lru_cache(maxsize=4096)
def _projected(width: int, dtype: np.dtype, seed: int) -> jax.ShapeDtypeStruct:
    with on_host([dtype]):
        return jax.eval_shape(_projector(seed), jax.ShapeDtypeStruct((1, width), dtype))[0]


@functools.lru_cache(maxsize=4096)
def _scorer(distance: Distance | None, path: str) -> Callable[..., Any]:
    measure = functools.partial(distance, path) if distance else squared_distance
    return jit_for_host(lambda new, old: [measure(new, old)])
