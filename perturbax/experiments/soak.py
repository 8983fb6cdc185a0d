"""The soak test: accidents at random moments, with every restore held to what had been promised.

A job is killed, sent SIGTERM or Ctrl-C, or frozen and then woken beside its successor. Now and
then it rolls back, or crashes again and again just after its first commit. All the while another
job reads the run. With restarts in place, most kills leave the other ranks' processes running.
"""

import collections
import contextlib
import dataclasses
import json
import random
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from perturbax.catalog import Catalog, inspect_directory, read_history
from perturbax.errors import STOPPED_STATUS
from perturbax.experiments import _soak_worker
from perturbax.experiments._soak_job import Job
from perturbax.experiments._soak_worker import FULL_EVERY, KEEP, PATCH_EVERY, STATE_BYTES, Life
from perturbax.experiments.promises import Promises, SoakError
from perturbax.experiments.results import size_on_disk
from perturbax.launch.processes import Rank, forked, running
from perturbax.storage import Store, in_parallel

_METADATA = 2**13  # A generous size for what each rank adds to a checkpoint besides values.
_READER = -1  # Its life's number.
_MOMENTS = {"starting or restoring": 1, "in the first saves": 1, "later": 3}  # With their weights.
# The chance, for each life:
_SIGNALS = {"SIGTERM": signal.SIGTERM, "Ctrl-C": signal.SIGINT}
_SIGNAL, _FREEZE, _ROLL_BACK, _CRASH_LOOP, _QUANTISE = 0.35, 0.2, 0.05, 0.03, 0.1


@dataclasses.dataclass
class Results:
    kills: int = 0  # Freezes included.
    sources: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    moments: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    accidents: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    last_step: int = 0
    sizes: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # Durable, local.


