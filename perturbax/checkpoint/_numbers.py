"""Floats as bit patterns, in which the quantisers do their arithmetic."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Numbers:
    """The float type that a leaf is worked on in, and the integer type of its bit patterns."""

    float: np.dtype
    int: np.dtype

    @classmethod
    def of(cls, dtype: Any) -> "Numbers":
        width = 64 if jnp.dtype(dtype).itemsize == 8 else 32
        return cls(np.dtype(f"float{width}"), np.dtype(f"int{width}"))

    @property
    def mantissa(self) -> Any:
        """How many bits the fraction has."""
        return np.finfo(self.float).nmant

    @property
    def octave(self) -> Any:
        """The pattern of the smallest normal number, and the step that doubles any number."""
        return 1 << self.mantissa

    @property
    def drop(self) -> Any:
        """How many low bits a 16-bit field leaves out."""
        return 8 * self.int.itemsize - 16

    def constant(self, value: Any) -> Any:
        return np.array(value).astype(self.float).view(self.int).item()

    def pattern(self, x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x.astype(self.float), self.int)

    def value(self, pattern: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(pattern, self.float)

    def magnitude(self, pattern: jax.Array) -> jax.Array:
        return pattern & np.iinfo(self.int).max

    def ordered(self, pattern: jax.Array) -> jax.Array:
        """Integers in the order of the floats, with each NaN at one end. It undoes itself."""
        return pattern ^ self.magnitude(pattern >> 8 * self.int.itemsize - 1)

    def finite(self, pattern: jax.Array) -> jax.Array:
        return self.magnitude(pattern) < self.constant(np.inf)

    def is_zero(self, pattern: jax.Array) -> jax.Array:
        """Denormal numbers count as zero, as they do in XLA's arithmetic."""
        return self.magnitude(pattern) < self.octave

    def sign(self, pattern: jax.Array) -> jax.Array:
        """1 or -1, by the sign bit."""
        return pattern >> 8 * self.int.itemsize - 1 | 1

    def round(self, x: jax.Array) -> jax.Array:
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)

    def whole(self, x: jax.Array) -> jax.Array:
        """A small whole float as an integer, faster than by a conversion, which saturates."""
        return self.pattern(x + 1.5 * self.octave) - self.constant(1.5 * self.octave)
