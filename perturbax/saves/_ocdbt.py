"""Orbax's container for chunks of arrays: an OCDBT database for each rank, and one over them all.

TensorStore builds them in memory, and their files go to the store like any other. So every byte
has a digest before it is written, and the same code serves folders, GCS and S3.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import tensorstore as ts

_MANIFEST = "manifest.ocdbt"
_PACKS, _NODES = "d/", "n/"
_NODE_BYTES = 10**8  # As in Orbax. A rank's keys all fit in one node.


class _Memory:
    def __init__(self) -> None:
        self.context = ts.Context()
        self.files = ts.KvStore.open("memory://", context=self.context).result()

    def open(self, folder: str, **options: Any) -> Any:
        spec = {"driver": "ocdbt", "base": {"driver": "memory", "path": folder}, **options}
        return ts.KvStore.open(spec, context=self.context)

    def list(self, folder: str) -> list[str]:
        return [folder + key.decode() for key in (self.files / folder).list().result()]

    def read(self, key: str) -> bytes:
        return self.files.read(key).result().value

    def write(self, key: str, data: bytes | None) -> None:
        self.files.write(key, data).result()


class RankDatabase:
    """One rank's chunks. They are put into *packs*, files that hold nothing else."""

    def __init__(self) -> None:
        self._memory = _Memory()
        self._database = self._memory.open(
            "",
            config={"max_inline_value_bytes": 0, "max_decoded_node_bytes": _NODE_BYTES},
            value_data_prefix=_PACKS,
            btree_node_data_prefix=_NODES,
            version_tree_node_data_prefix="v/",
        ).result()

    def pack(self, chunks: Iterable[tuple[str, bytes]]) -> dict[str, bytes]:
        """Add chunks by their keys, and hand over the packs that they make, by path."""
        memory, transaction = self._memory, ts.Transaction(atomic=True)
        outdated, database = memory.list(_NODES), self._database.with_transaction(transaction)
        for key, data in chunks:
            database.write(key, data).result()
        transaction.commit_sync()
        packs = {path: memory.read(path) for path in memory.list(_PACKS)}
        for path in [*packs, *outdated]:
            memory.write(path, None)
        return packs

    def locations(self) -> dict[str, tuple[str, int]]:
        """The pack and offset of each chunk."""
        files, context = self._memory.files, self._memory.context
        root = ts.ocdbt.dump(files, context=context).result()["versions"][-1]["root"]
        entries = ts.ocdbt.dump(files, root["location"], context=context).result()["entries"]
        places = {entry["key"].decode(): entry["indirect_value"].split(":") for entry in entries}
        return {key: (path, int(offset)) for key, (_, _, path, offset, _) in places.items()}

    def keys(self) -> bytes:
        """What `join` needs of this database: all but its packs."""
        paths = [_MANIFEST, *self._memory.list(_NODES)]
        return msgspec.msgpack.encode({path: self._memory.read(path) for path in paths})


def join(ranks: Mapping[str, bytes], small: Mapping[str, bytes], folder: str) -> dict[str, bytes]:
    """The files, by path, of one database that points into every rank's packs.

    This is the part of a full checkpoint whose cost grows with the job, as it does in Orbax.

    Args:
        ranks: The `keys` of each rank's database, by the folder that its packs are in.
        small: More values to hold, by key.
        folder: Where to put all files but the manifest.
    """
    memory = _Memory()
    for parent, keys in ranks.items():
        for path, data in msgspec.msgpack.decode(keys).items():
            memory.write(parent + path, data)
    config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": _NODE_BYTES}
    prefixes = {f"{kind}_data_prefix": folder for kind in ("value", "btree_node")}
    transaction = ts.Transaction(atomic=True)
    joined = memory.open("", config=config, **prefixes).result().with_transaction(transaction)
    copies = [memory.open(parent).result().experimental_copy_range_to(joined) for parent in ranks]
    for future in copies + [joined.write(key, data) for key, data in small.items()]:
        future.result()
    transaction.commit_sync()
    return {path: memory.read(path) for path in [*memory.list(folder), _MANIFEST]}
