"""Taking a snapshot: copy this rank's shards, and swap segments for the checksums it keeps."""

import base64
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from perturbax.layout.leaves import Leaf
from perturbax.storage._local import Folder, Generation
from perturbax.storage._peers import Peers
from perturbax.storage._placement import Placement, Stripe
from perturbax.storage._schema import local_shards, ranks_holding
from perturbax.storage._seal import as_bytes, digest


class Snapshotter:
    """Takes the snapshots of states with these `leaves`, one at a time."""

    def __init__(self, peers: Peers, leaves: Sequence[Leaf], placement: Placement) -> None:
        self.leaves, self.placement, self._peers = tuple(leaves), placement, peers
        self._data = np.zeros(placement.data_size(peers.rank), np.uint8)  # Fresh pages are slow.
        self._description = placement.to_json()
        # Each segment goes to all who keep a checksum of its stripe.
        self._routes = [
            (s, n, holder.rank)
            for s, stripe in enumerate(placement.stripes)
            for n, piece in enumerate(stripe.data)
            if not piece.blank
            for holder in stripe.checksums
        ]

    def counters(self, values: Sequence[Any]) -> list[tuple[int, int, str]]:
        """This rank's shards of the leaves that every header holds: leaf, shard and bytes."""
        found = []
        for i, keepers in enumerate(self.placement.keepers):
            if keepers is None:
                shards = local_shards(self.leaves[i], values[i])
                for n, (box, ranks) in enumerate(ranks_holding(self.leaves[i]).items()):
                    if ranks[0] == self._peers.rank:
                        data = np.asarray(shards[box]).tobytes()
                        found.append((i, n, base64.b64encode(data).decode()))
        return found

    def take(
        self, values: Sequence[Any], folder: Folder, generation: Generation, header: dict[str, Any]
    ) -> Callable[[], int]:
        """Do the part that needs the state or the other ranks, and return the rest.

        The rest returns the bytes it wrote, and must have finished before the next call.
        """
        placement, rank = self.placement, self._peers.rank
        stripes = placement.stripes
        self._copy(values)
        coded = self._data[: placement.coded_size(rank)]

        def content(index: int) -> np.ndarray:
            s, n, _ = self._routes[index]
            return segment(coded, stripes[s], n)

        messages = [(stripes[s].data[n].rank, to, stripes[s].length) for s, n, to in self._routes]
        received = self._peers.exchange(messages, content)
        segments = {self._routes[index][:2]: data for index, data in received.items()}

        def finish() -> int:
            checksums, digests, matrices = [], [], []
            for s, row in placement.held(rank):
                stripe = stripes[s]
                blank = np.zeros(stripe.length, np.uint8)
                stack = np.stack([segments.pop((s, n), blank) for n in range(len(stripe.data))])
                checksums.append(as_bytes(stripe.code.encode(stack.view(np.uint32))[row]))
                digests.append([digest(part) for part in stack])
                matrices.append(matrix_text(stripe))
            more = {"placement": self._description, "segments": digests, "matrices": matrices}
            return folder.write(generation, rank, header | more, [self._data, *checksums])

        return finish

    def _copy(self, values: Sequence[Any]) -> None:
        offsets = self.placement.offsets(self._peers.rank)
        shards = {i: local_shards(self.leaves[i], values[i]) for i in {i for i, _ in offsets}}
        for i, box in offsets:
            if isinstance(shards[i][box], jax.Array):
                shards[i][box].copy_to_host_async()
        for (i, box), offset in offsets.items():
            data = as_bytes(np.asarray(shards[i][box]))
            self._data[offset : offset + len(data)] = data


def segment(coded: np.ndarray, stripe: Stripe, n: int) -> np.ndarray:
    """Data piece `n` of `stripe`, from its rank's `coded` bytes."""
    piece = stripe.data[n]
    part = coded[:0] if piece.blank else coded[piece.index * stripe.length :][: stripe.length]
    return part if len(part) == stripe.length else np.pad(part, (0, stripe.length - len(part)))


def matrix_text(stripe: Stripe) -> str:
    """The stripe's matrix of zeros and ones, row after row, in hexadecimal."""
    return np.packbits(stripe.code.matrix.astype(bool)).tobytes().hex()
