"""Reading boxes of the running checkpoint: a full checkpoint with its patches replayed."""

import collections
import contextlib
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from perturbax.checkpoint.replay import Part, replay_jobs
from perturbax.errors import DamageError, StorageError
from perturbax.layout.boxes import Box, assemble, touching
from perturbax.storage import _orbax
from perturbax.storage._catalog import Catalog, Chain, Commit, Name
from perturbax.storage._packing import Index, StoredGroup
from perturbax.storage._schema import Pieces, StoredLeaf
from perturbax.storage._seal import digest, file_digest, read_file

_SMALL_FILE = 2**16
_NUM_THREADS = 4


class BadCommitError(DamageError):
    """Damage in one checkpoint, which recovery can pass over."""

    def __init__(self, name: Name, message: str) -> None:
        super().__init__(message)
        self.name = name


def stored_leaves(chain: Chain) -> list[StoredLeaf]:
    return [StoredLeaf.from_json(fields) for fields in chain[0].record["leaves"]]


def find_damage(catalog: Catalog, commit: Commit, *, quick: bool = False) -> list[str]:
    """Compare a checkpoint's files with its record. If `quick`, large ones only by size."""
    found = []
    for file, (size, expected) in commit.record["files"].items():
        path = catalog.folder(commit.name) / file
        try:
            if (actual := path.stat().length) != size:
                found.append(f"{path} has {actual} bytes, not {size}")
            elif not (quick and size > _SMALL_FILE) and file_digest(path)[1] != expected:
                found.append(f"{path} does not match its digest")
        except FileNotFoundError:
            found.append(f"{path} is missing")
    return found


def check_files(catalog: Catalog, commits: Sequence[Commit]) -> None:
    """Find missing, cut and damaged metadata files. Values are checked as they are read."""
    for commit in commits:
        if found := find_damage(catalog, commit, quick=True):
            raise BadCommitError(commit.name, "; ".join(found))


def read(catalog: Catalog, chain: Chain, wanted: Sequence[Sequence[Box]]) -> list[Pieces]:
    """For each leaf, verified pieces that cover its `wanted` boxes at the end of `chain`."""
    leaves = stored_leaves(chain)
    if len(chain) == 1:
        return _read_full(catalog, chain[0], leaves, wanted)
    if not chain[0].record["index"]:
        raise BadCommitError(chain[1].name, f"{catalog.file(chain[1].name)} follows no index")
    index = Index.from_json(chain[0].record["index"])

    # A block is replayed with all that is tied to it, so whole cells of whole groups are needed.
    work: list[tuple[int, int, int, StoredGroup]] = []
    needed: list[list[Box]] = [[] for _ in leaves]
    for p, pool in enumerate(index.pools):
        for g, group in enumerate(pool.groups):
            boxes = [_boxes(group, cell) for cell in range(len(pool.owners))]
            hit = [
                {*touching((b[m] for b in boxes), wanted[i])} for m, i in enumerate(group.leaves)
            ]
            for cell, own in enumerate(boxes):
                if any(box in some for box, some in zip(own, hit, strict=True)):
                    work.append((p, cell, g, group))
                    for i, box in zip(group.leaves, own, strict=True):
                        needed[i].append(box)
    base = _read_full(catalog, chain[0], leaves, needed)
    blocks = [_cut(group, cell, base, leaves) for _, cell, _, group in work]
    del base

    exact = {i: touching(leaves[i].boxes(), wanted[i]) for i in index.exact}
    ranks = {index.pools[p].owners[cell] for p, cell, _, _ in work}
    last_ranks = {
        owner
        for i, owners in index.exact.items()
        for box, owner in zip(leaves[i].boxes(), owners, strict=True)
        if box in exact[i]
    }
    largest = index.most_bytes(leaves)
    for commit in chain[1:]:
        if not all(0 < _packed_file(commit, rank)[1] <= largest for rank in ranks | last_ranks):
            raise BadCommitError(commit.name, f"{catalog.file(commit.name)} does not fit its index")
    result: list[Pieces] = [{} for _ in leaves]
    with ThreadPoolExecutor(_NUM_THREADS) as threads:

        def load(commit: Commit) -> dict:
            cells, last = {}, commit is chain[-1]
            for rank in ranks | last_ranks if last else ranks:
                data = _read_packed(catalog, commit, rank)
                try:
                    rows, shards = index.unpack(data, rank, leaves if last else ())
                except DamageError as error:
                    message = f"{catalog.folder(commit.name)} makes no sense ({error})"
                    raise BadCommitError(commit.name, message) from None
                cells |= rows
                for (i, box), values in shards.items():
                    result[i][box] = values.copy()
            return cells

        # Decoding gains from long batches; copying rows only pays for their fresh memory.
        limit = (2 if index.bits else 1) * sum(x.nbytes for xs in blocks for x in xs)
        for batch in _batches(chain[1:], ranks, limit):
            patches = list(threads.map(load, batch))
            parts = [
                Part(group.codec, group.chunk, arrays, [rows[p, cell][g] for rows in patches])
                for (p, cell, g, group), arrays in zip(work, blocks, strict=True)
            ]
            collections.deque(threads.map(operator.call, replay_jobs(parts)), maxlen=0)
            del patches, parts

    for (_, cell, _, group), arrays in zip(work, blocks, strict=True):
        members = zip(group.leaves, group.codec.blocks.members, _boxes(group, cell), strict=True)
        for (i, member, box), x in zip(members, arrays, strict=True):
            result[i][box] = member.join(x)
    return result


