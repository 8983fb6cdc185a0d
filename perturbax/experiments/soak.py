"""The soak test: kill a job at random moments, and hold each restart to what had been promised."""

import collections
import dataclasses
import json
import random
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from perturbax.errors import PerturbaxError
from perturbax.experiments import _soak_worker
from perturbax.experiments._soak_worker import BITS, FULL_EVERY, KEEP, PATCH_EVERY, STATE_BYTES
from perturbax.experiments.results import size_on_disk
from perturbax.launch.processes import Rank, forked, running, send

_METADATA = 2**13  # A generous size for what each rank adds to a checkpoint besides values.


class SoakError(PerturbaxError):
    """A promise was broken."""


@dataclasses.dataclass
class Promises:
    """What the job has said is safe, and so what a restart must at least come back with."""

    tolerate: int
    full: int = 0
    durable: int = 0
    snapshot: int | None = None
    wiped: set[str] = dataclasses.field(default_factory=set)  # Since that snapshot.
    restored: int = 0

    def note(self, event: dict[str, Any]) -> None:
        if "restored" in event:
            self._check(event)
            self.restored = event["restored"]
            self.durable = min(self.durable, self.restored)  # The rest is about to be abandoned.
            return
        self.full = max(self.full, event["full"])
        self.durable = max(self.durable, event["full"], event["patch"])
        if event["saved"] - 1 > self.restored:  # A `save` returns once the one before is whole.
            self.snapshot, self.wiped = max(self.snapshot or 0, event["saved"] - 1), set()

    def _check(self, event: dict[str, Any]) -> None:
        step, exact = event["restored"], event["exact"]
        found = f"step {step} from {event['source']}"
        if event["wrong"]:
            raise SoakError(f"Wrong state: {', '.join(event['wrong'])} of {found}")
        if event["damage"]:
            raise SoakError(f"A kill left damage behind, found on restoring {found}")
        if step < max(self.full, self.durable - PATCH_EVERY * exact):
            raise SoakError(f"Lost commit: step {self.durable} was durable, but {found} came back")
        if len(self.wiped) > self.tolerate:
            self.snapshot = None
        elif self.snapshot and not (exact and step >= self.snapshot):
            raise SoakError(f"Lost snapshot: step {self.snapshot} had one, but {found} came back")


@dataclasses.dataclass
class Results:
    kills: int = 0
    sources: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    moments: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    last_step: int = 0
    sizes: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Durable, local.


def disk_limits(num_hosts: int) -> tuple[int, int]:
    """The most bytes of durable storage and of snapshots, however often the job is killed."""
    patch = (BITS + 1) / 32 * STATE_BYTES + num_hosts * _METADATA
    chain = STATE_BYTES + num_hosts * _METADATA + FULL_EVERY / PATCH_EVERY * patch
    # Beside the kept chains, one being written and one being removed. A generation of snapshots
    # is at most twice the state, and a recovery adds one to the two.
    return int((KEEP + 2) * chain), 3 * (2 * STATE_BYTES + 2 * num_hosts * _METADATA)


def run_soak(
    folder: Path,
    num_kills: int,
    num_hosts: int,
    seed: int,
    patience: float,
    progress: Callable[[int], None],
) -> Results:
    """Run in the empty `folder`. The first broken promise raises `SoakError`."""
    rng, results = random.Random(seed), Results()
    hosts = everyone = [f"host-{n}" for n in range(num_hosts)]
    launch = forked(folder / "ranks.log", _soak_worker.main, folder)
    with (folder / "events.jsonl").open("w+") as feed:
        watch = _Watch(feed, Promises(min(num_hosts - 1, 1)), results, patience)
        for restart in range(num_kills + 1):
            with running(launch, hosts, restart) as (ranks, _):
                if restart == num_kills:
                    watch.wait(ranks, num_saves=FULL_EVERY + 1)
                    break
                results.moments[_await_moment(watch, ranks, rng)] += 1
                count = rng.choice([1, 1, 1, min(2, len(hosts)), len(hosts)])
                victims = rng.sample(range(len(hosts)), count)
                for victim in victims:
                    send(ranks[victim], signal.SIGKILL)
                time.sleep(rng.uniform(0, 0.1))  # The others go on until the scheduler notices.
            watch.read()
            results.kills += 1
            results.sizes.append(_check_disk(folder, num_hosts))
            wiped = [hosts[victim] for victim in victims] if rng.random() < 0.75 else []
            for host in wiped:
                shutil.rmtree(folder / "local" / host, ignore_errors=True)
            watch.promises.wiped.update(wiped)
            absent = wiped[:1] if num_hosts > 2 and rng.random() < 0.25 else []
            hosts = rng.sample([h for h in everyone if h not in absent], num_hosts - len(absent))
            progress(results.kills)
    return results


@dataclasses.dataclass
class _Watch:
    """Follows what the ranks report."""

    feed: IO[str]
    promises: Promises
    results: Results
    patience: float
    num_saves: int | None = None  # In this life of the job; None until it has restored.
    startup: float = 1.0  # How long the last restore took to come.

    def read(self) -> bool:
        """Take in the new events, and say whether there were any."""
        events = [json.loads(line) for line in self.feed.readlines()]
        for event in events:
            self.promises.note(event)
            if "saved" in event:
                self.num_saves = event["saved"] - self.promises.restored
                self.results.last_step = event["saved"]
            elif self.num_saves is None:
                self.num_saves = 0
                self.results.sources[event["source"]] += 1
        return bool(events)

    def wait(self, ranks: Sequence[Rank], *, num_saves: int) -> None:
        """Let a new life of the job run until it has restored and saved so often."""
        self.num_saves = None
        start = heard = time.monotonic()
        while self.num_saves is None or self.num_saves < num_saves:
            if self.num_saves is None:
                self.startup = time.monotonic() - start
            heard = time.monotonic() if self.read() else heard
            if any(rank.poll() is not None for rank in ranks):
                raise SoakError("Crash: a rank ended without being killed")
            if time.monotonic() - heard > self.patience:
                raise SoakError(f"Hang: no rank got any further for {self.patience:g} s")
            time.sleep(0.01)


def _await_moment(watch: _Watch, ranks: Sequence[Rank], rng: random.Random) -> str:
    (moment,) = rng.choices(["starting or restoring", "in the first saves", "later"], [1, 1, 3])
    if moment == "starting or restoring":
        watch.num_saves = None
        time.sleep(rng.uniform(0.4, 1) * watch.startup)
    elif moment == "in the first saves":
        watch.wait(ranks, num_saves=rng.randrange(2))
        time.sleep(rng.uniform(0, 0.4))
    else:
        watch.wait(ranks, num_saves=rng.randrange(2, FULL_EVERY + 4))
        time.sleep(rng.uniform(0, 0.2))
    return moment


def _check_disk(folder: Path, num_hosts: int) -> tuple[int, int]:
    sizes = size_on_disk(folder / "durable"), size_on_disk(folder / "local")
    for name, size, limit in zip(("durable", "local"), sizes, disk_limits(num_hosts), strict=True):
        if size > limit:
            raise SoakError(f"Growth: {name} holds {size:,} bytes, over the bound of {limit:,}")
    return sizes
