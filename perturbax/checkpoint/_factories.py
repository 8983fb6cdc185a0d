"""The five policies."""

import dataclasses
import difflib
import inspect
import numbers
import warnings
from collections.abc import Callable, Mapping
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
            "row" (one index of axis 0) or "leaf"; or a function `(path, leaf)` that returns one of
            these. `leaf` has the array's global `shape` and its `dtype`, but no values.
        ties: By default each optimizer leaf is saved with the parameter that it mirrors. A mapping
            from a follower's path to its leader's path, or to None, corrects that; a function of
            the path replaces it.
        exact: A function `(path, leaf)`, as for `blocks`. Where it is true, every patch brings the
            leaf up to date exactly, as `lossless` does. If that is nowhere, a warning is logged.
        exact_below: Leaves of fewer values than this are always saved exactly. The default is 256.
        seed: The seed of the random projections and draws. The default is 0.
        offload: Whether reference copies live in host memory. A `Manager` runs the whole policy on
            the host unless this is False. `Policy.update` keeps them on the devices unless it is
            True, and then they visit the devices a leaf at a time.
    """

    blocks: BlockKind | Callable[[str, Any], BlockKind]
    ties: Ties | None
    exact: Callable[[str, Any], bool] | None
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
        scope: "device" ranks each device's blocks apart, without communication. "global" ranks all
            blocks together.
        reference: "projection" estimates distances from a few random projections of each block.
            "copy" measures them against a full copy of the parameters.
        distance: `distance(path, new, old)` scores two `[num_blocks, width]` arrays as
            `[num_blocks]`; a block's scores on several shards add up. It needs `reference="copy"`.
            The default is the squared Euclidean distance.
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
    return _policy(Settings(reference, fraction, None, scope, distance), options)


def round_robin(fraction: float, **options: Unpack[Options]) -> Policy:
    """Save, exactly, each device's next `fraction` of blocks in turn.

    Args:
        fraction: The share of blocks in each patch.
        **options: The keywords that every policy takes; see `Options`.
    """
    return _policy(Settings("round_robin", fraction), options)


def random(fraction: float, **options: Unpack[Options]) -> Policy:
    """Save, exactly, a `fraction` of each device's blocks, drawn anew for each patch.

    Args:
        fraction: The share of blocks in each patch.
        **options: The keywords that every policy takes; see `Options`.
    """
    return _policy(Settings("random", fraction), options)


def delta(
    bits: int,
    *,
    fraction: float | None = None,
    scope: Scope = "device",
    distance: Distance | None = None,
    **options: Unpack[Options],
) -> Policy:
    """Save every block's change since its replayed value, in about `bits` bits a value.

    What rounding leaves out is part of the next change, so errors do not build up. No value comes
    back much larger than it is, and no non-negative block much smaller, so rounding cannot blow up
    an optimizer's next step. The carry is one copy of the state.

    Args:
        bits: 1, 2, 4 or 8. Stored, a patch of a float32 state that moves everywhere is about
            `bits / 32` of it. In memory it has a byte for each value.
        fraction: If given, only this share of blocks is saved: those that moved most.
        scope: With a `fraction`, "device" ranks each device's blocks apart, and "global" all
            together.
        distance: With a `fraction`, a function that scores the blocks, as for `priority`. Without
            one, nothing is ranked, and passing this gives a warning.
        **options: See `Options`.
    """
    _check_choice("bits", bits, (1, 2, 4, 8))
    if fraction is None:
        if distance is not None:
            warnings.warn(
                "`distance` is not used: without a `fraction`, `delta` saves every block. Pass a "
                "`fraction` too, or leave `distance` out.",
                stacklevel=2,
            )
        return _policy(Settings("all", 1.0, int(bits), scope), options)
    return _policy(Settings("copy", fraction, int(bits), scope, distance), options)


def lossless(**options: Unpack[Options]) -> Policy:
    """Save every bit that changed, so that a state restored from patches is exact.

    A `Manager` keeps a copy of the state in host memory, and stores the compressed difference of
    the blocks that changed. That pays if much of the state stands still. Under the pure transforms
    shapes are static, so a patch is a copy of the state.

    Args:
        **options: See `Options`. None of them changes what is restored.
    """
    return _policy(Settings("lossless"), options)


def _policy(settings: Settings, options: Options) -> Policy:
    known = list(Options.__annotations__)
    for name in (name for name in options if name not in known):
        close = difflib.get_close_matches(name, known, 1)
        raise TypeError(
            f"This policy takes no `{name}`. "
            + (f"Did you mean `{close[0]}`? " if close else "Leave it out. ")
            + f"Besides its own arguments, every policy takes {', '.join(known)}."
        )
    settings = dataclasses.replace(settings, **options)
    if not (isinstance(settings.fraction, numbers.Real) and 0 < float(settings.fraction) <= 1):
        raise InputError(
            f"`fraction` is {settings.fraction!r}. Pass a number above 0 and at most 1, like 1 / 8."
        )
    _check_choice("scope", settings.scope, ("device", "global"))
    if not callable(settings.blocks):
        _check_choice("blocks", settings.blocks, ("tile", "row", "leaf"))
    if not (settings.exact is None or callable(settings.exact)):
        raise InputError(
            f"`exact` is {settings.exact!r}. Pass a function of a path and a leaf, such as "
            "`lambda path, leaf: 'amax' in path`. For all leaves, use `checkpoint.lossless()`."
        )
    if not (settings.ties is None or callable(settings.ties) or isinstance(settings.ties, Mapping)):
        raise InputError(
            f"`ties` is {settings.ties!r}. Pass a mapping from a follower's path to its leader's, "
            "or a function of the path."
        )
    _check_signature("exact", settings.exact, "path", "leaf")
    _check_signature("blocks", settings.blocks, "path", "leaf")
    _check_signature("ties", settings.ties, "path")
    _check_signature("distance", settings.distance, "path", "new", "old")
    return Policy(settings)


def _check_signature(name: str, function: Any, *arguments: str) -> None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # It is no function, or a built-in one that does not tell.
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        wanted = ", ".join(arguments)
        raise InputError(
            f"`{name}` takes {signature}, but it will be called with ({wanted}). "
            f"Write it as `lambda {wanted}: ...`."
        ) from None


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise InputError(f"`{name}` is {value!r}. Use one of {', '.join(map(repr, choices))}.")
