"""Which stored leaf belongs to each leaf of a template, and whether the two fit."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax

from perturbax.errors import InputError
from perturbax.formats._paths import HiddenKeys, names_of
from perturbax.formats._schema import Schema, StoredLeaf
from perturbax.layout.leaves import Leaf

_MOST_LISTED = 8  # Leaves in an error, for each way in which they can differ.


class Allow(NamedTuple):
    """How a template may differ from what was saved."""

    cast: bool = False
    missing: bool = False
    unused: bool = False


@dataclasses.dataclass(frozen=True)
class Match:
    sources: tuple[int | None, ...]  # For each leaf of the template, the index of the stored one.
    cast: tuple[int, ...]  # The template's leaves that have another type than was saved.
    unused: tuple[str, ...]  # The paths of the stored leaves that the template lacks.

    @property
    def missing(self) -> list[int]:
        return [i for i, source in enumerate(self.sources) if source is None]

    @property
    def is_whole(self) -> bool:
        """Whether the result is the saved state, no more and no less."""
        return not (self.cast or self.unused or self.missing)


def pair_paths(paths: Sequence[str], saved: Sequence[str]) -> list[int | None]:
    """For each of `paths`, the index of the one in `saved` that leads to the same leaf, or None.

    An attribute, a dictionary's key and a position are the same if they are spelt the same. The
    `value` in which Flax wraps an array may be left out. What is ambiguous is not paired.
    """
    if list(paths) == list(saved):
        return list(range(len(paths)))
    sources: list[int | None] = [None] * len(paths)
    for spelling in str, names_of, _unwrapped:
        taken = set(sources)
        ours = _unique(spelling, {i: x for i, x in enumerate(paths) if sources[i] is None})
        theirs = _unique(spelling, {j: x for j, x in enumerate(saved) if j not in taken})
        for key, i in ours.items():
            sources[i] = theirs.get(key)
    return sources


def match_template(
    leaves: Sequence[Leaf], hidden: HiddenKeys, schema: Schema, allow: Allow, where: str
) -> Match:
    """Pair a template's `leaves` with those saved in `where`, or raise with all that differs."""
    _check_order(hidden, schema, where)
    saved = schema.leaves
    sources = pair_paths([leaf.path for leaf in leaves], [old.path for old in saved])
    pairs = {i: (leaves[i], saved[j]) for i, j in enumerate(sources) if j is not None}
    for leaf, old in pairs.values():
        if leaf.is_per_host and old.shape[:1] not in ((), leaf.shape[:1]):
            raise InputError(
                f"state{leaf.path} is in a `PerHost` that {old.shape[0]} ranks saved in {where}, "
                f"and this job has {leaf.shape[0]}. Restart with as many ranks; or leave it out of "
                "the template, pass allow_unused=True and make it anew. `px.load` without a "
                "template gives the values of all ranks, stacked."
            )
    unfit = [i for i, (leaf, old) in pairs.items() if not _can_become(leaf, old)]
    cast = [i for i, pair in pairs.items() if _can_become(*pair) and not _same_type(*pair)]
    taken = set(sources)
    unused = [old.path for j, old in enumerate(saved) if j not in taken]
    match = Match(tuple(sources), tuple(cast), tuple(unused))

    def differs(i: int) -> str:
        leaf, old = pairs[i]
        if (str(leaf.dtype), leaf.shape) == (old.dtype, old.shape):
            return f"state{leaf.path} is {old.dtype}, which JAX has only with jax_enable_x64"
        return (
            f"state{leaf.path} is {leaf.dtype}{list(leaf.shape)} in the template but "
            f"{old.dtype}{list(old.shape)} in the checkpoint"
        )

    absent = [leaves[i].path for i in match.missing]
    problems = {
        "Give these their saved shapes and kinds of key, or leave them out": map(differs, unfit),
        "Pass allow_cast=True to convert these": map(differs, () if allow.cast else cast),
        _advise_on_missing(absent, saved, has_others=bool(pairs)): (
            f"state{path} is in the template but not in the checkpoint"
            for path in (() if allow.missing and pairs else absent)
        ),
        "Pass allow_unused=True to leave these unread": (
            f"state{path} is in the checkpoint but not in the template"
            for path in (() if allow.unused else unused)
        ),
    }
    if text := "".join(_section(fix, list(lines)) for fix, lines in problems.items()):
        raise InputError(f"The template differs from {where}.{text}")
    return match


