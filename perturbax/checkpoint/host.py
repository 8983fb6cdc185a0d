"""A policy that works on shards in host memory, and whose references never leave the host.

It makes the patches that `Policy.update` makes on devices. Blocks of all leaves are laid end to
end, so it needs one program on the host's CPU for each block width and type, whatever the shapes.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from perturbax.checkpoint import _choose
from perturbax.checkpoint._distance import project, squared_distance
from perturbax.checkpoint._kernels import Chunk
from perturbax.checkpoint._lanes import kind
from perturbax.checkpoint.batches import Task, Values, on_host, run_in_batches
from perturbax.checkpoint.block_map import BlockMap, Distance, Group, Settings, share
from perturbax.checkpoint.codec import Codec
from perturbax.layout.blocks import Cells
from perturbax.layout.boxes import Box

Read = Callable[[int, Box], np.ndarray]  # The values of a box of the leaf with this index.
_ONE_CELL = Cells(None, (), (), ())


class CellPatch(NamedTuple):
    """One cell's part of a patch."""

    chosen: np.ndarray | None  # A flag for each of the pool's blocks; None if all always are.
    rows: Sequence[np.ndarray]  # Those of the chosen blocks, in order.


@dataclasses.dataclass
class _Part:
    """One cell of one group."""

    group: Group
    boxes: list[Box]  # Of each member.
    place: tuple[int, int]  # Its pool and cell.
    span: slice  # Its blocks among the pool's.
    references: list[np.ndarray] = dataclasses.field(default_factory=list)

    def blocks(self, read: Read, count: int | None = None) -> list[np.ndarray]:
        """The first `count` members, each with a block in each row."""
        blocks = self.group.blocks
        triples = zip(self.group.leaves[:count], blocks.members, self.boxes, strict=False)
        return [member.cut(read(i, box), blocks.count) for i, member, box in triples]


