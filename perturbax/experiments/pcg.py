"""Conjugate gradient through simultaneous failures, with diskless checkpoints.

The experiment of Chen et al., "Fault Tolerant High Performance Computing by a Coding Approach",
with a device in place of each process.
"""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.sharding import Mesh

from perturbax import codes
from perturbax.errors import InputError
from perturbax.experiments.results import new_figure, save_figure, write_results
from perturbax.models import pcg

CODES = {"exact": codes.exact, "gaussian": codes.gaussian}
PAPER = {"checkpoint_overhead": 0.02, "recovery_overhead": 0.01, "residuals": [2.7e-6, 4.5e-6]}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The size of the experiment."""

    num_shards: int
    max_failures: int
    iterations: int
    interval: int  # Iterations between checkpoints.
    trials: int
    seed: int

    def __post_init__(self) -> None:
        if self.max_failures > self.num_shards:
            raise InputError(
                f"{self.max_failures} of {self.num_shards} shards cannot fail. "
                "Use more shards or fewer failures."
            )

    @property
    def failure_step(self) -> int:
        """Halfway through the run, and halfway between two checkpoints."""
        last_checkpoint = self.iterations // 2 // self.interval * self.interval
        return min(last_checkpoint + max(self.interval // 2, 1), self.iterations)


def reproduce(
    matrix: Path, out: Path, settings: Settings, report: Callable[[str], None]
) -> dict[str, Any]:
    """Run the experiment in float64, and write `results.json` and `pcg.png` to `out`."""
    block, devices = pcg.read_matrix(matrix), jax.devices()
    if len(devices) < (needed := settings.num_shards + settings.max_failures):
        raise InputError(
            f"The shards and their holders need {needed} devices, and JAX has {len(devices)}. "
            "Use fewer, or set JAX_PLATFORMS=cpu to simulate them."
        )
    out.mkdir(parents=True, exist_ok=True)  # Fail now, not after the runs.
    rng, runs = np.random.default_rng(settings.seed), []
    with jax.enable_x64():
        system = _build_system(block, devices[: settings.num_shards])
        reference = pcg.iterate(system, pcg.init(system), settings.iterations)
        fault_free = float(pcg.relative_residual(system, reference))
        report(f"No failure: relative residual {fault_free:.3g}")
        for count, trial in itertools.product(
            range(1, settings.max_failures + 1), range(settings.trials)
        ):
            lost = sorted(rng.choice(settings.num_shards, count, replace=False).tolist())
            holders = devices[settings.num_shards : settings.num_shards + count]
            for name, make in CODES.items():
                scheme = codes.weighted_checksum(settings.num_shards, count, code=make)
                coder = scheme.on_mesh(reference, "hosts", holders=holders)
                state, seconds = _solve_through_failure(system, coder, lost, settings)
                run = {
                    "code": name,
                    "failures": count,
                    "trial": trial,
                    "lost": lost,
                    "digits_lost": scheme.code.digits_lost(lost),
                    "residual": float(pcg.relative_residual(system, state)),
                    "identical": _bits(state) == _bits(reference),
                    "seconds": seconds,
                    "checkpoint_overhead": seconds["checkpoint"] / seconds["solve"],
                    "recovery_overhead": seconds["recovery"] / seconds["solve"],
                }
                runs.append(run)
                report(_summary(run))
    results = {
        "settings": {"matrix": matrix.name, **dataclasses.asdict(settings)},
        "unknowns": system.order,
        "failure_step": settings.failure_step,
        "devices": devices[0].device_kind,
        "paper": PAPER,
        "fault_free_residual": fault_free,
        "runs": runs,
    }
    write_results(out, "pcg", results)
    save_figure(out, "pcg", _plot(runs, fault_free))
    return results


def _build_system(block: scipy.sparse.csr_array, devices: list[Any]) -> pcg.System:
    """One copy of `block` per device, down the diagonal, with a solution of all ones.

    Each copy numbers its unknowns from another start. The spectrum is the same, but the shards
    differ, so a decode that mixed them up would show.
    """
    order = len(block.diagonal())
    shifts = (np.roll(np.arange(order), i * order // len(devices)) for i in range(len(devices)))
    matrix = scipy.sparse.block_diag([block[shift][:, shift] for shift in shifts], format="csr")
    mesh = Mesh(np.array(devices), ("hosts",))
    return pcg.shard_system(matrix, matrix @ np.ones(order * len(devices)), mesh)


def _solve_through_failure(
    system: pcg.System, coder: Any, lost: list[int], settings: Settings
) -> tuple[pcg.SolverState, dict[str, float]]:
    """The final state, and the seconds spent on each kind of work. Compilation is not counted."""
    seconds: dict[str, float] = collections.defaultdict(float)

    def timed(work: str, function: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*args))
        seconds[work] += time.perf_counter() - start
        return result

    state = pcg.init(system)
    jax.block_until_ready(pcg.iterate(system, coder.decode(state, coder.encode(state), lost), 1))
    for step in range(0, settings.iterations, settings.interval):
        saved, checksums = state, timed("checkpoint", coder.encode, state)
        end = min(step + settings.interval, settings.iterations)
        if step < settings.failure_step <= end:
            timed("rework", pcg.iterate, system, state, settings.failure_step - step)
            damaged = jax.block_until_ready(_wipe(saved, set(system.mesh.devices[lost])))
            state = timed("recovery", coder.decode, damaged, checksums, lost)
        state = timed("solve", pcg.iterate, system, state, end - step)
    return state, dict(seconds)


def _wipe(state: pcg.SolverState, devices: set[Any]) -> pcg.SolverState:
    """Overwrite all that these devices hold, their copies of the scalars included."""

    def wipe(leaf: jax.Array) -> jax.Array:
        garbage = np.nan if leaf.dtype.kind == "f" else -1
        shards = [
            jax.device_put(np.full(shard.data.shape, garbage, leaf.dtype), shard.device)
            if shard.device in devices
            else shard.data
            for shard in leaf.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)

    return jax.tree.map(wipe, state)


def _bits(state: pcg.SolverState) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in state]


def _summary(run: dict[str, Any]) -> str:
    note = "  bit-identical" if run["identical"] else ""
    return (
        f"{run['failures']} lost, {run['code']:8}  checkpoints {run['checkpoint_overhead']:.2%}  "
        f"recovery {run['recovery_overhead']:.2%}  residual {run['residual']:.3g}{note}"
    )


def _plot(runs: list[dict[str, Any]], fault_free: float) -> Any:
    figure, axes = new_figure(1, 3, panel=(3.5, 3.2), sharex=True)
    panels = [
        ("checkpoint_overhead", 100, "Checkpoints (% of solve time)"),
        ("recovery_overhead", 100, "Recovery (% of solve time)"),
        ("residual", 1 / (fault_free or 1), "Final residual / fault-free residual"),
    ]
    counts = sorted({run["failures"] for run in runs})
    for ax, (key, scale, label) in zip(axes, panels, strict=True):
        for name, marker in zip(CODES, "os", strict=True):
            own = [run for run in runs if run["code"] == name]
            means = [np.mean([r[key] for r in own if r["failures"] == count]) for count in counts]
            ax.plot(counts, scale * np.array(means), marker=marker, label=name)
        if key in PAPER:
            ax.axhline(scale * PAPER[key], color="grey", linestyle="--", label="paper, at most")
        else:
            ax.axhspan(0.5, 2, color="grey", alpha=0.15, label="within a factor of 2")
        ax.set(xlabel="Simultaneous failures", ylabel=label, xticks=counts)
        ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
        ax.legend(frameon=False, fontsize="small", loc="best" if key in PAPER else "lower left")
    return figure
