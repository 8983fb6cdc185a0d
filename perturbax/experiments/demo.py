"""The demo: train a transformer, kill its processes, compare with Orbax, and poison a batch."""

import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from perturbax.errors import InputError, PerturbaxError
from perturbax.experiments import _demo_worker
from perturbax.experiments._demo_worker import EVALUATE_EVERY, FULL_EVERY, PATCH_EVERY
from perturbax.experiments.results import new_figure, save_figure, size_on_disk, write_results
from perturbax.launch.processes import Kill, forked
from perturbax.launch.supervisor import Supervisor
from perturbax.models.transformer import Corpus

_LARGEST_TEXT = 2**26
_MARKER = ".perturbax-demo"
_WORK = ("checkpoints", "orbax", "snapshots", "events.jsonl", "ranks.log", "text.txt")
_FAILURES = (0.29, 0.58, 0.87)  # As shares of the run.
_POISONED_AFTER, _MORE_STEPS = 14, 60
_PATCH_SHARE, _ORBAX_SHARE = 0.07, 0.94  # Of the state's bytes, to aim Orbax's interval.


def read_text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    if (size := path.stat().st_size) > _LARGEST_TEXT:
        raise InputError(f"{path} has {size:,} bytes. The limit is 64 MiB: pass a part of it.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8, uncompressed."
        ) from None


def has_accelerator() -> bool:
    """Asked in another process, since looking takes the accelerator for as long as one lives."""
    script = "import jax; print(jax.default_backend())"
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return found.stdout.strip() not in ("", "cpu")


def run_demo(
    text: str,
    out: Path,
    num_steps: int,
    num_hosts: int,
    say: Callable[[str], None],
    progress: Callable[[int], None],
) -> dict[str, Any]:
    """Run the demo in `out`, and return what it writes to `results.json` there."""
    Corpus.of(text)
    _prepare(out := out.resolve())
    (out / "text.txt").write_text(text, "utf-8")
    victims = [(1,), (0, 2), (0, 1, 2, 3)] if num_hosts > 1 else [(0,), (0,)]
    kills = [
        Kill(round(share * num_steps), ranks)
        for share, ranks in zip(_FAILURES[-len(victims) :], victims, strict=True)
    ]
    num_patches = len(kills) + num_steps // PATCH_EVERY  # Every restart adds one.
    size = 1 + num_steps // FULL_EVERY + _PATCH_SHARE * num_patches
    size += 1  # The last step is saved in full.
    orbax_every = max(num_steps // round(size / _ORBAX_SHARE), 1)
    events = _run_job(out, num_hosts, kills, (num_steps, orbax_every, num_hosts), say, progress)
    written = {
        name: size_on_disk(out / x)
        for name, x in (("perturbax", "checkpoints"), ("orbax", "orbax"))
    }

    poisoned, last = num_steps + _POISONED_AFTER, num_steps + _MORE_STEPS
    say(f"Training on to step {last}, with a poisoned batch at step {poisoned}.")
    _run_job(out, num_hosts, [], (last, 0, num_hosts, poisoned), say, lambda _: None)

    say("Training once more without failures, for the plot.")
    results = _summarise(events, kills, num_hosts) | {
        "orbax_every": orbax_every,
        "bytes": written,
        "fault_free": _train_without_faults(out, num_steps),
    }
    write_results(out, "demo", results)
    _plot(out, results)
    return results


def _run_job(
    out: Path,
    num_hosts: int,
    kills: list[Kill],
    arguments: tuple[int, ...],
    say: Callable[[str], None],
    progress: Callable[[int], None],
) -> list[dict[str, Any]]:
    """Returns the events that its rank 0 recorded."""
    launch, events = forked(out / "ranks.log", _demo_worker.main, out, *arguments), []
    with (out / "events.jsonl").open("w+") as feed:

        def follow() -> None:
            for event in map(json.loads, feed.readlines()):
                events.append(event)
                if "diverged" in event:
                    say(event["diverged"])
                    continue
                progress(event.get("step") or event["resumed"])
                if event.get("source", "fresh") != "fresh":
                    say(f"Resumed at step {event['resumed']} from {event['source']}.")

        options = {"max_restarts": len(kills), "hang_timeout": 120, "kills": kills}
        status = Supervisor(launch, num_hosts, say, tick=follow, **options).run()
        follow()
    if status > 128:
        raise KeyboardInterrupt
    if status:
        raise PerturbaxError(f"The demo's job failed. Its output is in {out / 'ranks.log'}.")
    return events


def _prepare(out: Path) -> None:
    """Clear an earlier demo's files, and refuse to touch anybody else's."""
    if out.exists() and os.listdir(out) and not (out / _MARKER).exists():
        raise InputError(f"{out} holds other files. Pass a new or empty folder to --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    for path in (out / name for name in _WORK):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _summarise(events: list[dict[str, Any]], kills: list[Kill], num_hosts: int) -> dict[str, Any]:
    restarts = [event for event in events if "resumed" in event][1:]
    failures = [
        {
            "step": kill.step,
            "died": f"{len(kill.ranks)} of {num_hosts}",
            "source": restart["source"],
            "steps_lost": kill.step - restart["resumed"],
            "orbax_steps_lost": kill.step - restart["orbax"],
        }
        for kill, restart in zip(kills, restarts, strict=True)
    ]
    losses = {event["step"]: event["loss"] for event in events if "loss" in event}
    return {"failures": failures, "losses": sorted(losses.items())}


def _train_without_faults(out: Path, num_steps: int) -> list[tuple[int, float]]:
    corpus, trainer = _demo_worker.load(out)
    state, step, loss = jax.jit(trainer.init)(0), jax.jit(trainer.step), jax.jit(trainer.loss)
    losses = []
    for done in range(1, num_steps + 1):
        state, _ = step(state, corpus.batch(done - 1))
        if done % EVALUATE_EVERY == 0:
            losses.append((done, float(loss(state["params"], corpus.held_out()))))
    return losses


def _plot(out: Path, results: dict[str, Any]) -> None:
    """Loss against the steps paid for. Orbax restores exactly: it repeats the fault-free curve."""
    figure, (axes,) = new_figure(panel=(8, 4.5))
    failures = results["failures"]
    axes.plot(*zip(*results["fault_free"], strict=True), ":", color="0.3", label="No failures")
    for label, curve, key in (
        ("Plain Orbax (the fault-free curve, rolled back)", "fault_free", "orbax_steps_lost"),
        ("perturbax", "losses", "steps_lost"),
    ):
        points, first, paid = [], 0, 0
        for failure in [*failures, {"step": math.inf, key: 0}]:
            points += [(s + paid, y) for s, y in results[curve] if first <= s <= failure["step"]]
            first, paid = failure["step"] - failure[key], paid + failure[key]
        axes.plot(*zip(*points, strict=True), label=label)
    for failure in failures:
        axes.axvline(failure["step"], color="0.8", zorder=0)
        place = {"xycoords": ("data", "axes fraction"), "ha": "center"}
        axes.annotate(f"{failure['died']} killed", (failure["step"], 1.01), **place)
    losses = [loss for _, loss in results["fault_free"]]
    axes.set(xlabel="Steps computed, repeats included", ylabel="Held-out loss")
    axes.set_ylim(min(losses) - 0.03, losses[len(losses) // 8] + 0.03)
    axes.legend()
    save_figure(out, "loss", figure)