class HostPolicy:
    """One chain of patches of some `cells` of each pool.

    Where blocks are ranked, those cells must include all that share a ranking.
    """

    def __init__(
        self, settings: Settings, block_map: BlockMap, cells: Sequence[Sequence[int]]
    ) -> None:
        self._settings, self._map = settings, block_map
        self._cursors = [np.zeros(1, np.int32) for _ in block_map.pools]
        self._cells = [(p, cell) for p, some in enumerate(cells) for cell in some]
        self._parts = [
            _Part(group, _boxes(group.codec, cell), (p, cell), slice(first, first + count))
            for p, cell in self._cells
            for group, first in block_map.pools[p].walk()
            for count in [group.blocks.count]
        ]

    def boxes(self) -> Iterator[tuple[int, Box]]:
        """What `start` and `update` will read."""
        for part in self._parts:
            yield from zip(part.group.leaves, part.boxes, strict=True)

    def start(self, read: Read) -> None:
        """Begin a chain at this state."""
        self._cursors = [np.zeros(1, np.int32) for _ in self._cursors]
        if self._settings.order == "projection":
            for part, found in zip(self._parts, self._project(read), strict=True):
                part.references = [found]
        elif self._settings.bits or self._settings.order == "copy":
            for part in self._parts:
                blocks = part.blocks(read, None if self._settings.bits else 1)
                part.references = part.references or list(map(np.empty_like, blocks))
                collections.deque(map(np.copyto, part.references, blocks), maxlen=0)

    def update(self, read: Read) -> dict[tuple[int, int], CellPatch]:
        """The patch towards this state, by pool and cell."""
        projections = self._project(read) if self._settings.order == "projection" else []
        chosen = self._choose(read, projections)
        picks = [
            None if chosen is None else chosen[p.place][p.span].nonzero()[0] for p in self._parts
        ]
        rows = (self._quantise if self._settings.bits else self._copy)(read, picks)
        for part, ids, found in zip(self._parts, picks, projections, strict=False):
            part.references[0][ids] = found[ids]
        patch = {place: CellPatch(chosen[place] if chosen else None, []) for place in self._cells}
        for part, some in zip(self._parts, rows, strict=True):
            patch[part.place].rows.append(some)  # type: ignore
        return patch

    def _quantise(self, read: Read, picks: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        rows = [
            np.empty(
                (p.group.blocks.count if ids is None else len(ids), p.group.codec.row_size), "u1"
            )
            for p, ids in zip(self._parts, picks, strict=True)
        ]

        def task(n: int, part: _Part) -> Task:
            saved = [Values(x, picks[n]) for x in part.references]
            new = [Values(x, picks[n]) for x in part.blocks(read)]
            return Task(new + saved, [Values(rows[n]), *saved])

        self._run(lambda part: _coder(_kind(part.group.codec)), task, members=None)
        return rows

    def _copy(self, read: Read, picks: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        """A row of exact blocks is each member's bytes, padded to whole words."""
        rows = []
        for part, ids in zip(self._parts, picks, strict=True):
            assert ids is not None
            out, offset = np.zeros((len(ids), 4 * part.group.codec.row_size), np.uint8), 0
            for m, blocks in enumerate(part.blocks(read) if len(ids) else ()):
                values, size = blocks[ids], blocks[0].nbytes
                out[:, offset : offset + size] = values.view(np.uint8)
                offset += size + -size % 4
                if m == 0 and self._settings.order == "copy":
                    part.references[0][ids] = values
            rows.append(out)
        return rows

    def _project(self, read: Read) -> list[np.ndarray]:
        seed = self._settings.seed
        found: list[np.ndarray] = [np.empty(0)] * len(self._parts)

        def task(n: int, part: _Part) -> Task:
            (blocks,) = part.blocks(read, 1)
            row = _projected(blocks.shape[1], blocks.dtype, seed)
            found[n] = np.empty((len(blocks), row.shape[1]), row.dtype)
            return Task([Values(blocks)], [Values(found[n])])

        self._run(lambda _: _projector(seed), task, members=1)
        return found

    def _score(
        self, read: Read, projections: list[np.ndarray]
    ) -> dict[tuple[int, int], np.ndarray]:
        """Each block's distance from its reference, by pool and cell."""
        pools, distance = self._map.pools, self._settings.distance
        scores = {place: np.empty(pools[place[0]].count, np.float32) for place in self._cells}

        def task(n: int, part: _Part) -> Task:
            new = projections[n] if projections else part.blocks(read, 1)[0]
            out = Values(scores[part.place][part.span])
            return Task([Values(new), Values(part.references[0])], [out])

        def program(part: _Part) -> Callable[..., Any]:
            return _scorer(
                distance, self._map.leaves[part.group.leaves[0]].path if distance else ""
            )

        self._run(program, task, members=1)
        return scores

    def _choose(
        self, read: Read, projections: list[np.ndarray]
    ) -> dict[tuple[int, int], np.ndarray] | None:
        """The blocks of each pool and cell that go into the patch; None if all do."""
        settings, pools = self._settings, self._map.pools
        if settings.order == "all" or not self._cells:
            return None
        # Cells that hold parts of the same blocks make one choice, by the sum of their scores.
        ranking = {
            (p, cell): (p, cell * pools[p].cells.num_outer // pools[p].cells.count)
            for p, cell in self._cells
        }
        if settings.order in ("round_robin", "random"):
            masks = self._take_turns(dict.fromkeys(ranking.values()))
        else:
            totals: dict[tuple[int, int], Any] = collections.defaultdict(int)
            for place, scores in self._score(read, projections).items():
                totals[ranking[place]] += scores
            masks = self._take_highest(totals)
        return {place: masks[key] for place, key in ranking.items()}

    def _take_turns(self, rankings: Iterable[tuple[int, int]]) -> dict[tuple[int, int], np.ndarray]:
        masks, cursors = {}, self._cursors.copy()
        with on_host():
            for p, outer in rankings:
                sizes = _ONE_CELL, self._map.pools[p].count, self._map.pools[p].quota
                if self._settings.order == "round_robin":
                    found = _choose.in_turn(*sizes, cursors[p])
                else:
                    found = _choose.at_random(*sizes, self._settings.seed, cursors[p], outer)
                masks[p, outer], self._cursors[p] = map(np.asarray, found)
        return masks

    def _take_highest(
        self, scores: dict[tuple[int, int], Any]
    ) -> dict[tuple[int, int], np.ndarray]:
        with on_host():
            if self._settings.scope == "device":
                return {
                    key: np.asarray(_choose.highest(_ONE_CELL, self._map.pools[key[0]].quota, x))
                    for key, x in scores.items()
                }
            every = np.concatenate(list(scores.values()))
            mask = _choose.highest(_ONE_CELL, share(self._settings.fraction, len(every)), every)
        ends = np.cumsum([len(x) for x in scores.values()])
        return dict(zip(scores, np.split(np.asarray(mask), ends[:-1]), strict=True))

    def _run(
        self,
        program: Callable[[_Part], Callable[..., Any]],
        task: Callable[[int, _Part], Task],
        members: int | None,
    ) -> None:
        """Run each part's task. Parts whose program and first `members` agree share batches."""
        lanes = collections.defaultdict(list)
        for n, part in enumerate(self._parts):
            rows = _kind(part.group.codec).blocks.members[:members]
            lanes[program(part), rows].append((n, part))
        for (run, rows), parts in lanes.items():
            count = sum(part.group.blocks.count for _, part in parts)
            tasks = (task(*pair) for pair in parts)
            run_in_batches(run, tasks, count, sum(member.width for member in rows))


def _boxes(codec: Codec, cell: int) -> list[Box]:
    return [member.box(codec.blocks.cells, cell) for member in codec.blocks.members]


@functools.lru_cache(maxsize=4096)
def _kind(codec: Codec) -> Codec:
    return kind(Codec(dataclasses.replace(codec.blocks, cells=_ONE_CELL), codec.bits))


@functools.lru_cache(maxsize=256)
def _coder(codec: Codec) -> Callable[..., Any]:
    """`(*blocks, *references) -> (rows, *references)`"""
    count = len(codec.blocks.members)

    def code(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        rows, references = Chunk(codec, "all", 0, 1, 1).code(arrays[:count], arrays[count:])
        return rows, *references

    return jax.jit(code)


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
