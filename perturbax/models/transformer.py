"""A small language model over characters, and its training step.

It is plain JAX, so that the demo runs on a new JAX before Flax has caught up with it.
`nnx_transformer` has the same model as an NNX module.
"""

import dataclasses
import itertools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from perturbax.errors import InputError

__all__ = ["Corpus", "Decoder", "Trainer", "shard"]

PyTree = Any
_MOST_SYMBOLS = 256


class _Model(Protocol):
    def init(self, key: jax.Array) -> PyTree: ...
    def apply(self, params: PyTree, tokens: jax.Array) -> jax.Array: ...


@dataclasses.dataclass(frozen=True)
class Decoder:
    """A causal transformer with RMS normalisation, learned positions and no biases.

    Attributes:
        num_symbols: The size of the vocabulary.
        context: The most tokens in a sequence.
        width: The size of each token's embedding.
        num_layers: The number of layers.
        num_heads: The number of attention heads, which must divide `width`.
    """

    num_symbols: int
    context: int = 32
    width: int = 64
    num_layers: int = 2
    num_heads: int = 2

    def init(self, key: jax.Array) -> PyTree:
        """Draw random parameters.

        Args:
            key: The random key for the parameters.
        """
        keys = (jax.random.fold_in(key, n) for n in itertools.count())
        initializers, width = jax.nn.initializers, self.width
        table = initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)
        matrix = lambda *shape: initializers.lecun_normal()(next(keys), shape)  # noqa: E731
        gains = lambda: initializers.ones(next(keys), (width,))  # noqa: E731
        return {
            "symbols": table(next(keys), (self.num_symbols, width)),
            "positions": table(next(keys), (self.context, width)),
            "layers": [
                {
                    "attention_norm": gains(),
                    "qkv": matrix(width, 3 * width),
                    "out": matrix(width, width),
                    "mlp_norm": gains(),
                    "up": matrix(width, 4 * width),
                    "down": matrix(4 * width, width),
                }
                for _ in range(self.num_layers)
            ],
            "norm": gains(),
            "head": matrix(width, self.num_symbols),
        }

    def apply(self, params: PyTree, tokens: jax.Array) -> jax.Array:
        """Compute the logits of each next token, `[batch, length, num_symbols]`.

        Args:
            params: The model's parameters.
            tokens: `[batch, length]` integers.
        """
        x = jnp.take(params["symbols"], tokens, axis=0)
        x += params["positions"][None, : tokens.shape[1]]
        for layer in params["layers"]:
            qkv = _normalise(x, layer["attention_norm"]) @ layer["qkv"]
            q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, self.num_heads, -1), axis=2)
            heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += heads.reshape(x.shape) @ layer["out"]
            x += jax.nn.relu(_normalise(x, layer["mlp_norm"]) @ layer["up"]) @ layer["down"]
        return _normalise(x, params["norm"]) @ params["head"]


def _normalise(x: jax.Array, gains: jax.Array) -> jax.Array:
    return x * (jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * gains[None, None])


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text as tokens, with its last tenth held out. Beyond the 255 commonest, symbols merge.

    Attributes:
        tokens: The number of each character of the text.
        num_symbols: The size of the vocabulary.
        context: The number of tokens that the model sees at once.
    """

    tokens: np.ndarray
    num_symbols: int
    context: int = 32

    @classmethod
    def of(cls, text: str, *, context: int = 32) -> "Corpus":
        """Number the characters of `text`, the commonest first.

        Args:
            text: The text, of at least `20 * (context + 1)` characters.
            context: The number of tokens that the model sees at once.
        """
        if len(text) < (least := 20 * (context + 1)):
            raise InputError(f"The text has {len(text)} characters. Training needs {least}.")
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        _, symbols, counts = np.unique(points, return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(-counts, kind="stable")).clip(max=_MOST_SYMBOLS - 1)
        return cls(ranks.astype(np.int32)[symbols], min(len(counts), _MOST_SYMBOLS), context)

    def batch(self, step: int, *, seed: int = 0, size: int = 16) -> np.ndarray:
        """Draw a training batch of `[size, context + 1]` tokens.

        Args:
            step: The training step. The same step gives the same batch, so a restart repeats it.
            seed: Chooses another sequence of batches.
            size: The number of sequences.
        """
        stop = len(self.tokens) * 9 // 10 - self.context
        return self._windows(np.random.default_rng([seed, step]).integers(stop, size=size))

    def held_out(self, size: int = 64) -> np.ndarray:
        """A batch spread evenly over the last tenth.

        Args:
            size: The number of sequences.
        """
        first, last = len(self.tokens) * 9 // 10, len(self.tokens) - self.context - 1
        return self._windows(np.linspace(first, last, size).astype(int))

    def _windows(self, starts: np.ndarray) -> np.ndarray:
        return self.tokens[starts[:, None] + np.arange(self.context + 1)]


class Trainer:
    """Pure functions that train a next-token model, such as a `Decoder`, with AdamW.

    Args:
        model: An object with `init(key)` and `apply(params, tokens)`.
        learning_rate: AdamW's learning rate, after a warm-up of 20 steps.
    """

    def __init__(self, model: _Model, learning_rate: float = 2e-3) -> None:
        self._model = model
        self._optimizer = optax.adamw(optax.warmup_constant_schedule(0.0, learning_rate, 20))

    def init(self, seed: int | jax.Array) -> PyTree:
        """The first state, with random parameters.

        Args:
            seed: The seed of the parameters.
        """
        return self.start(self._model.init(jax.random.key(seed)))

    def start(self, params: PyTree) -> PyTree:
        """The first state, with these parameters.

        Args:
            params: The model's parameters.
        """
        return {"params": params, "opt_state": self._optimizer.init(params)}

    def loss(self, params: PyTree, batch: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token.

        Args:
            params: The model's parameters.
            batch: `[size, length + 1]` tokens, as `Corpus.batch` gives them.
        """
        logits = self._model.apply(params, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(self, state: PyTree, batch: jax.Array) -> tuple[PyTree, jax.Array]:
        """The next state, and the loss on `batch` before the update.

        Args:
            state: A dictionary of `params` and `opt_state`, from `init` or `start`.
            batch: `[size, length + 1]` tokens, as `Corpus.batch` gives them.
        """
        loss, grads = jax.value_and_grad(self.loss)(state["params"], batch)
        return self.update(state, grads), loss

    def update(self, state: PyTree, grads: PyTree) -> PyTree:
        """The state after one step of AdamW with these gradients.

        Args:
            state: A dictionary of `params` and `opt_state`, from `init` or `start`.
            grads: The gradients, a tree like the parameters.
        """
        updates, opt_state = self._optimizer.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


def shard(state: PyTree, mesh: Mesh) -> PyTree:
    """Shardings that split each matrix's first divisible axis over the whole mesh.

    Args:
        state: A pytree of arrays or `ShapeDtypeStruct`s.
        mesh: The mesh. Leaves that cannot be split over it are replicated.
    """

    def choose(x: Any) -> NamedSharding:
        fits = [axis for axis, n in enumerate(x.shape) if x.ndim > 1 and n % mesh.size == 0]
        return NamedSharding(mesh, jax.P(*[None] * fits[0], mesh.axis_names) if fits else jax.P())

    return jax.tree.map(choose, state)
