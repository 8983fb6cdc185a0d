"""Bringing shards up to date with the bytes of stored patches, in either format."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from perturbax.checkpoint.batches import Job
from perturbax.checkpoint.format1 import RowCodec
from perturbax.checkpoint.replay import Piece, compile_replay, replay_jobs
from perturbax.checkpoint.sites import Site
from perturbax.checkpoint.unchanged import replay_difference, rows_of_bytes
from perturbax.errors import DamageError
from perturbax.saves._packing import Contents, Packing, Shard


class Loaded(NamedTuple):
    """One patch's pieces, of the ranks that were read."""

    pieces: dict[Shard, Any]  # By the site's key, or by shard.
    guard: Callable[..., Any]  # `(key, call, *arguments)`: calls, and blames damage on the file.


class Replayer(Protocol):
    """Reads patches of one format. Sites and the larger whole shards build on all patches."""

    contents: Contents

    def builds_on_all(self, leaf: int) -> bool:
        """Whether a whole leaf does. If not, the last patch has it."""
        ...

    def needed(self, group: list[Site], wanted: list[Site]) -> list[Site]:
        """The sites of a group that must be replayed for the `wanted` ones."""
        ...

    def cut(self, site: Site, values: np.ndarray) -> tuple[np.ndarray, Callable[[Any], Any]]:
        """The rows that a site is replayed in, and what turns them into its values."""
        ...

    def compile(self, sites: Sequence[Site]) -> None:
        """Make ready the programs that `jobs` will need for these sites."""
        ...

    def most_bytes(self, rank: int) -> int: ...

    def unpack(self, data: np.ndarray, rank: int) -> tuple[dict[Shard, np.ndarray], dict]:
        """The whole shards that a rank's part has as they are, and its other pieces."""
        ...

    def jobs(
        self,
        groups: Sequence[list[Site]],
        arrays: dict[Shard, np.ndarray],
        patches: Sequence[Loaded],
    ) -> Iterator[Job]:
        """Jobs that update `arrays`: the rows of these sites, and whole shards."""
        ...


class Format2:
    """Implements `Replayer`."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._packing = functools.cache(functools.partial(Packing, contents))

    def builds_on_all(self, leaf: int) -> bool:
        return not self.contents.is_small(leaf)

    def needed(self, group: list[Site], wanted: list[Site]) -> list[Site]:
        return wanted

    def cut(self, site: Site, values: np.ndarray) -> tuple[np.ndarray, Callable[[Any], Any]]:
        return site.cut(values), site.join

    def compile(self, sites: Sequence[Site]) -> None:
        compile_replay(site.rows for site in sites)

    def most_bytes(self, rank: int) -> int:
        return self._packing(rank).most_bytes

    def unpack(self, data: np.ndarray, rank: int) -> tuple[dict[Shard, np.ndarray], dict]:
        return self._packing(rank).unpack(data)

    def jobs(
        self,
        groups: Sequence[list[Site]],
        arrays: dict[Shard, np.ndarray],
        patches: Sequence[Loaded],
    ) -> Iterator[Job]:
        def calls(key: Shard, runs: slice, call: Callable[..., Any]) -> list[Any]:
            """`call` on the bytes of these runs in each patch; None where they are all empty."""
            found = [(patch.guard, patch.pieces[key][runs]) for patch in patches]
            return [
                functools.partial(guard, key, call, data) if any(map(len, data)) else None
                for guard, data in found
            ]

        pieces, sites = [], {site.key: site.rows for site in itertools.chain(*groups)}
        for key, x in arrays.items():
            layout = sites.get(key) or rows_of_bytes(x.nbytes, x.dtype)
            for piece in layout.pieces:
                runs = layout.runs_of(piece)
                if key in sites:
                    unpack = calls(key, runs, functools.partial(layout.unpack, piece))
                    pieces.append(Piece(layout, x[piece], unpack))
                elif any(flips := calls(key, runs, functools.partial(replay_difference, x, piece))):
                    yield functools.partial(_in_order, flips)
        yield from replay_jobs(pieces)


class Format1:
    """Implements `Replayer`.

    For each cell that the rank leads, a part has a bit for each block that says if it was chosen
    (unless all always are), then the chosen blocks' rows. Its shards of the whole leaves follow.
    Each of those starts at a multiple of 8.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents, bits = contents, contents.coding.bits
        self._codecs = {
            group.leaves[0]: RowCodec(group.blocks(pool.cells).members, group.squares, bits)
            for pool in contents.blocks.pools
            for group in pool.groups
        }

    def builds_on_all(self, leaf: int) -> bool:
        return False

    def needed(self, group: list[Site], wanted: list[Site]) -> list[Site]:
        return group if wanted else []

    def cut(self, site: Site, values: np.ndarray) -> tuple[np.ndarray, Callable[[Any], Any]]:
        return site.blocks(values), site.member.join

    def compile(self, sites: Sequence[Site]) -> None:
        """Its programs depend on how many blocks each patch has."""

    def most_bytes(self, rank: int) -> int:
        leaves = self.contents.schema.leaves
        total = sum(leaves[i].shard_nbytes + 8 for i, _ in self.contents.whole(rank))
        for cell in self.contents.cells(rank):
            for site, *_ in self.contents.sites(*cell):
                size = sum(self._codecs[site.leaf].sizes)
                total += (site.span.stop - site.span.start) * (size + 1) + 16
        return total

    def unpack(self, data: np.ndarray, rank: int) -> tuple[dict[Shard, np.ndarray], dict]:
        offset, pieces, leaves = 0, {}, self.contents.schema.leaves

        def take(size: int, *, aligned: bool = True) -> np.ndarray:
            nonlocal offset
            start = offset + -offset % 8 * aligned
            if (offset := start + size) > len(data):
                raise DamageError("it is shorter than its blocks")
            return data[start:offset]

        for cell in self.contents.cells(rank):
            leaders = [sites[0] for sites in self.contents.sites(*cell)]
            chosen = np.ones(leaders[-1].span.stop, bool)
            if not self.contents.coding.everything:
                chosen = np.unpackbits(take(-(-len(chosen) // 8)), count=len(chosen))
            for site in leaders:
                ids, size = chosen[site.span].nonzero()[0], sum(self._codecs[site.leaf].sizes)
                rows = take(len(ids) * size, aligned=site is leaders[0])
                pieces[site.key] = ids, rows.reshape(-1, size)
        whole = self.contents.whole(rank)
        shards = {(i, n): leaves[i].view(take(leaves[i].shard_nbytes)) for i, n in whole}
        if offset + -offset % 8 != len(data):
            raise DamageError("it is longer than its blocks")
        return shards, pieces

    def jobs(
        self,
        groups: Sequence[list[Site]],
        arrays: dict[Shard, np.ndarray],
        patches: Sequence[Loaded],
    ) -> Iterator[Job]:
        for sites in groups:
            replay, blocks = self._codecs[sites[0].leaf].replay, [arrays[x.key] for x in sites]
            calls = [functools.partial(replay, blocks, *x.pieces[sites[0].key]) for x in patches]
            yield functools.partial(_in_order, calls)


def _in_order(calls: Sequence[Job | None]) -> None:
    for call in filter(None, calls):
        call()
