"""Giving saved values another type. They may be rounded, but never turned into other numbers."""

import jax.numpy as jnp
import numpy as np

from perturbax.errors import InputError
from perturbax.layout.boxes import allocate

_RUN = 2**18  # Values that are cast and checked at a time, so that the check takes little memory.


def cast_values(values: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    """`values` as `dtype`. It is an error if one overflows, or if an integer would differ."""
    if values.dtype == dtype:
        return values
    out = allocate(values.shape, dtype)
    source, target = values.reshape(-1), out.reshape(-1)
    rounds, is_complex = jnp.issubdtype(dtype, jnp.inexact), dtype.kind == "c"
    with np.errstate(all="ignore"):
        for start in range(0, source.size, _RUN):
            old, new = _widen(source[start : start + _RUN]), target[start : start + _RUN]
            new[...] = old if is_complex else np.real(old)
            back = _widen(new)
            wrong = back != old
            if rounds:
                wrong &= (np.isfinite(back) != np.isfinite(old)) | (np.isnan(back) != np.isnan(old))
                if old.dtype.kind == "c" and not is_complex:
                    wrong |= np.imag(old) != 0
            if wrong.any():
                raise InputError(
                    f"state{path} holds {old[wrong][0]}, which {dtype} cannot. Keep its type, "
                    f"{values.dtype}, and convert it yourself."
                )
    return out


def _widen(x: np.ndarray) -> np.ndarray:
    """The same numbers in a type of NumPy's own: JAX's narrow ones do not all mix."""
    return x if x.dtype.isbuiltin == 1 else x.astype(np.float32)
