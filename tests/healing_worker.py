"""A model that faults do lasting harm to, and the loops that heal it."""

import json

import jax
import numpy as np
from jax.experimental.multihost_utils import sync_global_devices

import perturbax as px


def first():
    return np.ones(512, np.float32)


def advance(state, step, harm):
    """As in training, the loss is that of the state before the step."""
    noise = np.random.default_rng(step).standard_normal(512, np.float32)
    return state + np.float32(1e-3) * noise + np.float32(harm), float(np.abs(state).mean())


def undisturbed(last, skipped=()):
    state = first()
    for step in range(1, last + 1):
        state = state if step in skipped else advance(state, step, 0.0)[0]
    return state


def train(folder, last, harm, *, requeue=False, asks=True, **options):
    """The last state, and each recovery's report. To `requeue` is to make a new Manager."""
    reports = []

    def attempt(manager):
        state, report = manager.restore(first())
        reports.append(report)
        assert len(reports) < 30, "It loops."
        for step in range(report.step + 1, last + 1):
            if asks and manager.skips(step):
                continue
            state, loss = advance(state, step, harm(step))
            manager.save(step, state, metrics={"loss": loss})
        return state, reports

    while True:
        try:
            with px.Manager(folder, **options) as manager:
                while not requeue:
                    try:
                        return attempt(manager)
                    except px.DivergedError:
                        pass
                return attempt(manager)
        except px.DivergedError:
            pass


def main(folder):
    """Only rank 1 sees the high loss, and the error is not caught."""
    px.initialize()
    rank = jax.process_index()
    path = folder / f"{rank}.json"
    notes = json.loads(path.read_text()) if path.exists() else {"raised": []}
    try:
        with px.Manager(folder / "run", watch="loss", full_every=1000) as manager:
            state, report = manager.restore(first())
            for step in range(report.step + 1, 401):
                if not manager.skips(step):
                    state, loss = advance(state, step, 1e4 * (step == 95))
                    sync_global_devices("step")
                    manager.save(step, state, metrics={"loss": loss if rank else 1.0})
            notes |= {"state": state.tolist(), "skipped": list(filter(manager.skips, range(401)))}
    except px.DivergedError:
        notes["raised"].append(step)
        raise
    finally:
        path.write_text(json.dumps(notes))
