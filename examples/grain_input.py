"""Resume a Grain input pipeline with the state: `python examples/grain_input.py DIRECTORY [STEPS]`.

The iterator's position is saved as `extra`, so after any recovery it belongs to the restored step.
Every step has the same global batch, whatever the number of ranks. To see the job shrink and grow:

    perturbax run -n 4 --sizes 4,2 --kill 1@50 -- python examples/grain_input.py run
"""

import sys

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import perturbax as px

directory, num_steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2000
rng = np.random.default_rng(0)
inputs = rng.standard_normal((500, 64), np.float32)
targets = inputs @ rng.standard_normal((64, 16), np.float32)

px.initialize()
mesh = Mesh(np.array(jax.devices()), ("batch",))
replicated, split = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("batch"))


def read_own_part(indices):
    own = np.split(indices, jax.process_count())[jax.process_index()]
    return inputs[own], targets[own]


# All ranks batch the same indices and read only their part, so a position suits a job of any size.
order = grain.MapDataset.range(len(inputs)).shuffle(seed=0).repeat()
batches = iter(order.to_iter_dataset().batch(32).map(read_own_part))


def loss(params, x, y):
    return jnp.mean((x @ params["w"] - y) ** 2)


@jax.jit
def train_step(params, batch):
    return jax.tree.map(lambda x, grad: x - 0.5 * grad, params, jax.grad(loss)(params, *batch))


with px.Manager(directory, policy=px.checkpoint.delta(2)) as manager:
    params, report = manager.restore({"w": jnp.zeros((64, 16), device=replicated)})
    if report.source != "fresh":
        if report.extra is None:
            sys.exit(f"Step {report.step} has no input position.")
        # A run of plain Orbax's that is adopted has it under the name of its item.
        batches.set_state(report.extra.get("input", report.extra))
    print(f"Restored {report}")
    for step in range(report.step, num_steps):
        batch = jax.make_array_from_process_local_data(split, next(batches))
        params = train_step(params, batch)
        manager.save(step + 1, params, extra=batches.get_state(), force=step + 1 == num_steps)
        if manager.should_stop:
            break

batches.close()
if manager.should_stop:
    sys.exit(75)  # Saved, but not finished: a scheduler must not take it for a success.
print(f"Loss {loss(jax.device_get(params), inputs, targets):.6f}")