def _unique(spelling: Callable[[str], Hashable], paths: dict[int, str]) -> dict[Hashable, int]:
    keys = {i: spelling(path) for i, path in paths.items()}
    counts = collections.Counter(keys.values())
    return {key: i for i, key in keys.items() if counts[key] == 1}


def _unwrapped(path: str) -> tuple[str, ...]:
    return names_of(path.removesuffix(".value"))


def _check_order(hidden: HiddenKeys, schema: Schema, where: str) -> None:
    """Refuse to match by position where the positions may have another meaning than they had."""
    if schema.hidden is None:
        return
    saved = {names_of(path): names for path, names in schema.hidden}
    for path, names in hidden:
        old = saved.get(keys := names_of(path))
        if old is None:
            below = (x.path for x in schema.leaves if names_of(x.path)[: len(keys)] == keys)
            is_unsafe = any("<flat index" not in other for other in below)
        elif len(names) == len(old) == 1:
            is_unsafe = False
        else:  # Numbers may be settings that have changed, so they count only if they have moved.
            changed = [(a, b) for a, b in zip(names, old, strict=False) if a != b]
            is_unsafe = any(isinstance(a, str) or a in old or b in names for a, b in changed)
        if is_unsafe:
            raise InputError(
                f"state{path} hides its keys from JAX, so its children match only by position. "
                f"It has {list(names)} in the template but "
                f"{list(old) if old else 'is another kind of container'} in {where}. Fill it as "
                "it was saved, or use a dictionary in its place."
            )


def _advise_on_missing(paths: list[str], saved: Sequence[StoredLeaf], *, has_others: bool) -> str:
    if has_others or not paths:
        return "Pass allow_missing=True to keep the template's values for these"
    names = names_of(paths[0])
    for old in saved if names else ():
        if names_of(old.path)[-len(names) :] == names:
            return f"No path matches. Nest the template as the state was, which has state{old.path}"
    return "No path matches, so even allow_missing=True would read nothing. See `inspect --tree`"


def _section(fix: str, lines: list[str]) -> str:
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    return "\n  ".join([f"\n{fix}:", *lines]) if lines else ""


def _can_become(leaf: Leaf, old: StoredLeaf) -> bool:
    """Whether `old` fits `leaf`, with a cast if need be. Typed keys cannot be cast."""
    new = StoredLeaf.of(leaf)
    has_keys = new.dtype != new.data_dtype or old.dtype != old.data_dtype
    return leaf.shape == old.shape and (not has_keys or _same_type(leaf, old))


def _same_type(leaf: Leaf, old: StoredLeaf) -> bool:
    new = StoredLeaf.of(leaf)
    if new.dtype == old.dtype:
        # Without x64, JAX would narrow a 64-bit value on its way to the device.
        narrowed = leaf.kind == "jax" and jax.dtypes.canonicalize_dtype(old.numbers) != old.numbers
        return (new.data_shape, new.data_dtype) == (old.data_shape, old.data_dtype) and not narrowed
    # A Python scalar has no width: the first jitted step turns it into an array.
    if leaf.kind == "python" and old.dtype == old.data_dtype:
        return leaf.dtype.kind == {"u": "i", "V": "f"}.get(old.numbers.kind, old.numbers.kind)
    return old.kind == "python" and new.dtype == jax.dtypes.canonicalize_dtype(old.numbers).name
