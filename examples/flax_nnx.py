"""Flax NNX: `python examples/flax_nnx.py DIRECTORY [STEPS]`. Kill it, and run it again."""

import sys
from pydoc_data.topics import topics

import optax
from flax import nnx

import perturbax as px
from perturbax.models.nnx_transformer import Transformer
from perturbax.models.transformer import Corpus

directory, num_steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1000
corpus = Corpus.of("\n".join(topics.values()))
model = Transformer(corpus.num_symbols, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(2e-3), wrt=nnx.Param)


def loss(model, batch):
    logits = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(loss)(model, batch))


both = {"model": model, "optimizer": optimizer}
with px.Manager(directory, policy=px.checkpoint.delta(2)) as manager:
    state, report = manager.restore(nnx.state(both))
    nnx.update(both, state)
    print(f"Restored {report}")
    for step in range(report.step, num_steps):
        train_step(model, optimizer, corpus.batch(step))
        manager.save(step + 1, nnx.state(both))

print(f"Loss {nnx.jit(loss)(model, corpus.held_out()):.6f}")
