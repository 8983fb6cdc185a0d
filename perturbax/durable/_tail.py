"""The chain that a restarted job may go on adding patches to."""

from collections.abc import Sequence

from msgspec import Struct, msgpack

from perturbax.durable import _places
from perturbax.durable._history import History
from perturbax.durable._patchers import Patcher
from perturbax.durable._read import ChainReader, Route
from perturbax.errors import DamageError
from perturbax.formats import Record, Schema, StoredBlockMap, digest
from perturbax.storage import Store

# Only a full checkpoint clears away what earlier jobs left, so a run of crashes must lead to one.
_MOST_WRITERS = 8


class Tail(Struct, frozen=True):
    """Rank 0 finds it, and each rank sees whether its own state fits."""

    route: Route
    layout: str  # A digest of its schema and its blocks.
    full_step: int  # Of the run's newest full checkpoint, which need not be the chain's,
    full_time: float  # and when that was saved.
    is_hidden: bool  # Whether its job died before it could show it to plain Orbax.

    def fits(self, schema: Schema, patcher: Patcher) -> bool:
        coding = self.route.entries[-1].coding
        return self.layout == _digest(schema, patcher.blocks) and coding in (None, patcher.coding)


def find_tail(store: Store, history: History, chain: Sequence[Record]) -> Tail | None:
    """None if the next save must start a new chain, whatever its state."""
    later = [epoch for epoch in history.listing.epochs if epoch > chain[0].name.epoch]
    if len(later) >= _MOST_WRITERS or any(record.version == 1 for record in chain):
        return None
    route, newest = Route.of(store, chain), history.fulls[0]
    try:
        index = ChainReader(store, route).index
        label = _places.read_label(store, newest.name.step)
    except (DamageError, OSError):  # If the recovery needs this file, it will say so.
        return None
    if index.blocks is None:
        return None
    is_hidden = label != newest.name
    layout = _digest(index.schema, index.blocks)
    return Tail(route, layout, newest.stamp.step, newest.stamp.time, is_hidden)


def _digest(schema: Schema, blocks: StoredBlockMap) -> str:
    return digest(msgpack.encode((schema, blocks)))
