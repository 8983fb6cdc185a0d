"""Which source to recover from: a pure function of what all hosts have."""

import dataclasses
from collections.abc import Iterator, Sequence

from perturbax.runtime._report import Source
from perturbax.storage._catalog import Chain
from perturbax.storage._salvage import Remains


@dataclasses.dataclass(frozen=True)
class Option:
    """One way to get a state."""

    source: Source
    step: int
    age: tuple[str, int, int]  # Sorts later for a later save, whatever its step.
    chain: Chain  # What is read from durable storage.
    remains: Remains | None = None

    @property
    def exact(self) -> bool:
        return self.source in ("local", "checksums", "full")


def list_options(chains: Sequence[Chain], remains: Sequence[Remains]) -> Iterator[Option]:
    """Every state within reach. Of two from the same save, snapshots sort later."""
    for chain in chains:
        for n, commit in enumerate(chain):
            name = commit.name
            source = "patches" if n else "full"
            yield Option(source, name.step, (name.epoch, name.serial, -1), chain[: n + 1])
    for some in remains:
        g, step = some.generation, some.header["step"]
        if chains and g.epoch < chains[0][0].name.epoch:  # A later job may have abandoned it.
            continue
        age = g.epoch, g.serial, g.retake
        to_decode, lost = some.placement.survey(some.servers)
        if not lost:
            yield Option("checksums" if to_decode else "local", step, age, [], some)
            continue
        # What replaces the lost shards must be from this generation's past.
        pasts = (
            [c for c in chain if c.name.step <= step and (c.name.epoch, c.name.serial) <= age[:2]]
            for chain in chains
        )
        if past := next(filter(None, pasts), None):
            yield Option("partial", step, age, past, some)


def choose(options: Sequence[Option], patch_every: int) -> Option | None:
    """The newest option, or an exact one that is at most a patch interval older."""
    if not options:
        return None
    newest = max(options, key=lambda option: option.age)
    close = [o for o in options if o.exact and 0 <= newest.step - o.step <= patch_every]
    return max(close, key=lambda option: option.age, default=newest)
