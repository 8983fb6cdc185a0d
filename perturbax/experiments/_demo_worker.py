"""One rank of the demo's job: an ordinary training script, with plain Orbax saving beside it."""

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

import perturbax as px
from perturbax.models.transformer import Corpus, Decoder, Trainer, shard

PATCH_EVERY = 4
FULL_EVERY = 49 * PATCH_EVERY
EVALUATE_EVERY = 4


def load(out: Path) -> tuple[Corpus, Trainer]:
    corpus = Corpus.of((out / "text.txt").read_text("utf-8"))
    return corpus, Trainer(Decoder(corpus.num_symbols))


def _flat_model(trainer: Trainer, mesh: Mesh) -> tuple[Callable[[], Any], Callable[..., Any]]:
    """The first state and the loss, for fully sharded data parallelism on one flat parameter.

    Four processes share a few cores here, so few programs and few collectives matter most.
    """
    shapes = jax.eval_shape(trainer.init, 0)["params"]
    zeros, unravel = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def init() -> Any:
        flat = ravel_pytree(trainer.init(0)["params"])[0]
        return trainer.start(jnp.pad(flat, (0, -flat.size % mesh.size)).reshape(mesh.size, -1))

    def loss(part: jax.Array, batch: jax.Array) -> jax.Array:
        flat = jax.lax.all_gather(part, "devices").reshape(-1)[: zeros.size]
        return jax.lax.pmean(trainer.loss(unravel(flat), batch), "devices")

    specs = jax.P("devices"), jax.P("devices" if 16 % mesh.size == 0 else None)
    return init, jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=jax.P())


def main(out: Path, num_steps: int, orbax_every: int, num_hosts: int, poisoned: int = 0) -> None:
    """The batch of the step that is `poisoned` has a weight in the loss that overflows."""
    jax.config.update("jax_num_cpu_devices", 8 // num_hosts)
    if num_hosts > 1:
        jax.config.update("jax_platforms", "cpu")
    px.initialize()
    logging.getLogger("absl").setLevel(logging.ERROR)

    def record(**event: Any) -> None:
        if jax.process_index() == 0:
            with (out / "events.jsonl").open("a") as file:
                print(json.dumps(event), file=file)

    corpus, trainer = load(out)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    init, loss = _flat_model(trainer, mesh)
    shapes = jax.eval_shape(init)
    shardings = shard(shapes, mesh)
    template = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
    held_out = corpus.held_out()

    @functools.partial(jax.jit, out_shardings=(shardings, None), donate_argnums=0)
    def step(state: Any, batch: jax.Array, weight: jax.Array) -> tuple[Any, jax.Array]:
        value, gradient = jax.value_and_grad(lambda x: weight[0] ** 2 * loss(x, batch))(
            state["params"]
        )
        return trainer.update(state, gradient), value

    def train(state: Any, first: int) -> None:
        for done in range(first, num_steps + 1):
            if manager.skips(done):
                continue
            weight = np.ones(1, np.float32)
            if done == poisoned:
                weight = np.asarray(px.faults.poison_batch(scale=1e30)(jax.random.key(0), weight))
            state, value = jax.block_until_ready(step(state, corpus.batch(done - 1), weight))
            if done % EVALUATE_EVERY == 0:
                record(step=done, loss=float(evaluate(state)))
            if orbax_every and done % orbax_every == 0:  # It skips the steps that it already has.
                plain.save(done, args=ocp.args.StandardSave(state))
                plain.wait_until_finished()
            manager.save(done, state, metrics={"loss": value})
        manager.close()

    evaluate = jax.jit(lambda state: loss(state["params"], held_out))
    with (
        ocp.CheckpointManager(out / "orbax") as plain,
        px.Manager(
            out / "checkpoints",
            full_every=FULL_EVERY,
            policy=px.checkpoint.delta(2),
            patch_every=PATCH_EVERY,
            keep=num_steps,  # All of them, so that the bytes written can be counted.
            local_dir=out / "snapshots" if num_hosts > 1 else None,
            snapshot_every=1,
            tolerate=1,
            watch="loss",
        ) as manager,
    ):
        while True:
            state, report = manager.restore(template, init=jax.jit(init, out_shardings=shardings))
            record(resumed=report.step, source=report.source, orbax=plain.latest_step() or 0)
            try:
                return train(state, report.step + 1)
            except px.DivergedError as error:
                record(diverged=str(error))
