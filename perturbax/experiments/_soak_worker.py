"""One rank of the soak test. The state is a function of the step, so any restore can be checked."""

import itertools
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

import perturbax as px

FULL_EVERY, PATCH_EVERY, KEEP, BITS = 12, 2, 2, 8
_SHAPE = 840, 64  # Any number of hosts up to 8 divides it.
STATE_BYTES = 2 * 4 * _SHAPE[0] * _SHAPE[1]
_ROUNDING = 0.05  # Of a patch. Two steps' values differ by 0.67 on average.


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
    wrong = [] if report.extras == (report.step,) * len(report.extras) else ["extra"]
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


def main(folder: Path) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_disable_most_optimizations", True)  # Each life compiles, and is short.
    px.initialize()
    mesh = Mesh(np.array(jax.devices()), ("hosts",))
    events = os.open(folder / "events.jsonl", os.O_WRONLY | os.O_APPEND)

    def record(**event: Any) -> None:
        os.write(events, json.dumps(event).encode() + b"\n")

    manager = px.Manager(
        folder / "durable",
        full_every=FULL_EVERY,
        policy=px.checkpoint.delta(BITS),
        patch_every=PATCH_EVERY,
        keep=KEEP,
        local_dir=folder / "local",
    )
    state, report = manager.restore(_state(0, mesh))
    record(
        restored=report.step,
        source=report.source,
        exact=report.exact,
        wrong=find_wrong(state, report),
        damage=manager.metrics["restore/damage"],
    )
    for step in itertools.count(report.step + 1):
        manager.save(step, _state(step, mesh), extra=step)
        done = manager.metrics
        record(saved=step, full=done["full/step"], patch=done["patch/step"])
