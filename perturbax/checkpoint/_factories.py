"""The four policies."""

import numbers
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack

from perturbax.checkpoint.block_map import Distance, Settings
from perturbax.checkpoint.policy import Policy
from perturbax.errors import InputError
from perturbax.layout.blocks import BlockKind
from perturbax.layout.ties import Ties

Scope = Literal["device", "global"]


class Options(TypedDict, total=False):
    """The keywords that every policy takes. Paths are written as `jax.tree_util.keystr` does.

    Attributes:
        blocks: The unit of saving: "tile" (the default: up to 256 consecutive values of a shard),
            "row" (one index of axis 0) or "leaf"; or a function of a leaf's path and of an object
            with its `shape` and `dtype` that returns one of these.
        ties: By default each optimizer leaf is saved with the parameter that it mirrors. A
            mapping from a follower's path to its leader's path, or to None, corrects that; a
            function of the path replaces it.
        exact_below: Leaves with fewer values go whole into every patch. The default is 256.
        seed: Of the random projections and draws.
        offload: Whether reference copies live in host memory. A `Manager` runs the whole policy
            on the host unless this is False. `Policy.update` keeps them on the devices unless it
            is True, and then they visit the devices a chunk at a time.
    """

    blocks: BlockKind | Callable[[str, Any], BlockKind]
    ties: Ties | None
    exact_below: int
    seed: int
    offload: bool | None


def priority(
    fraction: float,
    *,
    scope: Scope = "device",
    reference: Literal["projection", "copy"] = "projection",
    distance: Distance | None = None,
    **options: Unpack[Options],
) -> Policy:
    """Save, exactly, the `fraction` of blocks that are furthest from their saved value.

    From Qiao et al., "Fault Tolerance in Iterative-Convergent Machine Learning", whose policy is
    `scope="global", reference="copy"`.

    Args:
        fraction: The share of blocks in each patch, rounded up.
        scope: Rank each device's blocks apart, without communication, or all together.
        reference: Estimate distances from a few random projections of each block, or measure
            them against a full copy of the parameters.
        distance: `distance(path, new, old)` scores two `[num_blocks, width]` arrays as
            `[num_blocks]`; a block's scores on several shards add up. It needs
            `reference="copy"`. The default is the squared Euclidean distance.
        **options: See `Options`.

    >>> import jax.numpy as jnp
    >>> from perturbax.checkpoint import apply
    >>> policy = priority(1 / 4, blocks="row")
    >>> saved = jnp.zeros((4, 256))
    >>> state = saved.at[1].set(1.0).at[2].set(50.0)
    >>> carry, patch = policy.update(policy.init(saved), state)
    >>> apply(saved, patch)[:, 0].tolist()
    [0.0, 0.0, 50.0, 0.0]
    """
    _check_choice("reference", reference, ("projection", "copy"))
    if distance is not None and reference != "copy":
        raise InputError("A `distance` needs the saved values. Pass reference='copy' with it.")
    return _policy(Settings(reference, fraction, None, scope, distance, **options))


def round_robin(fraction: float, **options: Unpack[Options]) -> Policy:
    """Save, exactly, each device's next `fraction` of blocks in turn."""
    return _policy(Settings("round_robin", fraction, **options))


def random(fraction: float, **options: Unpack[Options]) -> Policy:
    """Save, exactly, a `fraction` of each device's blocks, drawn anew for each patch."""
    return _policy(Settings("random", fraction, **options))


def delta(
    bits: int,
    *,
    fraction: float | None = None,
    scope: Scope = "device",
    distance: Distance | None = None,
    **options: Unpack[Options],
) -> Policy:
    """Save every block's change since its replayed value, in `bits` bits a value.

    What rounding leaves out is part of the next change, so errors do not build up. Non-negative
    blocks stay so, and Adam's first moment never outgrows its second. The carry is one copy of
    the state.

    Args:
        bits: 1, 2, 4 or 8. A float32 patch is `(bits + 1/4) / 32` of the state.
        fraction: If given, only this share of blocks is saved, chosen as by `priority` with
            `scope` and `distance`.
        **options: See `Options`.
    """
    _check_choice("bits", bits, (1, 2, 4, 8))
    if fraction is None:
        return _policy(Settings("all", 1.0, int(bits), scope, **options))
    return _policy(Settings("copy", fraction, int(bits), scope, distance, **options))


def _policy(settings: Settings) -> Policy:
    if not (isinstance(settings.fraction, numbers.Real) and 0 < float(settings.fraction) <= 1):
        raise InputError(
            f"`fraction` is {settings.fraction!r}. Pass a number above 0 and at most 1, like 1 / 8."
        )
    _check_choice("scope", settings.scope, ("device", "global"))
    if not callable(settings.blocks):
        _check_choice("blocks", settings.blocks, ("tile", "row", "leaf"))
    return Policy(settings)


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise InputError(f"`{name}` is {value!r}. Use one of {', '.join(map(repr, choices))}.")
