"""A small Flax NNX language model over characters, and its training step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from perturbax._errors import InputError

__all__ = ["Corpus", "Trainer", "Transformer", "shard"]

PyTree = Any
_MOST_SYMBOLS = 256


class _Layer(nnx.Module):
    def __init__(self, width: int, num_heads: int, rngs: nnx.Rngs) -> None:
        self.num_heads = num_heads
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.num_heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.relu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """A causal decoder: `[batch, length]` tokens to `[batch, length, num_symbols]` logits."""

    def __init__(
        self,
        num_symbols: int,
        *,
        context: int = 32,
        width: int = 64,
        num_layers: int = 2,
        num_heads: int = 2,
        rngs: nnx.Rngs,
    ) -> None:
        self.symbols = nnx.Embed(num_symbols, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.layers = nnx.List([_Layer(width, num_heads, rngs) for _ in range(num_layers)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_symbols, use_bias=False, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.symbols(tokens) + self.positions(jnp.arange(tokens.shape[1])[None])
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text as tokens, with its last tenth held out. Beyond the 255 commonest, symbols merge."""

    tokens: np.ndarray
    num_symbols: int
    context: int = 32

    @classmethod
    def of(cls, text: str, *, context: int = 32) -> "Corpus":
        """Number the characters of `text`, the commonest first."""
        if len(text) < (least := 20 * (context + 1)):
            raise InputError(f"The text has {len(text)} characters. Training needs {least}.")
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        _, symbols, counts = np.unique(points, return_inverse=True, return_counts=True)
        ranks = np.argsort(np.argsort(-counts, kind="stable")).clip(max=_MOST_SYMBOLS - 1)
        return cls(ranks.astype(np.int32)[symbols], min(len(counts), _MOST_SYMBOLS), context)

    def batch(self, step: int, *, seed: int = 0, size: int = 16) -> np.ndarray:
        """`[size, context + 1]` tokens, which depend on `step` alone, so a restart repeats them."""
        stop = len(self.tokens) * 9 // 10 - self.context
        return self._windows(np.random.default_rng([seed, step]).integers(stop, size=size))

    def held_out(self, size: int = 64) -> np.ndarray:
        """A batch spread evenly over the last tenth."""
        first, last = len(self.tokens) * 9 // 10, len(self.tokens) - self.context - 1
        return self._windows(np.linspace(first, last, size).astype(int))

    def _windows(self, starts: np.ndarray) -> np.ndarray:
        return self.tokens[starts[:, None] + np.arange(self.context + 1)]


class Trainer:
    """Pure functions that train any next-token NNX model with AdamW."""

    def __init__(self, make_model: Callable[[nnx.Rngs], Any], learning_rate: float = 2e-3) -> None:
        self._make_model = make_model
        self._graph = nnx.graphdef(nnx.eval_shape(lambda: make_model(nnx.Rngs(0))))
        self._optimizer = optax.adamw(optax.warmup_constant_schedule(0.0, learning_rate, 20))

    def init(self, seed: int | jax.Array) -> PyTree:
        """The first state, with random parameters."""
        return self.start(nnx.state(self._make_model(nnx.Rngs(jax.random.key(seed)))))

    def start(self, params: PyTree) -> PyTree:
        """The first state, with these parameters."""
        return {"params": params, "opt_state": self._optimizer.init(params)}

    def loss(self, params: PyTree, batch: jax.Array) -> jax.Array:
        """The mean cross-entropy of each next token."""
        logits = nnx.merge(self._graph, params)(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def step(self, state: PyTree, batch: jax.Array) -> tuple[PyTree, jax.Array]:
        """The next state, and the loss on `batch` before the update."""
        loss, grads = jax.value_and_grad(self.loss)(state["params"], batch)
        return self.update(state, grads), loss

    def update(self, state: PyTree, grads: PyTree) -> PyTree:
        """The state after one step of AdamW with these gradients."""
        updates, opt_state = self._optimizer.update(grads, state["opt_state"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "opt_state": opt_state}


def shard(state: PyTree, mesh: Mesh) -> PyTree:
    """Shardings that split each matrix's first divisible axis over the whole mesh."""

    def choose(x: Any) -> NamedSharding:
        fits = [axis for axis, n in enumerate(x.shape) if x.ndim > 1 and n % mesh.size == 0]
        return NamedSharding(mesh, jax.P(*[None] * fits[0], mesh.axis_names) if fits else jax.P())

    return jax.tree.map(choose, state)
