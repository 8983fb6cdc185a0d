"""A policy that works on shards in host memory, and whose references never leave the host.

It makes the patches that `Policy.update` makes on devices. Blocks of all leaves are laid end to
end, so it needs one program on the host's CPU for each block width and type, whatever the shapes.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from perturbax.checkpoint import _choose, quantise
from perturbax.checkpoint._distance import project, signs, squared_distance
from perturbax.checkpoint._numbers import Numbers
from perturbax.checkpoint.batches import Task, Values, on_host, run_in_batches
from perturbax.checkpoint.block_map import BlockMap, Distance, Settings
from perturbax.checkpoint.runs import RowChanges
from perturbax.checkpoint.sites import Site, sites_of
from perturbax.layout.blocks import Cells
from perturbax.layout.boxes import Box, allocate

Read = Callable[[int, Box], np.ndarray]  # The values of a box of the leaf with this index.
_Place = tuple[int, int]  # A pool and one of its cells, or of its outers.
_ONE_CELL = Cells(None, (), (), ())


class HostPolicy:
    """One chain of patches of some `cells` of each pool.

    Where blocks are ranked, those cells must include all that share a ranking.
    """

    def __init__(
        self, settings: Settings, block_map: BlockMap, cells: Sequence[Sequence[int]]
    ) -> None:
        self._settings, self._map = settings, block_map
        self._places = [(p, cell) for p, some in enumerate(cells) for cell in some]
        pools = [[(x.leaves, x.blocks) for x in pool.groups] for pool in block_map.pools]
        groups = [x for p, c in self._places for x in sites_of(pools[p], p, c, settings.bits)]
        self._sites, self._leaders = [x for xs in groups for x in xs], [xs[0] for xs in groups]
        self._references: dict[tuple[int, int], np.ndarray] = {}  # By the site's key.
        self._cursors: dict[_Place, Any] = {}

    def start(self, read: Read) -> None:
        """Begin a chain at this state."""
        settings, self._cursors = self._settings, {}
        if settings.order == "projection":
            self._references = self._project(read)
        elif settings.bits or settings.is_ranked:
            for site in self._sites if settings.bits else self._leaders:
                rows = site.cut(read(site.leaf, site.box))
                if site.key not in self._references:
                    self._references[site.key] = allocate(rows.shape, rows.dtype)
                self._references[site.key][:] = rows

    def update(self, read: Read) -> Iterator[tuple[Site, RowChanges]]:
        """The patch towards this state, site by site, in any order."""
        projections = self._project(read) if self._settings.order == "projection" else {}
        chosen, coded = self._select(read, projections), []
        for site in self._sites:
            if site.rows.is_coded:
                coded.append(site)
                continue
            ids = _row_ids(site, chosen[site.pool, site.cell])
            rows = site.cut(read(site.leaf, site.box))[ids]
            if site.key in self._references:
                self._references[site.key][ids] = (
                    projections[site.key][ids] if projections else rows
                )
            yield site, RowChanges(ids, rows)
        yield from self._quantise(read, coded, chosen)

    def _quantise(
        self, read: Read, sites: list[Site], chosen: dict[_Place, np.ndarray]
    ) -> Iterator[tuple[Site, RowChanges]]:
        def task(site: Site) -> Task:
            new, old = site.cut(read(site.leaf, site.box)), self._references[site.key]
            ids = _row_ids(site, chosen[site.pool, site.cell]) if chosen else _moved(site, new, old)
            count, ends = len(new if ids is None else ids), Numbers.of(new.dtype).int
            outputs = [np.empty((count, new.shape[1]), np.uint8)]
            outputs += [np.empty(count, dtype) for dtype in (np.uint16, ends, ends, bool)]
            saved = Values(old, ids)
            return Task([Values(new, ids), saved], [*map(Values, outputs), saved])

        for site, done in _run(sites, lambda _: _coder(self._settings.bits), task):
            (new, ids), (*coded, missed, old) = done.inputs[0], (x.array for x in done.outputs)
            ids = np.arange(len(new)) if ids is None else ids
            old[ids[missed]] = rows = new[ids[missed]]
            yield site, RowChanges(ids[missed], rows, ids, quantise.Coded(*coded))

    def _project(self, read: Read) -> dict[tuple[int, int], np.ndarray]:
        seed = self._settings.seed

        def task(site: Site) -> Task:
            blocks = site.blocks(read(site.leaf, site.box))
            row = _projected(blocks.shape[1], blocks.dtype, seed)
            return Task(
                [Values(blocks)], [Values(np.empty((len(blocks), row.shape[1]), row.dtype))]
            )

        found = _run(self._leaders, lambda _: _projector(seed), task)
        return {site.key: done.outputs[0].array for site, done in found}

    def _survey(
        self, read: Read, projections: dict[tuple[int, int], np.ndarray]
    ) -> dict[_Place, np.ndarray]:
        """The fields of a `Survey` as rows, by pool and cell."""
        pools, distance = self._map.pools, self._settings.distance
        found = {x: np.zeros((3, pools[x[0]].ranking.count), np.float32) for x in self._places}

        def score(site: Site) -> Task:
            old = self._references[site.key]
            old = quantise.unfold(old, site.member.width) if site.is_folded else old
            new = projections[site.key] if projections else site.blocks(read(site.leaf, site.box))
            out = found[site.pool, site.cell][0, site.span]
            return Task([Values(new), Values(old)], [Values(out)])

        def look(site: Site) -> Task:
            outputs = map(Values, found[site.pool, site.cell][1:, site.span])
            return Task([Values(site.blocks(read(site.leaf, site.box)))], list(outputs))

        def scorer(site: Site) -> Callable[..., Any]:
            return _scorer(distance, self._map.leaves[site.leaf].path if distance else "")

        signed = [x for x in self._leaders if pools[x.pool].ranking.needs_signs(x.span.start)]
        collections.deque(_run(self._leaders * self._settings.is_ranked, scorer, score), maxlen=0)
        collections.deque(_run(signed, lambda _: _signs, look), maxlen=0)
        return found

    def _select(
        self, read: Read, projections: dict[tuple[int, int], np.ndarray]
    ) -> dict[_Place, np.ndarray]:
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


def _run(
    sites: Iterable[Site],
    program: Callable[[Site], Callable[..., Any]],
    task: Callable[[Site], Task],
) -> Iterator[tuple[Site, Task]]:
    """Do each site's task. Sites whose program, width and type agree share batches."""
    alike = collections.defaultdict(list)
    for site in sites:
        alike[program(site), site.member.width, site.member.dtype].append(site)
    for (run, *_), some in alike.items():
        first = task(some[0])
        tasks, shape = itertools.chain([first], map(task, some[1:])), first.inputs[0].array.shape
        per_block = shape[0] // (some[0].span.stop - some[0].span.start)
        count = per_block * sum(site.span.stop - site.span.start for site in some)
        yield from zip(some, run_in_batches(run, tasks, count, shape[1]), strict=True)


