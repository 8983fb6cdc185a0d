"""Writing full checkpoints and patches, and committing them across processes.

Each rank writes its own files and a receipt for them. Rank 0 joins the receipts into the record,
which commits the checkpoint. Every rank passes the same barriers whatever fails, so all learn
the same outcome.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from perturbax.errors import InputError, PeerError, PerturbaxError, StorageError
from perturbax.layout.leaves import Leaf
from perturbax.storage import _orbax, _packing
from perturbax.storage._catalog import Catalog, Name
from perturbax.storage._peers import Peers
from perturbax.storage._schema import StoredLeaf, is_host_local, local_shards, ranks_holding
from perturbax.storage._seal import (
    digest,
    file_digest,
    list_files,
    read_sealed,
    seal,
    sync,
    write_file,
)
from perturbax.storage._staging import StagedPatch

_log = logging.getLogger("perturbax")
Record = dict[str, Any]


@dataclasses.dataclass
class Writer:
    """One epoch's writes. Its methods run one at a time, on a background thread.

    Each returns the bytes that this rank wrote.
    """

    catalog: Catalog
    peers: Peers
    epoch: str
    keep: int
    last: int | None = None  # The serial of the last write, if that was committed.

    def write_full(
        self, serial: int, record: Record, leaves: Sequence[Leaf], treedef: Any, staged: list[Any]
    ) -> int:
        self.last = None
        name = Name(self.epoch, serial, "full", record["step"])
        spare = dataclasses.replace(name, kind="spare")
        errors: list[Exception] = []
        with _collecting(errors):
            if self.peers.rank == 0:
                self._prepare(name, spare)
        self.peers.barrier("prepare a checkpoint")
        target = spare if self.catalog.file(spare, "pending").exists() else name
        folder = self.catalog.folder(target)
        tree, names = _orbax.arrange(treedef, staged)

        def write() -> Record:
            if not self.catalog.file(target, "pending").exists():
                raise StorageError(f"Rank 0 could not start on {folder}. Its error says why.")
            _orbax.write_state(folder, tree)
            own = list_files(folder / _orbax.ITEM / f"ocdbt.process_{self.peers.rank}")
            return {
                "files": _digests(folder, own),
                "shards": [self._shard_digests(*pair) for pair in zip(leaves, staged, strict=True)],
            }

        def finish(receipts: list[Record], files: Record) -> Record:
            _orbax.finish_state(folder, str(name))
            rest = [f for f in _orbax.own_files(folder) if _relative(f, folder) not in files]
            digests = []
            for i in range(len(leaves)):
                found = sorted(pair for receipt in receipts for pair in receipt["shards"][i])
                digests.append([value for _, value in found])
            return record | {
                "files": files | _digests(folder, rest),
                "leaves": [StoredLeaf.of(leaf).to_json() for leaf in leaves],
                "names": names,
                "digests": digests,
                "plain_steps": [each.step for each in self.catalog.plain()],
            }

        size = self._commit(target, list(zip(leaves, staged, strict=True)), write, finish, errors)
        staged.clear()
        if target == spare:  # Moving it marks it as pending again, which would read as a failure.
            self.peers.barrier("see a commit")
        if self.peers.rank == 0:
            try:
                self.catalog.tidy(target, self.keep)
                if target == spare:
                    self._move(spare, name)
            except (OSError, StorageError) as error:  # The checkpoint itself is safe.
                _log.warning("Could not tidy %s: %s", self.catalog.root, error)
        return size

    def write_patch(
        self, serial: int, previous: int, record: Record, patch: StagedPatch
    ) -> int | None:
        last, self.last = self.last, None
        if last != previous:  # What it builds on failed, and that error is on its way.
            return None
        name = Name(self.epoch, serial, "patch", record["step"])
        folder = self.catalog.folder(name)

        def write() -> Record:
            self.catalog.check_writer(self.epoch)
            write_file(self.catalog.file(name, "pending"), b"")
            packed = _packing.pack(patch, self.peers.rank)
            if not packed.size:
                return {"files": {}}
            own = folder / f"rank{self.peers.rank}"
            _orbax.write_packed(own, packed)
            data = own / _orbax.PATCH_FILE
            files = _digests(folder, [file for file in list_files(own) if file != data])
            return {"files": files | {_relative(data, folder): (packed.size, digest(packed))}}

        def finish(_: list[Record], files: Record) -> Record:
            return record | {"previous": previous, "files": files}

        exact = [
            (patch.block_map.leaves[i], x)
            for i, x in zip(patch.block_map.whole, patch.whole, strict=True)
        ]
        return self._commit(name, exact, write, finish, [])

    def _prepare(self, name: Name, spare: Name) -> None:
        """Mark the place to write: the step's own folder, unless a checkpoint is there."""
        catalog, folder = self.catalog, self.catalog.folder(name)
        catalog.check_writer(self.epoch)
        catalog.sweep(self.epoch)
        committed = [old for old in catalog.names() if catalog.folder(old) == folder]
        if not committed:
            if not _orbax.read_label(folder) and _orbax.holds_checkpoint(folder):
                raise StorageError(
                    f"{folder} holds a checkpoint that perturbax did not write. Move it away."
                )
            _orbax.remove_checkpoint(folder)
        write_file(catalog.file(spare if committed else name, "pending"), b"")

    def _move(self, spare: Name, name: Name) -> None:
        """Copy a committed spare to the folder that its predecessor has now left."""
        catalog = self.catalog
        source, target = catalog.folder(spare), catalog.folder(name)
        record = catalog.read(spare).record
        write_file(catalog.file(name, "pending"), b"")
        for file in sorted(record["files"], key=lambda file: -file.count("/")):
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (source / file).copy(target / file, overwrite=True)
            sync(target / file)
        write_file(catalog.file(name), seal(record))
        catalog.file(name, "pending").unlink()
        catalog.remove(spare)

    def _commit(
        self,
        name: Name,
        values: list[tuple[Leaf, Any]],
        write: Callable[[], Record],
        finish: Callable[[list[Record], Record], Record],
        errors: list[Exception],
    ) -> int:
        catalog, peers = self.catalog, self.peers
        receipts, size = [], 0
        if not errors:
            with _collecting(errors):
                receipts.append(write() | {"copies": _copy_digests(values)})
                size = _size(receipts[0]["files"])
                if peers.rank:
                    catalog.file(name, f"rank{peers.rank}").write_bytes(seal(receipts[0]))
        peers.barrier("write its shards")
        if peers.rank == 0 and not errors:
            with _collecting(errors):
                receipts += [self._take_receipt(name, rank) for rank in range(1, peers.size)]
                _check_copies(receipts)
                files = {k: v for receipt in receipts for k, v in receipt["files"].items()}
                body = finish(receipts, files)
                record = seal(body)
                size += len(record) + _size(body["files"]) - _size(files)
                catalog.check_writer(self.epoch)
                write_file(catalog.file(name), record)
                catalog.file(name, "pending").unlink(missing_ok=True)
        peers.barrier("commit a checkpoint")
        if not errors and peers.rank and catalog.file(name, "pending").exists():
            catalog.check_writer(self.epoch)
            raise PeerError(f"Step {name.step} was not committed. Rank 0's error says why.")
        if errors and isinstance(errors[0], PerturbaxError):
            raise errors[0]
        if errors:
            raise StorageError(
                f"Could not write step {name.step} to {catalog.root}: {errors[0]}. Earlier "
                "checkpoints are intact. Once the cause is gone, the next save starts a new chain."
            ) from errors[0]
        self.last = name.serial
        return size

    def _take_receipt(self, name: Name, rank: int) -> Record:
        path = self.catalog.file(name, f"rank{rank}")
        if not path.exists():
            raise PeerError(
                f"Step {name.step} was not committed, because rank {rank} left no files in "
                f"{self.catalog.root}. Its error says why; if it has none, the directory is not "
                "shared by all hosts."
            )
        receipt = read_sealed(path)
        path.unlink()
        return receipt

    def _shard_digests(self, leaf: Leaf, x: Any) -> list[list[Any]]:
        shards = local_shards(leaf, x)
        return [
            [n, digest(np.asarray(shards[box]))]
            for n, (box, ranks) in enumerate(ranks_holding(leaf).items())
            if ranks[0] == self.peers.rank
        ]


def _copy_digests(values: list[tuple[Leaf, Any]]) -> dict[str, str]:
    """Digests of the leaves that each process has a copy of."""
    return {
        leaf.path: digest(np.asarray(shard))
        for leaf, x in values
        if jax.process_count() > 1 and is_host_local(leaf)
        for shard in local_shards(leaf, x).values()
    }


def _check_copies(receipts: list[Record]) -> None:
    for rank, receipt in enumerate(receipts):
        for path, value in receipt["copies"].items():
            if value != receipts[0]["copies"].get(path):
                raise InputError(
                    f"state{path} differs between ranks 0 and {rank}, but is not a global array. "
                    "Shard it over the job's mesh, or pass it to `save` as `extra`."
                )


@contextlib.contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    """Hold an error back until the other ranks have been met at their barriers."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _digests(folder: epath.Path, files: list[epath.Path]) -> Record:
    return {_relative(file, folder): file_digest(file) for file in files}


def _size(files: Record) -> int:
    return sum(size for size, _ in files.values())


def _relative(file: epath.Path, folder: epath.Path) -> str:
    return file.relative_to(folder).as_posix()
