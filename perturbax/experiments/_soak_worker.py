"""The soak test's processes. The state is a function of the step, so any restore can be checked."""

import contextlib
import dataclasses
import itertools
import json
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from jax.sharding import Mesh, NamedSharding

import perturbax as px

FULL_EVERY, PATCH_EVERY, KEEP, BITS = 12, 2, 2, 8
_SHAPE = 840, 64  # Any number of hosts up to 8 divides it.
STATE_BYTES = 2 * 4 * _SHAPE[0] * _SHAPE[1]
_READER_PAUSE = 1.0
_ROUNDING = 0.05  # Of a patch. Two steps' values differ by 0.67 on average.


@dataclasses.dataclass(frozen=True)
class Life:
    """One start of the job, or the reader that runs beside them all."""

    number: int
    folder: Path  # For snapshots, events and the log.
    directory: str
    quantises: bool = False  # Or else its patches are exact, and need no time to compile.
    rolls_back: bool = False

    def record(self, **event: Any) -> None:
        with (self.folder / "events.jsonl").open("ab", buffering=0) as events:
            events.write(json.dumps({"life": self.number, **event}).encode() + b"\n")

    def manager(self, **options: Any) -> px.Manager:
        policy = px.checkpoint.delta(BITS) if self.quantises else px.checkpoint.round_robin(1)
        intervals: dict[str, Any] = {"full_every": FULL_EVERY, "patch_every": PATCH_EVERY}
        return px.Manager(self.directory, policy=policy, keep=KEEP, **intervals | options)


def _values(step: int) -> dict[str, Any]:
    rng = np.random.default_rng(step)
    w, momentum = rng.uniform(-1, 1, (2, *_SHAPE)).astype(np.float32)
    shared = rng.uniform(-1, 1, _SHAPE[1]).astype(np.float32)
    counters = {"step": np.int32(step), "draws": rng.integers(2**31, size=_SHAPE[0], dtype="i4")}
    return {"params": {"w": w, "shared": shared}, "momentum": {"w": momentum}, **counters}


def _state(step: int, mesh: Mesh) -> Any:
    def place(x: np.ndarray) -> jax.Array:
        sharding = NamedSharding(mesh, jax.P("hosts") if x.shape[:1] == _SHAPE[:1] else jax.P())
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index or ()])

    return jax.tree.map(place, _values(step))


def find_wrong(state: Any, report: px.Report) -> list[str]:
    """The leaves with a shard that is not what `report` says it is."""
    wrong = ["extra"] * any(x != [report.step, report.extras[0][1]] for x in report.extras)
    truths = map(jax.tree.leaves, map(_values, (report.step, report.step - report.stale_steps)))
    for (path, x), new, old in zip(jax.tree.leaves_with_path(state), *truths, strict=True):
        for shard in x.addressable_shards:
            found = np.asarray(shard.data)
            right = found == new[shard.index]
            if not report.exact and found.dtype == np.float32:
                right |= np.abs(found - old[shard.index]) < _ROUNDING
            if not right.all():
                wrong.append(jax.tree_util.keystr(path))
    return wrong


def write(life: Life) -> None:
    """One rank of the job: it saves without pause, until it is killed or fails."""
    _write(life, _start())


def write_in_place(gate: Path) -> None:
    """The same under a keeper. Each child waits for its `Life` to appear in the file `gate`."""
    mesh = _start(restarts=sys.maxsize)
    while True:
        with contextlib.suppress(FileNotFoundError):
            life = msgspec.json.decode(gate.read_bytes(), type=Life, dec_hook=lambda _, x: Path(x))
            break
        time.sleep(0.01)
    # A second child for one life means a crash, which a restart must not hide.
    gate.with_name(f"{gate.name}-{life.number}-{jax.process_index()}").touch(exist_ok=False)
    _write(life, mesh)


def _write(life: Life, mesh: Mesh) -> None:
    with life.manager(local_dir=life.folder / "local", snapshot_every=1) as manager:
        _train(life, manager, mesh)


def _train(life: Life, manager: px.Manager, mesh: Mesh) -> None:
    """It leaves SIGTERM and Ctrl-C to the Manager."""
    step = _restore(life, "restored", manager, mesh).step
    if life.rolls_back:
        with contextlib.suppress(px.InputError):  # There may be no such step.
            step = _restore(
                life, "rolled_back", manager, mesh, (step // FULL_EVERY - 1) * FULL_EVERY
            ).step
    try:
        for done in itertools.count(step + 1):
            state = _state(done, mesh)
            manager.save(done, state, extra=[done, life.number])
            metrics = manager.metrics
            own = {
                x: metrics[f"{x}/step"] if metrics[f"{x}/count"] else -1 for x in ("full", "patch")
            }
            life.record(saved=done, **own)
    except px.PerturbaxError as error:
        life.record(failed=type(error).__name__)
        raise


def read(life: Life) -> None:
    """A job of its own that restores from the live run again and again."""
    mesh = _start()
    while True:
        with life.manager() as manager:
            _restore(life, "read", manager, mesh)
        time.sleep(_READER_PAUSE)


def _start(restarts: int = 0) -> Mesh:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)  # Each life compiles, and is short.
    warnings.filterwarnings("ignore", "Saving step .* rolls the run back")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    px.initialize(restarts=restarts)
    return Mesh(np.array(jax.devices()), ("hosts",))


def _restore(
    life: Life, event: str, manager: px.Manager, mesh: Mesh, step: int | None = None
) -> px.Report:
    state, report = manager.restore(_state(0, mesh), step=step)
    life.record(
        **{event: report.step},
        source=report.source,
        exact=report.exact,
        saved_by=report.extras[0][1] if report.extras else -1,
        wrong=find_wrong(state, report),
        damage=manager.metrics["restore/damage"],
    )
    return report
