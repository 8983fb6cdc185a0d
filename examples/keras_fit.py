"""Keras's `OrbaxCheckpoint` on `px.Checkpointer`: `python examples/keras_fit.py DIRECTORY`.

It needs Keras 3.16. A model is trained with Orbax's class, then on with ours, and then with Orbax's
again, in one directory. After each turn, Keras must load the newest model with either class.
"""

import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from orbax.checkpoint import v1 as ocp

import perturbax as px

CLASSES = {"orbax": ocp.training.Checkpointer, "perturbax": px.Checkpointer}
EPOCHS = 3  # In each turn.


def make_model():
    """Keras matches weights by their names."""
    layers = [keras.layers.Dense(16, "relu", name="hidden"), keras.layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((8,)), *layers], name="model")
    model.compile("adam", "mse")
    return model


def assert_same(variables, expected):
    for ours, theirs in zip(variables, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


directory = Path(sys.argv[1]).resolve()
if directory.exists() and any(directory.iterdir()):
    sys.exit(f"{directory} is not empty. Give a new directory.")
x = np.random.default_rng(0).normal(size=(256, 8)).astype("float32")
model = make_model()
for turn, writer in enumerate(["orbax", "perturbax", "orbax"]):
    ocp.training.Checkpointer = CLASSES[writer]  # The one change.
    callback = keras.callbacks.OrbaxCheckpoint(str(directory), max_to_keep=2)
    epochs = {"initial_epoch": turn * EPOCHS, "epochs": (turn + 1) * EPOCHS}
    model.fit(x, x.sum(1), callbacks=[callback], verbose=0, **epochs)
    for reader, kind in CLASSES.items():
        ocp.training.Checkpointer = kind
        loaded = keras.saving.load_model(str(directory))
        assert_same(loaded.weights, model.weights)
        assert_same(loaded.optimizer.variables, model.optimizer.variables)
        (fresh := make_model()).load_weights(str(directory))
        assert_same(fresh.weights, model.weights)
        steps = sorted(int(path.name) for path in directory.glob("[0-9]*"))
        print(f"{writer} wrote, {reader} loaded the newest model of steps {steps}")
