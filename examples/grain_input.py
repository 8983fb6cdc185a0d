"""Resume a Grain input pipeline with the state: `python examples/grain_input.py DIRECTORY [STEPS]`.

The iterator's position is saved as `extra`, so after any recovery it belongs to the restored step.
"""

import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np

import perturbax as px

directory, num_steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
rng = np.random.default_rng(0)
inputs = rng.standard_normal((500, 64), np.float32)
targets = inputs @ rng.standard_normal((64, 16), np.float32)

# In a job of several processes, each would take `[jax.process_index() :: jax.process_count()]`.
examples = grain.MapDataset.source(list(zip(inputs, targets, strict=True)))
batches = iter(examples.shuffle(seed=0).repeat().to_iter_dataset().batch(32))


def loss(params, x, y):
    return jnp.mean((x @ params["w"] - y) ** 2)


@jax.jit
def train_step(params, batch):
    return jax.tree.map(lambda x, grad: x - 0.5 * grad, params, jax.grad(loss)(params, *batch))


with px.Manager(directory, policy=px.checkpoint.delta(2)) as manager:
    params, report = manager.restore({"w": jnp.zeros((64, 16))})
    if report.source != "fresh":
        # A position belongs to one way of splitting the data among the processes.
        if report.extra is None or len(report.extras) != jax.process_count():
            sys.exit(f"Step {report.step} has no input position for a job of this size.")
        # A run of plain Orbax's that is adopted has it under the name of its item.
        batches.set_state(report.extra.get("input", report.extra))
    print(f"Starting at {report}")
    for step in range(report.step, num_steps):
        params = train_step(params, next(batches))
        manager.save(step + 1, params, extra=batches.get_state(), force=step + 1 == num_steps)
        if manager.should_stop:
            break

batches.close()
if manager.should_stop:
    sys.exit(75)  # Saved, but not finished: a scheduler must not take it for a success.
print(f"Loss {loss(params, inputs, targets):.6f}")
