"""The small transformer as a Flax NNX module."""

import jax
from flax import nnx

from perturbax.models.transformer import Decoder

__all__ = ["Transformer"]


class Transformer(nnx.Module):
    """A `Decoder` that owns its parameters. Call it on `[batch, length]` tokens for logits.

    Args:
        num_symbols: The size of the vocabulary.
        context: The most tokens in a sequence.
        width: The size of each token's embedding.
        num_layers: The number of layers.
        num_heads: The number of attention heads, which must divide `width`.
        rngs: Its `params` stream draws the parameters.
    """

    def __init__(
        self,
        num_symbols: int,
        *,
        context: int = Decoder.context,
        width: int = Decoder.width,
        num_layers: int = Decoder.num_layers,
        num_heads: int = Decoder.num_heads,
        rngs: nnx.Rngs,
    ) -> None:
        self.decoder = Decoder(num_symbols, context, width, num_layers, num_heads)
        self.params = nnx.data(jax.tree.map(nnx.Param, self.decoder.init(rngs.params())))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.decoder.apply(nnx.as_pure(self.params), tokens)