def disk_limits(num_hosts: int) -> tuple[int, int]:
    """The most bytes of durable storage and of snapshots, whatever happens to the job.

    What rollbacks have set aside stays for an hour, and comes on top.
    """
    chain = (1 + FULL_EVERY // PATCH_EVERY) * (STATE_BYTES + num_hosts * _METADATA)
    # Chains that fell due, two that restarts caused, one that the newest patch is on, one from
    # before any approximate recovery, and two being written. A generation of snapshots is at most
    # twice the state. A recovery adds one to the two, and a frozen job two more.
    return (KEEP + 6) * chain, 5 * (2 * STATE_BYTES + 2 * num_hosts * _METADATA)


class Soak:
    """Runs in an empty `folder` and `store`. The first broken promise raises `SoakError`."""

    def __init__(
        self,
        folder: Path,
        store: Store,
        num_hosts: int,
        rng: random.Random,
        patience: float,
        in_place: bool = False,
        spares: int = 0,
    ) -> None:
        self._folder, self._store, self._rng, self._spares = folder, store, rng, spares
        self._in_place = in_place or bool(spares)
        self._everyone = [f"host-{n}" for n in range(num_hosts + spares)]
        self._results, self._promises = Results(), Promises(min(num_hosts - 1, 1))
        self._watch = _Watch(folder / "events.jsonl", self._promises, self._results, patience)
        self._job: Job | None = None
        self._frozen: Job | None = None
        self._crashes_left = 0

    def run(self, num_kills: int, progress: Callable[[int], None]) -> Results:
        self._store.files("")  # So that storage that does not work says so itself.
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._frozen and self._frozen.close())
            stack.callback(lambda: self._job and self._job.close())
            reader = Life(_READER, self._folder, self._store.root)
            launch = forked(self._folder / "ranks.log", _soak_worker.read, reader)
            (self._watch.reader,), _ = stack.enter_context(running(launch, ["reader"], 0))
            hosts = self._everyone
            for number in range(num_kills):
                hosts = self._end_by_accident(self._begin(number, hosts))
                self._results.kills += 1
                self._check_storage()
                progress(self._results.kills)
            job = self._begin(num_kills, hosts)
            self._watch.wait(job.ranks, lambda: self._watch.num_saves > FULL_EVERY)
        return self._results

    def _begin(self, number: int, hosts: list[str]) -> Job:
        self._watch.follow(number)
        draws = (self._rng.random() < chance for chance in (_QUANTISE, _ROLL_BACK))
        life = Life(number, self._folder, self._store.root, *draws)
        if self._job:
            self._job.go_on(life)
            self._results.accidents["restarts in place"] += 1
        else:
            self._job = Job(life, hosts, in_place=self._in_place, spares=self._spares)
        self._wake_frozen(self._job.ranks)
        return self._job

    def _end_by_accident(self, job: Job) -> list[str]:
        """Returns the hosts of the next life."""
        rng, hosts, wiped, is_running = self._rng, job.hosts, [], False
        self._results.moments[self._await_moment(job.ranks)] += 1
        if self._watch.num_saves and not self._in_place and rng.random() < _SIGNAL:
            self._interrupt(job)
            wiped = rng.sample(hosts, rng.randrange(len(hosts) + 1))
        elif self._watch.has_restored and rng.random() < _FREEZE:
            job.freeze()
            self._frozen, self._job = job, None
            self._results.accidents["frozen and woken"] += 1
        else:
            seated = job.seated(self._watch.patience)
            count = rng.choice([1, 1, 1, min(2, len(seated)), len(seated)])
            victims, is_running = rng.sample(seated, count), self._in_place
            has_children = self._in_place and self._watch.has_restored
            job.kill(victims, only_children=(only_children := has_children and rng.random() < 0.5))
            is_wiped = not only_children if self._spares else rng.random() < 0.75
            wiped = [hosts[victim] for victim in victims] * is_wiped
        time.sleep(rng.uniform(0.02, 0.1))  # The others go on until the scheduler notices.
        may_shrink = len(self._everyone) > 2 and not self._spares
        absent = wiped[:1] if may_shrink and rng.random() < 0.25 else []
        left = [host for host in self._everyone if host not in absent]
        if is_running:
            job.await_keepers(self._watch.patience)
        if self._job and not (is_running and set(left) == set(hosts)):
            job.close()
            self._job = None
        self._watch.read()
        for host in wiped:
            shutil.rmtree(self._folder / "local" / host, ignore_errors=True)
        self._promises.wiped.update(wiped)
        if (
            self._spares and not wiped
        ):  # A living host may lose its seat, and its snapshots with it.
            self._promises.wiped.update(f"{self._results.kills}.{n}" for n in range(self._spares))
        return rng.sample(left, len(left))

    def _interrupt(self, job: Job) -> None:
        """Whichever ranks get the signal, the last step that any has saved must become durable."""
        name, everyone = self._rng.choice(list(_SIGNALS)), range(len(job.hosts))
        victims = self._rng.sample(everyone, self._rng.choice([1, len(everyone)]))
        step = self._results.last_step
        statuses = job.interrupt(victims, _SIGNALS[name], self._watch.patience)
        if name == "SIGTERM" and STOPPED_STATUS not in statuses:
            raise SoakError(f"Crash: the ranks answered SIGTERM with the statuses {statuses}")
        self._watch.read()
        self._promises.full = max(self._promises.full, step)
        self._results.accidents[name] += 1

    def _wake_frozen(self, ranks: Sequence[Rank]) -> None:
        """Once its successor has claimed the directory, a job that wakes must fail by itself."""
        if self._frozen is None:
            return
        watch, frozen, num_saves = self._watch, self._frozen, self._rng.randrange(1, 5)
        watch.wait(ranks, lambda: watch.num_saves >= num_saves)
        frozen.wake()
        deadline = time.monotonic() + watch.patience

        def has_failed() -> bool:
            if time.monotonic() > deadline:
                raise SoakError("No fence: a woken job went on saving beside its successor")
            return frozen.has_failed()

        watch.wait(ranks, has_failed)
        frozen.close()
        self._frozen = None

    def _await_moment(self, ranks: Sequence[Rank]) -> str:
        rng, watch = self._rng, self._watch
        if not self._crashes_left and rng.random() < _CRASH_LOOP:
            self._crashes_left = 2 * KEEP
            self._results.accidents["crash loops"] += 1
        if self._crashes_left:
            self._crashes_left -= 1
            watch.wait(ranks, lambda: self._promises.committed_by == watch.life)
            return "just after the first commit"
        (moment,) = rng.choices(list(_MOMENTS), list(_MOMENTS.values()))
        if watch.has_restored:  # It has already outlasted a frozen job.
            moment = "later"
        if moment == "starting or restoring":
            time.sleep(rng.uniform(0.4, 1) * watch.startup)
        else:
            count = rng.randrange(2, FULL_EVERY + 4) if moment == "later" else rng.randrange(2)
            watch.wait(ranks, lambda: watch.has_restored and watch.num_saves >= count)
            time.sleep(rng.uniform(0, 0.2))
        return moment

    def _check_storage(self) -> None:
        store = self._store
        if self._promises.last_due is not None:
            info = inspect_directory(store.root, quick=True)
            self._promises.check_kept([chain.step for chain in info.chains] + info.aside_steps)
        durable = sum(in_parallel(lambda key: len(store.read(key) or b""), store.files(""), 4))
        history = read_history(Catalog(store))
        aside = {x.name: x.size for n in history.aside for x in history.chains.get(n, ())}
        durable -= sum(aside.values()) + len(aside) * len(self._everyone) * _METADATA
        sizes, limits = (
            (durable, size_on_disk(self._folder / "local")),
            disk_limits(len(self._everyone)),
        )
        for name, size, limit in zip(("durable", "local"), sizes, limits, strict=True):
            if size > limit:
                raise SoakError(f"Growth: {name} holds {size:,} bytes, over the bound of {limit:,}")
        self._results.sizes.append(sizes)


