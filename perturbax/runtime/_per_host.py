"""Parts of a state that each rank has for itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

import jax

from perturbax.cluster import Peers
from perturbax.errors import InputError
from perturbax.layout.leaves import PER_HOST, Leaf

_T = TypeVar("_T")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass
class PerHost(Generic[_T]):
    """Marks a part of the state that each rank has for itself, such as a replay buffer.

    Each rank gets its own values back, and no policy approximates them. They can be restored only
    by as many ranks as saved them.

    Attributes:
        value: A pytree of NumPy arrays, numbers, and JAX arrays on the rank's own devices, with
            the same shapes and dtypes on every rank.
    """

    value: _T

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, _T]], None]:
        """For JAX, to which it is a pytree."""
        return [(jax.tree_util.GetAttrKey(PER_HOST), self.value)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[_T]) -> Self:
        """For JAX."""
        return cls(*children)


def list_per_host(leaves: Sequence[Leaf]) -> dict[str, str]:
    """The type and shape of each `PerHost` leaf on this rank, by its path."""
    return {x.path: f"{x.dtype}{list(x.shape[1:])}" for x in leaves if x.is_per_host}


def check_alike(peers: Peers, leaves: Sequence[Leaf]) -> None:
    """Raise on all ranks, unless their `PerHost` leaves have the same shapes and dtypes."""

    def judge(lists: list[dict[str, str]]) -> None:
        for rank, own in enumerate(lists):
            for path in lists[0] | own:
                first, other = (x.get(path, "missing") for x in (lists[0], own))
                if first != other:
                    raise InputError(
                        f"state{path} is {first} on rank 0 but {other} on rank {rank}. What is in "
                        "a `PerHost` must have the same shapes and dtypes on every rank: pad it, "
                        "and keep its length beside it."
                    )

    own = list_per_host(leaves)
    peers.agree("compare its PerHost leaves", lambda: own, judge, (dict[str, str], None))
