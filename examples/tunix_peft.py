"""Kill Tunix's `PeftTrainer` and resume it: `python examples/tunix_peft.py DIRECTORY`.

It needs the `tunix` extra. A tiny language model is trained twice, with full checkpoints at the
same steps: once with Orbax's `training.Checkpointer`, and once with `px.Checkpointer` in its
place. Each time the trainer gets SIGKILL at the same step, and is started again.
"""

import argparse
import functools
import signal
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--full-every", type=int, default=100)
parser.add_argument("--kill-at", type=int, default=190)
parser.add_argument("--train", choices=["orbax", "perturbax"], help="Only train, with this class.")
args = parser.parse_args()


def train(directory, kind):
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    from flax import nnx
    from orbax.checkpoint import v1 as ocp
    from tunix.sft import checkpoint_manager, checkpoint_options, peft_trainer

    import perturbax as px

    Checkpointer = ocp.training.Checkpointer
    if kind == "perturbax":  # The one change.
        Checkpointer = functools.partial(
            px.Checkpointer, policy=px.checkpoint.delta(2), patch_every=3
        )

    class CheckpointManager:
        """Tunix 0.1.7 wraps Orbax's older API in such a class. This one wraps the newer."""

        def __init__(self, root_directory, options):
            self.checkpointer = Checkpointer(
                root_directory,
                save_decision_policy=options.save_decision_policy,
                preservation_policy=options.preservation_policy,
            )
            self.close = self.checkpointer.close

        def latest_step(self):
            return self.checkpointer.latest and self.checkpointer.latest.step

        def save(self, step, model, optimizer, force=False, custom_metadata=None, **_):
            response = self.checkpointer.save_checkpointables_async(
                step, states(model, optimizer), force=force, custom_metadata=custom_metadata
            )
            return response is not None

        def maybe_restore(self, model, optimizer, **_):
            if (step := self.latest_step()) is None:
                return 0, {}
            loaded = self.checkpointer.load_checkpointables(step, states(model, optimizer))
            nnx.update(model, loaded["model_params"])
            nnx.update(optimizer, loaded["optimizer_state"])
            return step, self.checkpointer.checkpointables_metadata(step).custom_metadata

    def states(model, optimizer):
        moments = nnx.state(optimizer, nnx.optimizer.OptState)
        return {"model_params": nnx.state(model), "optimizer_state": moments}

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(256, 128, rngs=rngs)
            self.hidden = nnx.Linear(128, 512, rngs=rngs)
            self.out = nnx.Linear(512, 256, rngs=rngs)

        def __call__(self, tokens):
            return self.out(nnx.gelu(self.hidden(self.embed(tokens))))

    def loss(model, tokens, targets):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), targets).mean()

    def batch(seed):
        """The next token is one of four that depend on this one, so the least loss is ln 4."""
        rng = np.random.default_rng(seed)
        tokens = rng.integers(256, size=(16, 64))
        return {"tokens": tokens, "targets": (7 * tokens + rng.integers(4, size=(16, 64))) % 256}

    def batches():
        for step in range(args.steps):
            if step >= trainer.train_steps:  # Tunix skips the others.
                print("step", step, flush=True)
            yield batch(step)

    checkpoint_manager.CheckpointManager = CheckpointManager
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=args.steps,
        checkpoint_root_directory=str(directory.resolve()),
        checkpointing_options=checkpoint_options.create_checkpointing_options(
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(
                args.full_every
            ),
            preservation_policy=ocp.training.preservation_policies.LatestN(3),
        ),
    )
    model = Model(nnx.Rngs(0))
    trainer = peft_trainer.PeftTrainer(model, optax.adamw(3e-4), config).with_loss_fn(loss)
    trainer.train(batches())
    print("loss", loss(model, **jax.tree.map(jnp.asarray, batch(args.steps))))


def run(kind, kill_at=None):
    """Train in a child process. Returns the steps that it began, and its loss if it ended."""
    command = [sys.executable, *sys.argv, "--train", kind]
    found = {"step": [], "loss": []}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            name, _, value = line.partition(" ")
            if name in found:
                found[name].append(float(value))
            if name == "step" and int(value) == kill_at:
                child.kill()
    if child.returncode != (0 if kill_at is None else -signal.SIGKILL):
        sys.exit(f"The trainer ended with status {child.returncode}.")
    return list(map(int, found["step"])), found["loss"]


if args.train:
    train(args.directory / args.train, args.train)
else:
    if args.directory.exists() and any(args.directory.iterdir()):
        sys.exit(f"{args.directory} is not empty. Give a new directory.")
    for kind in "orbax", "perturbax":
        before, _ = run(kind, args.kill_at)
        after, (final,) = run(kind)
        print(
            f"{kind}: killed after step {before[-1]}, resumed from step {after[0]}, "
            f"lost {before[-1] - after[0]} steps, final loss {final:.4f}"
        )
