"""Leaves' paths, as `jax.tree_util.keystr` writes them, apart from their containers' types."""

import ast
import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import FlattenedIndexKey, PyTreeDef

from perturbax.errors import InputError
from perturbax.layout.leaves import Leaf

Keys = tuple[str | int, ...]
# For containers that JAX knows only by their children's positions: the path of each, and what
# looks like the children's names in its static data.
HiddenKeys = tuple[tuple[str, Keys], ...]

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_KEY = re.compile(
    rf"\[(?P<text>{_QUOTED})\]"
    r"|\[(?:<flat index )?(?P<number>-?[0-9]{1,30})>?\]"
    rf"|\[(?P<other>(?:{_QUOTED}|[^\]'\"])*)\]"
    r"|\.(?P<name>[^.\[]*)"
    r"|(?P<rest>.[^.\[]*)",
    re.DOTALL,
)
_DEEPEST = 4  # How far into a container's static data its children's names are looked for.


@functools.lru_cache(maxsize=2**16)
def keys_of(path: str) -> Keys:
    """The keys along a path. Any key but a string or an integer is given as its `repr`.

    >>> keys_of("['opt'][0].mu['a.b']")
    ('opt', 0, 'mu', 'a.b')
    """
    return tuple(map(_key, _KEY.finditer(path)))


def names_of(path: str) -> tuple[str, ...]:
    """What two paths have in common if they lead to the same leaf."""
    return tuple(map(str, keys_of(path)))


def nest(paths: Sequence[Keys], values: Iterable[Any]) -> Any:
    """Nested dictionaries with each value at its path. An empty path is of a bare value."""
    root: dict[Any, Any] = {}
    for keys, value in zip(paths, values, strict=True):
        node, (*above, last) = root, (None, *keys)
        for key in above:
            node = node.setdefault(key, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict) or last in node:
            raise InputError(
                f"Two leaves were saved under {'/'.join(map(str, keys))}, so dictionaries cannot "
                "hold them. Load them with a template like the saved state."
            )
        node[last] = value
    return root.get(None, {})


def find_hidden_keys(treedef: Any, leaves: Sequence[Leaf]) -> HiddenKeys:
    """What shows the order of the children of each container that is registered without keys."""
    if not any("<flat index" in leaf.path for leaf in leaves):
        return ()
    tree = treedef.unflatten(range(treedef.num_leaves))
    paths, found = [path for path, _ in jax.tree.leaves_with_path(tree)], []

    def visit(node: Any, first: int, depth: int) -> None:
        if not (node.num_leaves and (data := node.node_data())):
            return
        children, path = node.children(), paths[first]
        is_keyless = isinstance(path[depth], FlattenedIndexKey)
        if is_keyless and (names := _find_names(data[1], len(children))):
            found.append((jax.tree_util.keystr(path[:depth]), names))
        for child in children:
            visit(child, first, depth + 1)
            first += child.num_leaves

    visit(treedef, 0, 0)
    return tuple(found)


def _key(match: re.Match[str]) -> str | int:
    text = match[match.lastgroup or 0]
    if match.lastgroup == "number":
        return int(text)
    if match.lastgroup != "text":
        return text
    try:
        return ast.literal_eval(text) if "\\" in text else text[1:-1]
    except (SyntaxError, ValueError):
        return text


def _find_names(static: Any, count: int) -> Keys:
    """A name for each of `count` children, from the runs of as many different keys in `static`."""
    plain, compound = [], []
    for value in _walk(static):
        names = tuple(map(_label, parts := _parts(value)))
        if len(set(names)) == len(names) == count and None not in names:
            (plain if all(isinstance(x, str | int) for x in parts) else compound).append(names)
    runs = [names for names in plain if isinstance(names[0], str)] or plain or compound[-1:]
    return runs[0] if len(runs) == 1 else tuple(map(_label, zip(*runs, strict=True)))  # type: ignore


def _label(value: Any) -> str | int | None:
    """A key, or the keys in a tuple or an object that stands for one."""
    if isinstance(value, str | int):
        return str(value) if isinstance(value, str) else int(value)
    return "/".join(str(x) for x in _walk(value) if isinstance(x, str | int)) or None


def _walk(static: Any) -> Iterator[Any]:
    waiting = collections.deque([(static, 0)])
    while waiting:
        value, depth = waiting.popleft()
        yield value
        if depth < _DEEPEST:
            inner = [*_parts(value), *(value.values() if isinstance(value, Mapping) else ())]
            waiting += [(part, depth + 1) for part in inner]


def _parts(value: Any) -> list[Any]:
    """What `value` holds, if that has the same order in every process."""
    if isinstance(value, tuple | list | Mapping | KeysView):
        return list(value)
    if isinstance(value, PyTreeDef):
        return [data[1], *value.children()] if (data := value.node_data()) else []
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []
