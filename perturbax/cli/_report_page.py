"""A run's report as one page, which loads nothing and runs nothing."""

import html
import io
import math
from collections.abc import Mapping, Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perturbax.cli._text import printable
from perturbax.formats import Trace
from perturbax.recovery import Account

_MOST_NUMBERED = 40  # Incidents, in the timeline.
_COLOURS = {
    "death": "#c0392b",
    "hang": "#8e44ad",
    "preemption": "#2471a3",
    "bad replica": "#a04000",
    "damaged file": "#566573",
    "rollback": "#e67e22",
    "skip": "#1e8449",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: auto; padding: 1rem }
p { margin: .2rem 0; overflow-wrap: anywhere }
svg { width: 100%; height: auto }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px }
th, td { text-align: left; vertical-align: top; padding: .3em .6em; border-bottom: 1px solid #ddd }
td:nth-child(2), td:nth-child(3), td:nth-child(8) { white-space: nowrap }
"""


def make_page(
    account: Account,
    summary: Sequence[str],
    tables: Mapping[str, tuple[Sequence[str], Sequence[Sequence[str]]]],
) -> str:
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        _tag("title", f"Report on {account.where}"),
        f"<style>{_STYLE}</style>",
        _tag("h1", "Report on a run"),
        *(_tag("p", line) for line in summary),
        _tag("h2", "Timeline"),
        _timeline(account),
    ]
    for title, (heads, rows) in tables.items():
        parts += [_tag("h2", title), "<div><table>", _row("th", heads)]
        parts += [*(_row("td", row) for row in rows), "</table></div>"]
    return "\n".join([*parts, "</html>\n"])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def _row(name: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_tag(name, cell) for cell in cells)}</tr>"


def _timeline(account: Account) -> str:
    """As SVG: the watched metric and the steps over wall time, with saves and incidents."""
    trace = account.trace if account.trace and account.trace.points else None
    saves = [(x, x.time) for x in account.saves if x.time]
    times = [when for _, when in saves] + [x.time for x in account.incidents]
    times += [point[0] for point in trace.points] if trace else []
    start, length = min(times, default=0), max(times, default=0) - min(times, default=0)
    unit, name = next(
        x
        for x in ((3600, "Hours"), (60, "Minutes"), (1, "Seconds"))
        if length >= 3 * x[0] or x[0] == 1
    )

    def at(time: float) -> float:
        return (time - start) / unit

    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        figure = Figure((11, 5.5 if trace else 3.5), layout="constrained")
        panels = list(figure.subplots(2 if trace else 1, sharex=True, squeeze=False)[:, 0])
        steps = panels[-1]
        if trace:
            _draw_trace(panels[0], steps, trace, [at(point[0]) for point in trace.points])
        for label, marker, some in (
            ("patch", ".", [x for x in saves if x[0].kind == "patch" and not x[0].aside]),
            ("full checkpoint", "s", [x for x in saves if x[0].kind != "patch" and not x[0].aside]),
            ("set aside", "x", [x for x in saves if x[0].aside]),
        ):
            if some:
                places = [at(when) for _, when in some], [save.step for save, _ in some]
                steps.plot(*places, marker, color="#222", markersize=5, label=label)
        for n, incident in enumerate(account.incidents, 1):
            colour, x = _COLOURS[incident.kind], at(incident.time)
            for axes in panels:
                axes.axvline(x, color=colour, linewidth=1, zorder=0, label=incident.kind)
            if n > len(account.incidents) - _MOST_NUMBERED:
                place = {"xycoords": ("data", "axes fraction"), "ha": "center", "color": colour}
                panels[0].annotate(str(n), (x, 1.02 + 0.07 * (n % 3)), **place)
        steps.set(xlabel=f"{name} since the first event", ylabel="Step")
        handles, labels = steps.get_legend_handles_labels()
        if keys := dict(zip(labels, handles, strict=True)):
            figure.legend(keys.values(), keys, loc="outside lower center", ncols=7, frameon=False)
        figure.savefig(
            text := io.StringIO(),
            format="svg",
            metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _draw_trace(metric: Axes, steps: Axes, trace: Trace, places: list[float]) -> None:
    values = [math.nan if value is None else value for _, _, value in trace.points]
    metric.plot(places, values, color="#1a5276", linewidth=1)
    steps.plot(places, [step for _, step, _ in trace.points], color="0.6", linewidth=1)
    finite = sorted(x for x in values if math.isfinite(x))
    if finite and finite[0] > 0 and finite[-1] > 20 * finite[len(finite) // 2]:
        metric.set_yscale("log")
    if lost := [x for x, value in zip(places, values, strict=True) if math.isnan(value)]:
        top = metric.get_xaxis_transform()
        metric.plot(
            lost, [0.95] * len(lost), "v", color="#c0392b", transform=top, label="not finite"
        )
        metric.legend(frameon=False)
    name = printable(trace.name).encode("ascii", "backslashreplace").decode()[:40]
    metric.set_ylabel(name + f"\n(highest of each {trace.stride})" * (trace.stride > 1))
