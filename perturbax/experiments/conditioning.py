"""Why the weights are random, and what each scheme survives."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from perturbax import codes
from perturbax.experiments.results import new_figure, save_figure, write_results

NUM_DATA, MAX_LOST = 64, 8
NUM_HOSTS, GROUP_SIZE, MAX_FAILURES = 120, 15, 30
WEIGHTS = {"gaussian": codes.gaussian, "vandermonde": codes.vandermonde, "cauchy": codes.cauchy}


def reproduce(out: Path, trials: int, seed: int, report: Callable[[str], None]) -> dict[str, Any]:
    """Write `results.json` and `conditioning.png` to `out`."""
    weights = {name: _measure(make, trials, seed) for name, make in WEIGHTS.items()}
    schemes = {
        scheme.name: {
            "scheme": repr(scheme),
            "memory_overhead": scheme.memory_overhead,
            "survival": [scheme.survival_probability(k) for k in range(MAX_FAILURES + 1)],
        }
        for scheme in _schemes()
    }
    results = {
        "settings": {"num_data": NUM_DATA, "trials": trials, "seed": seed},
        "num_lost": list(range(1, MAX_LOST + 1)),
        "weights": weights,
        "bound_log10_condition": [_bound(count) for count in range(1, MAX_LOST + 1)],
        "num_failures": list(range(MAX_FAILURES + 1)),
        "schemes": schemes,
    }
    write_results(out, "conditioning", results)
    save_figure(out, "conditioning", _plot(results))
    for name, found in weights.items():
        report(
            f"{name:12} {MAX_LOST} of {NUM_DATA} lost: log10 condition number "
            f"{found['mean_log10_condition'][-1]:.1f} on average, "
            f"{found['max_log10_condition'][-1]:.1f} at worst"
        )
    return results


def _measure(make: Callable[[int, int], codes.Code], trials: int, seed: int) -> dict[str, list]:
    """With as many shards lost as there are checksums: conditioning, and the error it causes."""
    rng, rows = np.random.default_rng(seed), []
    shards = rng.standard_normal((NUM_DATA, 16))
    for count in range(1, MAX_LOST + 1):
        code, conditions, errors = make(NUM_DATA, count), [], []
        stripe = np.vstack([shards, code.matrix @ shards])
        for _ in range(trials):
            lost = np.sort(rng.choice(NUM_DATA, count, replace=False))
            # `decode` would refuse the worst of these, and clip the errors of others.
            matrix, sources = code.decoding_matrix(lost)
            conditions.append(math.log10(code.condition_number(lost)))
            errors.append(np.abs(matrix @ stripe[list(sources)] - shards[lost]).max())
        rows.append((np.mean(conditions), max(conditions), np.median(errors), max(errors)))
    keys = "mean_log10_condition", "max_log10_condition", "median_error", "max_error"
    return dict(zip(keys, np.transpose(rows).tolist(), strict=True))


def _bound(count: int) -> float:
    """Chen and Dongarra's bound on the mean log10 condition number of a square Gaussian matrix."""
    return (math.log(count) + 2.258) / math.log(10)


def _schemes() -> list[codes.Scheme]:
    return [
        codes.mirroring(NUM_HOSTS),
        codes.ring(NUM_HOSTS),
        codes.pairs(NUM_HOSTS),
        codes.checksum(NUM_HOSTS),
        codes.grouped_checksum(NUM_HOSTS, GROUP_SIZE),
        codes.weighted_checksum(NUM_HOSTS, 5),
        codes.grouped_weighted_checksum(NUM_HOSTS, GROUP_SIZE, 5),
    ]


def _plot(results: dict[str, Any]) -> Any:
    figure, (condition, error, survival) = new_figure(1, 3, panel=(4.2, 3.7))
    counts = results["num_lost"]
    for name, found in results["weights"].items():
        (line,) = condition.plot(counts, found["mean_log10_condition"], marker="o", label=name)
        shade = {"color": line.get_color(), "alpha": 0.15, "linewidth": 0}
        condition.fill_between(
            counts, found["mean_log10_condition"], found["max_log10_condition"], **shade
        )
        error.semilogy(counts, found["median_error"], marker="o", label=name)
        error.fill_between(counts, found["median_error"], found["max_error"], **shade)
    condition.plot(counts, results["bound_log10_condition"], "k--", label="bound, gaussian")
    lost = f"Checksums, and shards lost of {NUM_DATA}"
    condition.set(xlabel=lost, ylabel="log10 condition number (mean to worst)")
    error.set(xlabel=lost, ylabel="Error in float64 (median to worst)")
    for name, found in results["schemes"].items():
        label = f"{name}, +{found['memory_overhead']:.0%}"
        survival.plot(results["num_failures"], found["survival"], label=label)
    survival.set(xlabel=f"Failures, with {NUM_HOSTS} compute hosts", ylabel="Chance of surviving")
    for ax in (condition, error):
        ax.legend(frameon=False, fontsize="small")
    figure.legend(
        *survival.get_legend_handles_labels(),
        title="Scheme, extra memory",
        loc="outside right center",
        frameon=False,
        fontsize="small",
    )
    return figure
