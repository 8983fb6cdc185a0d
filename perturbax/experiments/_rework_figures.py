"""The figures of the recovery experiments, a panel for each pair."""

from pathlib import Path
from typing import Any

from perturbax.experiments import _recovery
from perturbax.experiments.results import new_figure, save_figure


def draw(out: Path, experiment: str, results: dict[str, Any]) -> None:
    columns = min(len(results), 4)
    panel = (3.0, 2.7) if columns > 2 else (5.0, 3.6)
    figure, panels = new_figure(-(-len(results) // columns), columns, panel=panel)
    for axes, (name, result) in zip(panels, results.items(), strict=False):
        full = result["full_recovery"]["mean"]
        axes.axhline(full, color="black", linestyle="--", label="full recovery")
        axes.axhline(0, color="gray", linewidth=0.5)
        (_partial if experiment == "partial-recovery" else _priority)(axes, result["conditions"])
        axes.set_title(f"{name}, {result['trials']} trials", fontsize=10)
    for axes in panels[::columns]:
        axes.set_ylabel("Rework (iterations)")
    for axes in panels[len(results) :]:
        axes.remove()
    legend = {}
    for axes in panels[: len(results)]:
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(
        legend.values(), legend, loc="outside upper center", ncols=5 if columns > 1 else 3
    )
    save_figure(out, experiment, figure)


def _partial(axes: Any, conditions: dict[str, Any]) -> None:
    means, margins = _rework(conditions, _recovery.PARTIAL)
    axes.bar(["1/4", "1/2", "3/4"], means, yerr=margins, capsize=3, label="partial recovery")
    axes.set_xlabel("Share lost")


def _priority(axes: Any, conditions: dict[str, Any]) -> None:
    for i, policy in enumerate(_recovery.POLICIES):
        line = [_recovery.PARTIAL[1], *(c for c in _recovery.PRIORITY if c.policy == policy)]
        means, margins = _rework(conditions, line)
        places = [x + 0.06 * (i - 1) for x in range(4)]
        axes.errorbar(places, means, margins, marker="o", markersize=4, capsize=2, label=policy)
    if _recovery.DELTA.name in conditions:
        means, margins = _rework(conditions, [_recovery.DELTA])
        axes.errorbar([3.2], means, margins, fmt="D", markersize=4, capsize=2, label="delta(4)")
    axes.set_xticks(range(4), ["1", "1/2", "1/4", "1/8"])
    axes.set_xlabel("Share saved at a time")


def _rework(conditions: dict[str, Any], wanted: list) -> tuple[list[float], list[float]]:
    reworks = [conditions[condition.name]["rework"] for condition in wanted]
    # One trial has no interval.
    margins = [x["margin"] if x["margin"] < float("inf") else 0.0 for x in reworks]
    return [x["mean"] for x in reworks], margins
