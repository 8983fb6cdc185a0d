"""Plain JAX: `python examples/plain_jax.py DIRECTORY [STEPS]`. Kill it, and run it again."""

import sys

import jax
import jax.numpy as jnp

import perturbax as px

directory, num_steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
truth = jax.random.normal(jax.random.key(0), (64, 64))


@jax.jit
def train_step(state):
    key, draw = jax.random.split(state["key"])
    x = jax.random.normal(draw, (32, 64))
    grads = jax.grad(lambda w: jnp.mean((x @ w - x @ truth) ** 2))(state["params"])
    momentum = 0.9 * state["momentum"] + grads
    return {"params": state["params"] - 0.1 * momentum, "momentum": momentum, "key": key}


state = {"params": jnp.zeros((64, 64)), "momentum": jnp.zeros((64, 64)), "key": jax.random.key(1)}

with px.Manager(directory, policy=px.checkpoint.delta(2)) as manager:
    state, report = manager.restore(state)
    print(f"Restored {report}")
    for step in range(report.step, num_steps):
        state = train_step(state)
        manager.save(step + 1, state)

print(f"Loss {jnp.mean((state['params'] - truth) ** 2):.6f}")
