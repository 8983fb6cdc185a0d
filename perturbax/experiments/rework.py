"""`reproduce partial-recovery` and `reproduce priority`: run the trials, and sum them up."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perturbax.experiments import _recovery, _rework_figures, pairs
from perturbax.experiments._journal import Journal, fingerprint
from perturbax.experiments.results import write_results
from perturbax.faults.cost import half_width

Track = Callable[[Sequence[Any], str], Iterable[Any]]


def reproduce(
    experiment: str,
    names: Sequence[str],
    data: Path | None,
    out: Path,
    *,
    trials: int,
    examples: int | None,
    seed: int,
    track: Track,
) -> dict[str, Any]:
    """Run whichever trials `out` does not hold yet, and write the results and the figure."""
    # All data are read first, so that a missing file does not stop the run an hour in.
    models = {name: pairs.load(name, data, examples) for name in names}
    results = {}
    for name, model in models.items():
        pair = pairs.PAIRS[name]
        settings = {"seed": seed, "examples": pair.examples if examples is None else examples}
        journal = Journal(out / "trials" / f"{name}.jsonl", settings | {"data": fingerprint(model)})
        wanted = _recovery.conditions(experiment, pair)
        runner = _recovery.Experiment(pair, model, seed)
        for number in track(range(trials), name):
            held = journal.get(str(number))
            if held is None or any(condition.name not in held["runs"] for condition in wanted):
                journal.put(str(number), runner.trial(number, wanted))
        records = [journal.get(str(number)) for number in range(trials)]
        results[name] = settings | {"evenness": runner.evenness()} | summarize(records, wanted)
        write_results(out, experiment, {"models": results})
    _rework_figures.draw(out, experiment, results)
    return results


def summarize(records: list[dict], wanted: Sequence[_recovery.Condition]) -> dict[str, Any]:
    """The mean rework of each condition, and how much less that is than full recovery's.

    A run that was given up has no cost, so the means of its condition are NaN.
    """

    def column(field: str) -> np.ndarray:
        return np.array([record[field] for record in records], float)

    full, fault_free = column("full_recovery"), column("fault_free")
    conditions = {}
    for condition in wanted:
        runs = [record["runs"][condition.name] for record in records]
        ends = np.array([math.nan if run["end"] is None else run["end"] for run in runs])
        costs = ends - fault_free
        whole = np.ceil(ends) - np.ceil(fault_free)
        norms = np.array([run["norm"] for run in runs])
        conditions[condition.name] = {
            **condition._asdict(),
            "rework": _interval(costs),
            "reduction": _reduction(costs, full),
            "median_rework": np.median(costs),
            "reduction_in_whole_iterations": _reduction(whole, full),
            "norm_reduction": _reduction(norms, column("full_norm")),
            "unconverged": int(np.isnan(ends).sum()),
            "costs": costs.round(4),
        }
    return {
        "trials": len(records),
        "target": column("target").mean(),
        "fault_free_iterations": fault_free.mean(),
        "failures": column("failure").astype(int),
        "full_recovery": _interval(full),
        "conditions": conditions,
    }


def _interval(samples: np.ndarray) -> dict[str, float]:
    return {"mean": float(samples.mean()), "margin": half_width(samples)}


def _reduction(samples: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """One less the ratio of paired means, with its interval by the delta method."""
    if not reference.any():
        return {"mean": math.nan, "margin": math.nan}
    ratio = float(samples.mean() / reference.mean())
    return {
        "mean": 1 - ratio,
        "margin": half_width((samples - ratio * reference) / reference.mean()),
    }
