"""Which stored leaf belongs to each leaf of a template, and whether the two fit."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import jax

from perturbax.errors import InputError
from perturbax.formats._paths import HiddenKeys, Keys, names_of
from perturbax.formats._schema import Schema, StoredLeaf
from perturbax.layout.leaves import Leaf

_MOST_LISTED = 8  # Leaves in an error, for each way in which they can differ.


Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


class Allow(NamedTuple):
    """How a template may differ from what was saved."""

    cast: bool = False
    missing: bool = False
    unused: bool = False
    rename: Rename = None
    new_names: bool = False  # Whether a renamed leaf may have been saved under its new name since.


@dataclasses.dataclass(frozen=True)
class Match:
    sources: tuple[int | None, ...]  # For each leaf of the template, the index of the stored one.
    cast: tuple[int, ...]  # The template's leaves that have another type than was saved.
    unused: tuple[str, ...]  # The paths of the stored leaves that are not read.
    is_renamed: bool = False

    @property
    def missing(self) -> list[int]:
        return [i for i, source in enumerate(self.sources) if source is None]

    @property
    def is_whole(self) -> bool:
        """Whether the result is the saved state, no more and no less."""
        return not (self.cast or self.unused or self.missing or self.is_renamed)


def dotted_name(path: str) -> str:
    """A leaf's name in `rename` and in safetensors: its keys, joined by dots."""
    return ".".join(names_of(path)) or "state"


def path_of(keys: Keys) -> str:
    """The path of a leaf that was saved without the types of its containers."""
    return "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)


def find_renamed(paths: Sequence[str], rename: Rename) -> dict[int, str | None]:
    """For each of `paths` that `rename` changes, by its index: the saved name, or None."""
    if rename is None:
        return {}
    names = list(map(dotted_name, paths))
    if isinstance(rename, Mapping):
        _check_keys(rename, names)
        found = [_look_up(rename, name) for name in names]
    elif callable(rename):
        found = [_check_name(name, rename(name)) for name in names]
    else:
        raise InputError(
            f"`rename` is a {type(rename).__name__}. Pass a dictionary or a function, from a name "
            'in the template such as "params.head.w" to the saved name, or to None.'
        )
    return {i: old for i, old in enumerate(found) if old != names[i]}


def pair_leaves(paths: Sequence[str], saved: Sequence[str], allow: Allow) -> list[int | None]:
    """As `pair_paths`, after renaming. Several of `paths` may then lead to one saved leaf."""
    sources, renamed = pair_paths(paths, saved), find_renamed(paths, allow.rename)
    if not renamed:
        return sources
    names = list({name for name in renamed.values() if name is not None})
    found = pair_paths([path_of(tuple(name.split("."))) for name in names], saved)
    by_name = dict(zip(names, found, strict=True))
    for i, name in renamed.items():
        if name is None:
            sources[i] = None
        elif by_name[name] is not None or not allow.new_names:
            sources[i] = by_name[name]
    return sources


def pair_paths(paths: Sequence[str], saved: Sequence[str]) -> list[int | None]:
    """For each of `paths`, the index of the one in `saved` that leads to the same leaf, or None.

    An attribute, a dictionary's key and a position are the same if they are spelt the same. The
    `value` in which Flax wraps an array may be left out, and a key with dots may stand for nested
    ones. What is ambiguous is not paired.
    """
    if list(paths) == list(saved):
        return list(range(len(paths)))
    sources: list[int | None] = [None] * len(paths)
    for spelling in str, names_of, _unwrapped, _flattened:
        taken = set(sources)
        ours = _unique(spelling, {i: x for i, x in enumerate(paths) if sources[i] is None})
        theirs = _unique(spelling, {j: x for j, x in enumerate(saved) if j not in taken})
        for key, i in ours.items():
            sources[i] = theirs.get(key)
    return sources


def match_template(
    leaves: Sequence[Leaf],
    hidden: HiddenKeys,
    schema: Schema,
    allow: Allow,
    where: str,
    other_items: Sequence[str] = (),
) -> Match:
    """Pair a template's `leaves` with those saved in `where`, or raise with all that differs.

    Args:
        other_items: The paths of leaves that were saved beside those of `schema`.
    """
    _check_order(hidden, schema, where)
    saved, paths = schema.leaves, [leaf.path for leaf in leaves]
    saved_paths, renamed = [old.path for old in saved], find_renamed(paths, allow.rename)
    sources = pair_leaves(paths, saved_paths, allow)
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
    unused = [path for j, path in enumerate(saved_paths) if j not in taken] + list(other_items)
    match = Match(tuple(sources), tuple(cast), tuple(unused), bool(renamed))
    # To keep the template's value is to allow both that a leaf was not saved, and that it was.
    kept = [i for i, name in renamed.items() if name is None]
    replaced = pair_paths([paths[i] for i in kept], saved_paths) if kept else []
    declined = {saved_paths[j] for j in replaced if j is not None}

    def differs(i: int) -> str:
        leaf, old = pairs[i]
        if (str(leaf.dtype), leaf.shape) == (old.dtype, old.shape):
            return f"state{leaf.path} is {old.dtype}, which JAX has only with jax_enable_x64"
        return (
            f"state{leaf.path} is {leaf.dtype}{list(leaf.shape)} in the template but "
            f"{old.dtype}{list(old.shape)} in the checkpoint"
        )

    def is_absent(i: int) -> str:
        known_as = f" as {renamed[i]!r}" if i in renamed else ""
        return f"state{paths[i]} is in the template but not in the checkpoint{known_as}"

    absent = sorted(set(match.missing).difference(kept))
    problems = {
        "Give these their saved shapes and kinds of key, or leave them out": map(differs, unfit),
        "Pass allow_cast=True to convert these": map(differs, () if allow.cast else cast),
        _advise_on_missing([paths[i] for i in absent], saved, has_others=bool(pairs)): map(
            is_absent, () if allow.missing and pairs else absent
        ),
        "Pass allow_unused=True to leave these unread": (
            f"state{path} is in the checkpoint but not in the template"
            for path in (() if allow.unused else unused)
            if path not in declined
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


def _flattened(path: str) -> str:
    return dotted_name(path.removesuffix(".value"))


def _starts(name: str) -> list[str]:
    """A name, and those of the parts that it is in. The longest comes first."""
    keys = name.split(".")
    return [".".join(keys[:n]) for n in range(len(keys), 0, -1)]


def _look_up(rename: Mapping[str, str | None], name: str) -> str | None:
    for start in _starts(name):
        if start in rename:
            old = _check_name(start, rename[start])
            return None if old is None else (old + name[len(start) :]).removeprefix(".")
    return name


def _check_keys(rename: Mapping[str, str | None], names: list[str]) -> None:
    known = {start for name in names for start in _starts(name)}
    for key in rename:
        if key not in known:
            near = difflib.get_close_matches(str(key), known, 3, 0)
            raise InputError(
                f"`rename` has {key!r}, which is not in the template. It leads from the template's "
                f"names, such as {', '.join(map(repr, near))}, to the saved ones."
            )


def _check_name(name: str, old: object) -> str | None:
    if not (old is None or isinstance(old, str)):
        raise InputError(
            f"`rename` gives {old!r} for {name!r}. Give the saved leaf's keys, joined by dots; or "
            "None to keep the template's value."
        )
    return old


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
        return "Pass `rename=`, or allow_missing=True to keep the template's values for these"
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