def _boxes(group: StoredGroup, cell: int) -> list[Box]:
    blocks = group.codec.blocks
    return [member.box(blocks.cells, cell) for member in blocks.members]


def _cut(
    group: StoredGroup, cell: int, base: list[Pieces], leaves: list[StoredLeaf]
) -> list[np.ndarray]:
    """A cell's blocks, in memory that no other cell shares."""
    blocks, arrays = group.codec.blocks, []
    for i, member, box in zip(group.leaves, blocks.members, _boxes(group, cell), strict=True):
        x = assemble(box, base[i], leaves[i].numbers)
        arrays.append(member.cut(x.copy() if blocks.cells.inner else x, blocks.count))
    return arrays


def _batches(patches: Chain, ranks: set[int], limit: int) -> list[Chain]:
    """Runs of patches that take about `limit` bytes of memory each, as equal as can be."""
    total = sum(_packed_file(commit, rank)[1] for commit in patches for rank in ranks)
    size = -(-len(patches) // max(-(-total // max(limit, 2**26)), 1))
    return [patches[start : start + size] for start in range(0, len(patches), size)]


def _packed_file(commit: Commit, rank: int) -> tuple[str, int, str]:
    file = f"rank{rank}/{_orbax.PATCH_FILE}"
    size, expected = commit.record["files"].get(file, (0, ""))
    return file, size, expected


def _read_packed(catalog: Catalog, commit: Commit, rank: int) -> np.ndarray:
    file, _, expected = _packed_file(commit, rank)
    with _blaming(catalog, commit):
        data = read_file(catalog.folder(commit.name) / file)
        if digest(data) != expected:
            raise DamageError(f"{file} was read wrongly")
    return np.frombuffer(data, np.uint8)


def _read_full(
    catalog: Catalog, commit: Commit, leaves: list[StoredLeaf], wanted: Sequence[Sequence[Box]]
) -> list[Pieces]:
    record = commit.record
    boxes = {i: touching(leaf.boxes(), wanted[i]) for i, leaf in enumerate(leaves)}
    boxes = {i: some for i, some in boxes.items() if some}
    result: list[Pieces] = [{} for _ in leaves]
    with _blaming(catalog, commit):
        requests = [(record["names"][i], some) for i, some in boxes.items()]
        arrays = _orbax.read_boxes(catalog.folder(commit.name) / _orbax.ITEM, requests)
        for (i, some), values in zip(boxes.items(), arrays, strict=True):
            expected = dict(zip(leaves[i].boxes(), record["digests"][i], strict=True))
            for box, x in zip(some, values, strict=True):
                if digest(x) != expected[box]:
                    raise BadCommitError(
                        commit.name,
                        f"state{leaves[i].path} in {catalog.folder(commit.name)} does not match "
                        "its digest",
                    )
                result[i][box] = x.view(leaves[i].numbers)
    return result


@contextlib.contextmanager
def _blaming(catalog: Catalog, commit: Commit) -> Iterator[None]:
    """Trace a failed read to its file. If all files are sound, no older state may stand in."""
    try:
        yield
    except (ValueError, IndexError, DamageError) as error:
        if found := find_damage(catalog, commit):
            raise BadCommitError(commit.name, "; ".join(found)) from error
        if isinstance(error, BadCommitError):
            raise
        raise StorageError(
            f"Could not read {catalog.folder(commit.name)}, though its files are intact: {error}. "
            "Try again."
        ) from error


def fill(pieces: Pieces, missing: Sequence[Box], source: Pieces) -> Pieces:
    """`pieces`, with the `missing` boxes cut from `source`."""
    return pieces | {
        box: assemble(box, source, next(iter(source.values())).dtype) for box in missing
    }
