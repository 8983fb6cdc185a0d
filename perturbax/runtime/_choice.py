"""Which source to recover from: a pure function of what the levels offer."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from perturbax.durable import History
from perturbax.formats import Name, Record
from perturbax.runtime._report import Source
from perturbax.snapshots import Remains


@dataclasses.dataclass(frozen=True)
class Option:
    """One way to get a state."""

    source: Source
    step: int
    age: tuple[str, int, int]  # Sorts later for a later save, whatever its step.
    chain: Sequence[Record]  # What is read from durable storage.
    remains: Remains | None = None
    is_aside: bool = False

    @property
    def exact(self) -> bool:
        return self.source != "partial" and all(record.exact for record in self.chain)


def list_options(
    history: History, remains: Sequence[Remains], skip: Collection[Name]
) -> Iterator[Option]:
    """Every state within reach without the saves in `skip`. Snapshots of a save sort after it."""
    live = []
    for name, chain in history.chains.items():
        if not any(record.name in skip for record in chain):
            source, age = "patches" if name.is_patch else "full", (name.epoch, name.serial, -1)
            yield (option := Option(source, name.step, age, chain, None, name in history.aside))
            live += [] if option.is_aside else [option]
    for some in remains:
        g, step = some.generation, some.stamp.step
        age = g.epoch, g.serial, g.retake
        if not some.knows_every_rank or _is_abandoned(some, history):
            continue
        if not some.loss.lost_bytes:
            yield Option("checksums" if some.loss.needs_decoding else "local", step, age, (), some)
        # What replaces the lost shards must be from this generation's past.
        elif past := chain_before(live, step, age):
            yield Option("partial", step, age, past, some)


def chain_before(options: Sequence[Option], step: int, age: tuple) -> Sequence[Record]:
    """The newest live chain of a snapshot's past, if any."""
    live = (x for x in reversed(options) if not (x.remains or x.is_aside))
    return next((x.chain for x in live if x.step <= step and x.age < age), ())


def choose(options: Sequence[Option], patch_every: int | None, step: int | None) -> Option | None:
    """The newest option, or an exact one that is at most a patch interval older.

    What is set aside counts only if its `step` is asked for, and no live save has that step.
    Without `patch_every`, it may be older by what the newest option's rounding is likely to cost: a
    quarter of the steps before its last patch.
    """
    options = [option for option in options if step in (None, option.step)]
    options = [x for x in options if not x.is_aside] or (options if step is not None else [])
    if not options:
        return None
    newest = max(options, key=lambda option: option.age)
    if patch_every is None:
        steps = [record.name.step for record in newest.chain[-2:]]
        patch_every = (steps[-1] - steps[0]) // 4 if steps else 0
    close = [o for o in options if o.exact and 0 <= newest.step - o.step <= patch_every]
    return max(close, key=lambda option: option.age, default=newest)


def _is_abandoned(remains: Remains, history: History) -> bool:
    g = remains.generation
    live = (record for name, record in history.records.items() if name not in history.aside)
    return any(
        r.follows < remains.stamp.step or (r.name.epoch > g.epoch and not r.name.is_patch)
        for r in live
        if r.name[:2] > g[:2]
    )
