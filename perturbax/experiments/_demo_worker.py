"""One rank of the demo's job: an ordinary training script, with plain Orbax saving beside it."""

import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh

import perturbax as px
from perturbax.models.transformer import Corpus, Trainer, Transformer, shard

PATCH_EVERY = 4
FULL_EVERY = 49 * PATCH_EVERY
EVALUATE_EVERY = 4


def load(out: Path) -> tuple[Corpus, Trainer]:
    corpus = Corpus.of((out / "text.txt").read_text("utf-8"))
    return corpus, Trainer(lambda rngs: Transformer(corpus.num_symbols, rngs=rngs))


def _sharded_loss(trainer: Trainer, mesh: Mesh, shardings: Any) -> Callable[..., jax.Array]:
    """Fully sharded data parallelism with a single gather: on CPU, each collective is slow."""
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings)

    def body(params: Any, batch: jax.Array) -> jax.Array:
        shards, treedef = jax.tree.flatten(params)
        flat = jax.lax.all_gather(jnp.concatenate([x.ravel() for x in shards]), "devices")
        parts = jnp.split(flat, np.cumsum([x.size for x in shards])[:-1], axis=1)
        whole = []
        for x, part, spec in zip(shards, parts, jax.tree.leaves(specs), strict=True):
            copies = jnp.unstack(part.reshape(-1, *x.shape))
            whole.append(jnp.concatenate(copies, len(spec) - 1) if spec else copies[0])
        return jax.lax.pmean(trainer.loss(treedef.unflatten(whole), batch), "devices")

    rows = jax.P("devices" if 16 % mesh.size == 0 else None)
    return jax.shard_map(body, mesh=mesh, in_specs=(specs, rows), out_specs=jax.P())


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
    shardings = shard(shapes, mesh)
    template = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
    loss, held_out = _sharded_loss(trainer, mesh, shardings["params"]), corpus.held_out()
    step = jax.jit(
        lambda state, batch: trainer.update(state, jax.grad(loss)(state["params"], batch)),
        out_shardings=shardings,
        donate_argnums=0,
    )
    evaluate = jax.jit(lambda state: loss(state["params"], held_out))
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