def _row_ids(site: Site, chosen: np.ndarray) -> np.ndarray:
    """The rows of a site's chosen blocks."""
    mask = chosen[site.span]
    return mask.repeat(site.rows.count // len(mask)).nonzero()[0]


def _moved(site: Site, new: np.ndarray, old: np.ndarray) -> np.ndarray | None:
    """The rows that differ; or None, which is all, if a sample says that most do."""
    new, old = (x.view(f"u{x.itemsize}") for x in (new, old))
    if (new[::61] != old[::61]).any(axis=1).mean() > 0.5:
        return None
    return np.concatenate([(new[r] != old[r]).any(axis=1) for r in site.rows.runs]).nonzero()[0]


@functools.cache
def _coder(bits: int) -> Callable[..., Any]:
    def code(new: jax.Array, old: jax.Array) -> tuple[jax.Array, ...]:
        coded, missed = quantise.encode(new, old, bits)
        return *coded, missed, quantise.decode(coded, old)

    return jax.jit(code)


_signs = jax.jit(signs)


@functools.lru_cache(maxsize=256)
def _projector(seed: int) -> Callable[..., Any]:
    return jax.jit(lambda blocks: [project(blocks, seed)])


@functools.lru_cache(maxsize=4096)
def _projected(width: int, dtype: np.dtype, seed: int) -> jax.ShapeDtypeStruct:
    with on_host([dtype]):
        return jax.eval_shape(_projector(seed), jax.ShapeDtypeStruct((1, width), dtype))[0]


@functools.lru_cache(maxsize=4096)
def _scorer(distance: Distance | None, path: str) -> Callable[..., Any]:
    measure = functools.partial(distance, path) if distance else squared_distance
    return jax.jit(lambda new, old: [measure(new, old)])
