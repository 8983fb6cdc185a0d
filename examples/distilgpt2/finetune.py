"""Fine-tune distilgpt2 with AdamW, with plain Orbax saving the same states beside perturbax.

    pip install ".[distilgpt2]"
    perturbax run --kill 0@29 --kill 0@66 -- python examples/distilgpt2/finetune.py run

The state is 1 GB. Every checkpoint is kept so that the bytes can be counted: about 10 GB in all.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import jax
import model
import numpy as np
import optax
import orbax.checkpoint as ocp

import perturbax as px

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--text", type=Path, help="UTF-8; by default Python's own reference text")
parser.add_argument("--steps", type=int, default=80)
parser.add_argument("--patch-every", type=int, default=4)
parser.add_argument("--orbax-every", type=int, default=16, help="the default gives equal bytes")
args = parser.parse_args()
folder = args.folder.resolve()

px.initialize()
params, num_heads, tokenizer = model.load(args.model)
text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
tokens = np.array(tokenizer.encode(text).ids, np.int32)
if len(tokens) < 1000:
    parser.error(f"The text has {len(tokens)} tokens. Pass one with at least 1,000.")
window, split = np.arange(65), len(tokens) * 9 // 10
held_out = tokens[np.linspace(split, len(tokens) - 65, 16).astype(int)[:, None] + window]
optimizer = optax.adamw(5e-5)
evaluate = jax.jit(lambda params: model.loss(params, held_out, num_heads))


def batch(step):
    return tokens[np.random.default_rng(step).integers(split - 64, size=(2, 1)) + window]


@jax.jit
def init(params):
    return {"params": params, "opt_state": optimizer.init(params)}


def update(state, batch):
    grads = jax.grad(model.loss)(state["params"], batch, num_heads)
    updates, opt_state = optimizer.update(grads, state["opt_state"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


def note(name, value):
    """Keep a number for the final report, through any kill."""
    with (folder / f"{name}.jsonl").open("a") as file:
        print(json.dumps(value), file=file)


def notes(name):
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


train_step = jax.jit(update, donate_argnums=0)
orbax_options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
with (
    ocp.CheckpointManager(folder / "orbax", options=orbax_options) as plain,
    px.Manager(
        folder / "perturbax",
        full_every=49 * args.patch_every,
        policy=px.checkpoint.delta(2),
        patch_every=args.patch_every,
        keep=args.steps,
    ) as manager,
):
    state, report = manager.restore(jax.eval_shape(init, params), init=lambda: init(params))
    print(f"Restored {report}. Held-out loss {evaluate(state['params']):.4f}", flush=True)
    for died in notes("steps")[-1:]:
        note("lost", [died, died - report.step, died - (plain.latest_step() or 0)])
    for step in range(report.step + 1, args.steps + 1):
        state = jax.block_until_ready(train_step(state, batch(step)))  # So that it counts as done.
        note("steps", step)
        if step % args.orbax_every == 0:
            plain.save(step, args=ocp.args.StandardSave(state))
        manager.save(step, state)

print(f"Final held-out loss {evaluate(state['params']):.4f}")
for died, ours, theirs in notes("lost"):
    print(f"Stopped after step {died}: perturbax lost {ours} steps, Orbax {theirs}.")
for name in "perturbax", "orbax":
    size = sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file())
    print(f"{name} wrote {size / 1e9:.2f} GB.")