class _Watch:
    """Follows what the reader and the job's current life report."""

    def __init__(self, feed: Path, promises: Promises, results: Results, patience: float) -> None:
        feed.touch()
        self._feed, self._offset = feed, 0
        self._promises, self._results, self.patience = promises, results, patience
        self.reader: Rank | None = None
        self.startup = 1.0  # How long the last restore took to come.
        self.follow(0)

    def follow(self, life: int) -> None:
        self.life, self.has_restored, self.num_saves = life, False, 0
        self._begun, self._has_rolled_back = time.monotonic(), False

    def read(self) -> bool:
        """Take in the new events, and say whether the job had any."""
        with self._feed.open("rb") as feed:
            feed.seek(self._offset)
            lines = [line for line in feed if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        events = [x for x in map(json.loads, lines) if x["life"] in (self.life, _READER)]
        for event in events:
            self._promises.note(event)
            self._count(event)
        return any(event["life"] == self.life for event in events)

    def wait(self, ranks: Sequence[Rank], is_done: Callable[[], bool]) -> None:
        heard = time.monotonic()
        while not is_done():
            heard = time.monotonic() if self.read() else heard
            if any(rank.poll() is not None for rank in ranks):
                raise SoakError("Crash: a rank ended without being killed")
            if self.reader and self.reader.poll() is not None:
                raise SoakError("Crash: the reader of the live run failed")
            if time.monotonic() - heard > self.patience:
                raise SoakError(f"Hang: no rank got any further for {self.patience:g} s")
            time.sleep(0.01)

    def _count(self, event: dict) -> None:
        if "saved" in event:
            self.num_saves = event["saved"] - self._promises.restored
            self._results.last_step = event["saved"]
        elif "read" in event:
            self._results.accidents["restores by a reader"] += 1
        elif "rolled_back" in event and not self._has_rolled_back:
            self._has_rolled_back = True
            self._results.accidents["rollbacks"] += 1
        elif "restored" in event and not self.has_restored:
            self.has_restored, self.startup = True, time.monotonic() - self._begun
            self._results.sources[event["source"]] += 1
