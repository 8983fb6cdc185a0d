"""Flax linen, sharded over every device of every process, with snapshots and checksums.

Alone:          python examples/flax_linen.py DIRECTORY [STEPS] [LOCAL_DIR]
As four hosts:  perturbax run -n 4 --kill 2@50 -- python examples/flax_linen.py run 100 /dev/shm/run
On a cluster:   see examples/cluster, which sets RESTARTS and SIZES for restarts in place.
"""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from flax.training.train_state import TrainState
from jax.sharding import Mesh

import perturbax as px
from perturbax.models.transformer import shard  # Splits each matrix. Use your own shardings.

sizes = [int(size) for size in os.environ["SIZES"].split(",")] if "SIZES" in os.environ else None
px.initialize(restarts=int(os.environ.get("RESTARTS", "0")), sizes=sizes, rejoin_timeout="15m")
directory, num_steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
model = linen.Sequential([linen.Dense(192), linen.relu, linen.Dense(1)])
optimizer = optax.adamw(3e-3)


def loss(params, step):
    x = jax.random.normal(jax.random.key(step), (64, 24))
    return jnp.mean((model.apply(params, x)[:, 0] - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


def init():
    params = model.init(jax.random.key(0), jnp.zeros((1, 24)))
    return TrainState.create(apply_fn=None, params=params, tx=optimizer)


shardings = shard(jax.eval_shape(init), Mesh(np.array(jax.devices()), ("devices",)))
train_step = jax.jit(
    lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params, state.step)),
    out_shardings=shardings,
    donate_argnums=0,
)
state = jax.jit(init, out_shardings=shardings)()

local_dir = sys.argv[3] if len(sys.argv) > 3 else None
policy = px.checkpoint.delta(2)
with px.Manager(directory, policy=policy, local_dir=local_dir, hang_timeout="10m") as manager:
    state, report = manager.restore(state)
    print(f"Restored {report}")
    for step in range(report.step, num_steps):
        state = jax.block_until_ready(train_step(state))
        manager.save(step + 1, state)

print(f"Loss {float(jax.jit(loss)(state.params, num_steps)):.6f}")
