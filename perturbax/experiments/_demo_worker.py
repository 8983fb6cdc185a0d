"""One rank of the demo's job: an ordinary training script, with plain Orbax saving beside it."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

import perturbax as px
from perturbax.models.transformer import Corpus, Trainer, Transformer, shard

PATCH_EVERY = 4
FULL_EVERY = 49 * PATCH_EVERY
EVALUATE_EVERY = 4


def load(out: Path) -> tuple[Corpus, Trainer]:
    corpus = Corpus.of((out / "text.txt").read_text("utf-8"))
    return corpus, Trainer(lambda rngs: Transformer(corpus.num_symbols, rngs=rngs))


def main(out: Path, num_steps: int, orbax_every: int, use_snapshots: bool) -> None:
    px.initialize()
    logging.getLogger("absl").setLevel(logging.ERROR)

    def record(**event: Any) -> None:
        if jax.process_index() == 0:
            with (out / "events.jsonl").open("a") as file:
                print(json.dumps(event), file=file)

    corpus, trainer = load(out)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    shapes = jax.eval_shape(trainer.init, 0)
    shardings, everywhere = shard(shapes, mesh), NamedSharding(mesh, jax.P())
    template = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
    rows = NamedSharding(mesh, jax.P("devices" if 16 % mesh.size == 0 else None))
    held_out = corpus.held_out()

    def gathered(state: Any) -> Any:  # Fully sharded data parallelism: gather, use and drop.
        return jax.lax.with_sharding_constraint(state["params"], everywhere)

    def train(state: Any, batch: jax.Array) -> Any:
        batch = jax.lax.with_sharding_constraint(batch, rows)
        return trainer.step(state | {"params": gathered(state)}, batch)[0]

    step = jax.jit(train, out_shardings=shardings, donate_argnums=0)
    evaluate = jax.jit(
        lambda state: trainer.loss(
            gathered(state), jax.lax.with_sharding_constraint(held_out, rows)
        )
    )
    with (
        ocp.CheckpointManager(out / "orbax") as plain,
        px.Manager(
            out / "checkpoints",
            full_every=FULL_EVERY,
            policy=px.checkpoint.delta(2),
            patch_every=PATCH_EVERY,
            keep=num_steps,  # All of them, so that the bytes written can be counted.
            local_dir=out / "snapshots" if use_snapshots else None,
            tolerate=1,
        ) as manager,
    ):
        init = jax.jit(lambda: trainer.init(0), out_shardings=shardings)
        state, report = manager.restore(template, init=init)
        record(resumed=report.step, source=report.source, orbax=plain.latest_step() or 0)
        for done in range(report.step + 1, num_steps + 1):
            state = jax.block_until_ready(step(state, corpus.batch(done - 1)))
            if done % EVALUATE_EVERY == 0:
                record(step=done, loss=float(evaluate(state)))
            if done % orbax_every == 0:  # It skips the steps that it already has.
                plain.save(done, args=ocp.args.StandardSave(state))
                plain.wait_until_finished()
            manager.save(done, state)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "snapshots")
