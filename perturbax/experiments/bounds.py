"""`reproduce bounds`: the measured cost of faults beside the bound on it."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from perturbax import bounds, faults
from perturbax.experiments import pairs
from perturbax.experiments._journal import Journal, fingerprint
from perturbax.experiments._recovery import advance
from perturbax.experiments.results import new_figure, save_figure, write_results
from perturbax.experiments.rework import Track
from perturbax.faults.cost import known
from perturbax.models import lda
from perturbax.models.quadratic import Quadratic

MODELS = "quadratic", "mlr-mnist", "mlr-covertype", "lda-20news", "lda-reuters"


@dataclasses.dataclass(frozen=True)
class _Study:
    """A run that is about to be perturbed. The steps before `skipped` are shared by all trials."""

    rate: float
    initial_error: float
    limit: int  # Where a run is given up.
    skipped: int
    state: Any  # After `skipped` steps.
    step: Callable[[jax.Array, Any], Any]
    loss: Callable[[Any], Any]
    target: float
    injectors: dict[str, faults.Injector]
    batch: int  # Trials run, and kept, at a time.
    distance: Callable[[Any, Any], Any] | None = None
    worst_rate: float | None = None  # Of the fault-free run's steps, if all of them contract.


def reproduce(
    names: Sequence[str],
    data: Path | None,
    out: Path,
    *,
    trials: int | None,
    examples: int | None,
    seed: int,
    track: Track,
) -> dict[str, Any]:
    """Run whichever trials `out` does not hold yet, and write the results and the figures."""
    models = {name: pairs.load(name, data, examples) for name in names if name != "quadratic"}
    results = {}
    for name in names:
        model = models.get(name)
        settings = {"seed": seed, "data": fingerprint(model)}
        journal = Journal(out / "trials" / f"bounds-{name}.jsonl", settings)
        key = jax.random.key(seed)
        with jax.enable_x64(name == "quadratic"):
            study = _quadratic(key) if model is None else _trained(key, name, model)
            count = trials or (1000 if model is None else 100)
            results[name] = _run(name, study, key, count, journal, track)
        write_results(out, "bounds", {"models": results})
        _draw(out, name, results[name])
    return results


def _quadratic(key: jax.Array) -> _Study:
    """Four equal curvatures, so that the fault-free run contracts at exactly the rate."""
    model = Quadratic(jnp.ones(4), jnp.arange(1.0, 5.0), 0.01)
    rate, state = float(model.rate), model.init(key)

    def sized(make: Callable[[Any], faults.Fault], low: float, high: float) -> faults.Fault:
        return _drawn(lambda u: make(low * (high / low) ** u))

    away = sized(lambda norm: faults.adversarial(norm, model.optimum), 1e-4, 0.5)
    injectors = {
        "random": faults.inject(sized(faults.random, 1e-4, 0.5), faults.at_step(500)),
        "adversarial": faults.inject(away, faults.at_step(500)),
        "repeated": faults.inject(sized(faults.random, 1e-4, 1e-2), faults.with_probability(0.001)),
    }
    return _Study(rate, 1.0, 6000, 0, state, model.step, model.error, rate**999.5, injectors, 1000)


def _trained(key: jax.Array, name: str, model: Any) -> _Study:
    """One fault half way to the target. The end of a much longer run stands for the optimum."""
    is_lda = isinstance(model, lda.Lda)
    iterations, total = (pairs.PAIRS[name].iterations, 150) if is_lda else (100, 1000)
    start, run = jax.random.split(key)
    states, losses = [model.init(start)], [np.inf]
    for done in range(1, total + 1):
        state, loss = advance(model, run, done, states[-1])
        states.append(state)
        losses.append(loss)
    if is_lda:
        # A sampler never settles, so its optimum is the mean of its last states.
        optimum = {"counts": jnp.mean(jnp.stack([x["counts"] for x in states[-50:]]), axis=0)}
        distance = lambda a, b: jnp.sum(lda.distance("", a["counts"], b["counts"]))  # noqa: E731
        kinds = {"reset": lambda u: faults.lose_blocks(u, states[0], ties=lda.ties)}
    else:
        optimum = states[-1]
        distance = lambda a, b: jnp.linalg.norm(a - b)  # noqa: E731
        # Up to the size of a reset of everything.
        most = distance(states[iterations // 2], states[0])
        kinds = {
            "random": lambda u: faults.random(u * most),
            "adversarial": lambda u: faults.adversarial(u * most, optimum),
            "reset": lambda u: faults.reset(states[0], u),
        }
    errors = [float(distance(state, optimum)) for state in states[: iterations + 1]]
    injectors = {
        kind: faults.inject(_drawn(make), faults.at_step(1)) for kind, make in kinds.items()
    }
    skipped, target = iterations // 2 - 1, float(losses[iterations])
    return _Study(
        bounds.estimate_rate(errors),
        errors[0],
        3 * iterations,
        skipped,
        states[skipped],
        model.step,
        model.loss,
        target,
        injectors,
        10 if is_lda else 20,
        distance,
        bounds.estimate_rate(errors, worst=True) if np.all(np.diff(errors) < 0) else None,
    )


def _drawn(make: Callable[[jax.Array], faults.Fault]) -> faults.Fault:
    """The fault that `make` makes of a number drawn from [0, 1)."""

    def fault(key: jax.Array, state: Any) -> Any:
        size, rest = jax.random.split(key)
        return make(jax.random.uniform(size))(rest, state)

    return fault


def _run(
    name: str, study: _Study, key: jax.Array, count: int, journal: Journal, track: Track
) -> dict[str, Any]:
    rows: dict[str, list] = {kind: [] for kind in study.injectors}
    work = [(kind, first) for kind in rows for first in range(0, count, study.batch)]
    for kind, first in track(work, name):
        size = min(study.batch, count - first)
        entry = f"{kind} {first}"
        if len(journal.get(entry) or []) < size:
            journal.put(entry, _measure(study, kind, jax.random.fold_in(key, first), size))
        rows[kind] += journal.get(entry)[:size]
    return {
        "rate": study.rate,
        "worst_rate": study.worst_rate,
        "initial_error": study.initial_error,
        "target": study.target,
        "faults": {kind: _summarize(study, found) for kind, found in rows.items()},
    }


def _measure(study: _Study, kind: str, key: jax.Array, count: int) -> list[dict[str, Any]]:
    trials = faults.run_trials(
        key,
        study.state,
        study.step,
        study.injectors[kind],
        loss=study.loss,
        target=study.target,
        max_steps=study.limit - study.skipped,
        num_trials=count,
        distance=study.distance,
    )
    norms = np.pad(trials.norms, ((0, 0), (study.skipped, 0)))
    ends, fault_free = known(trials.steps), known(trials.fault_free_steps)
    columns = {
        "cost": ends - fault_free,
        "whole_cost": np.ceil(ends) - np.ceil(fault_free),
        "bound": bounds.iteration_cost(study.rate, study.initial_error, norms),
        "size": np.exp(bounds.log_discounted_size(study.rate, norms)) / study.initial_error,
        "unconverged": ~np.isfinite(trials.costs),
    }
    return [{name: x[i].item() for name, x in columns.items()} for i in range(count)]


def _summarize(study: _Study, rows: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    # A run that was given up has no cost, so no mean or greatest cost is known either.
    cost, whole = np.where(columns["unconverged"], np.nan, [columns["cost"], columns["whole_cost"]])
    bound = columns["bound"]
    large = whole >= 100
    at_worst = {}
    if study.worst_rate:
        norms = np.zeros((len(rows), study.skipped + 2))  # The one fault follows the next step.
        norms[:, -1] = columns["size"] * study.rate ** (study.skipped + 1)
        worst = bounds.iteration_cost(study.worst_rate, 1, norms)
        at_worst = {
            "mean_bound_at_worst_rate": worst.mean(),
            "greatest_excess_at_worst_rate": (whole - worst).max(),
            "bounds_at_worst_rate": worst,
        }
    return at_worst | {
        "trials": len(rows),
        "mean_cost": cost.mean(),
        "mean_bound": bound.mean(),
        "greatest_excess": (whole - bound).max(),
        "num_over_by_more_than_one": None
        if np.isnan(whole).any()
        else int(np.sum(whole - bound > 1)),
        "widest_gap_at_cost_100_or_more": np.abs(1 - whole[large] / bound[large]).max()
        if large.any()
        else None,
        "unconverged": int(columns["unconverged"].sum()),
        "costs": cost,
        "bounds": bound,
        "sizes": columns["size"],
    }


def _draw(out: Path, name: str, result: dict[str, Any]) -> None:
    kinds = result["faults"]
    figure, panels = new_figure(1, len(kinds), panel=(3.4, 2.7), sharey=True)
    for axes, (kind, found) in zip(panels, kinds.items(), strict=True):
        order = np.argsort(found["sizes"])
        axes.scatter(found["sizes"], found["costs"], s=8, label="trials")
        axes.plot(found["sizes"][order], found["bounds"][order], "k", linewidth=1, label="bound")
        if (worst := found.get("bounds_at_worst_rate")) is not None:
            axes.plot(found["sizes"][order], worst[order], "k:", label="at the worst rate")
        if name == "quadratic":
            axes.set_xscale("symlog", linthresh=0.1)
        missing = f"\n{found['unconverged']} never converged" if found["unconverged"] else ""
        axes.set_title(f"{name}, {kind}{missing}", fontsize=10)
        axes.set_xlabel("Discounted size / initial error")
    panels[0].set_ylabel("Iteration cost")
    panels[0].legend()
    save_figure(out, f"bounds-{name}", figure)
