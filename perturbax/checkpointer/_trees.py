"""Pytrees as Orbax gives them back: from an abstract tree, or from a description alone.

The engine stores numbers. The rest of a tree (its containers, strings and shardings) is described
here, so that `Checkpointer` can save it beside them.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.tree_util import DictKey, GetAttrKey
from msgspec import Struct

from perturbax.errors import InputError
from perturbax.layout.leaves import PyTree
from perturbax.layout.words import is_key

_log = logging.getLogger("perturbax")
_SCALARS = {kind.__name__: kind for kind in (bool, int, float, complex)}
_EMPTY = {kind.__name__: kind for kind in (dict, list, tuple, type(None))}
_ADVICE = "To load only what both trees have, set the context's `pytree.loading.partial_load`."
_Keys = tuple[str | int, ...]  # A number is a place in a sequence.


class MismatchError(InputError, KeyError):
    """What is asked for is not what was saved. Callers of Orbax catch that as a `KeyError`."""

    __str__ = InputError.__str__  # A `KeyError` would put the message in quotes.


class _Mesh(Struct, frozen=True, array_like=True):
    sizes: tuple[int, ...]
    names: tuple[str, ...]
    types: tuple[str, ...]
    devices: tuple[int, ...]


class Node(Struct, frozen=True, array_like=True):
    """A leaf or an empty container."""

    keys: _Keys
    kind: str  # "jax", "key", "numpy", or the name of a Python type.
    text: str = ""  # An array's dtype, a key's implementation, or a string itself.
    shape: tuple[int, ...] = ()
    mesh: int | None = None  # An index into `Description.meshes`.
    spec: tuple[str | tuple[str, ...] | None, ...] = ()


class Description(Struct, frozen=True):
    nodes: tuple[Node, ...]
    meshes: tuple[_Mesh, ...]


@dataclasses.dataclass(frozen=True)
class AbstractNumpyArray:
    """What `metadata` says of a NumPy array."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Request(NamedTuple):
    """How to load one tree."""

    template: PyTree  # For a recovery: None stands for all that is not read from its state.
    finish: Callable[[PyTree], PyTree]  # Turns what was read into the result.


def is_tree(tree: Any) -> bool:
    """Whether all its leaves are arrays, numbers or strings."""
    kinds = jax.Array, np.ndarray, np.generic, str, *_SCALARS.values()
    return all(isinstance(x, kinds) for x in jax.tree.leaves(tree))


def take_out_strings(name: str, tree: PyTree) -> tuple[PyTree, dict[str, str]]:
    """`tree` with None for each string, and those by their paths in `{name: tree}`."""
    if not any(isinstance(x, str) for x in jax.tree.leaves(tree)):
        return tree, {}
    leaves = jax.tree.leaves_with_path({name: tree})
    strings = {jax.tree_util.keystr(path): str(x) for path, x in leaves if isinstance(x, str)}
    return jax.tree.map(lambda x: None if isinstance(x, str) else x, tree), strings


class Describer:
    """Describes named trees. Most are as at the last save, which is quicker to find out."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Any, Description]] = {}

    def describe(self, name: str, tree: PyTree) -> Description:
        leaves, treedef = jax.tree.flatten(tree)
        signature = treedef, list(map(_signature, leaves))
        with contextlib.suppress(ValueError):  # A static field cannot be compared.
            if name in self._last and self._last[name][0] == signature:
                return self._last[name][1]
        self._last[name] = signature, (description := _describe_tree(tree))
        return description


def _signature(x: Any) -> Any:
    if isinstance(x, str):
        return x
    if hasattr(x, "shape"):
        return type(x), x.shape, x.dtype, getattr(x, "sharding", None)
    return type(x)


def _describe_tree(tree: PyTree) -> Description:
    meshes: dict[Mesh, int] = {}

    def describe(keys: _Keys, x: Any) -> Node:
        if isinstance(x, str):
            return Node(keys, "str", str(x))
        if isinstance(x, np.ndarray | np.generic):
            return Node(keys, "numpy", x.dtype.name, x.shape)
        if not isinstance(x, jax.Array):
            kinds = {} if hasattr(x, "_fields") else _SCALARS | _EMPTY
            return Node(keys, next((n for n, k in kinds.items() if isinstance(x, k)), "NoneType"))
        kind = ("key", str(jax.random.key_impl(x))) if is_key(x.dtype) else ("jax", x.dtype.name)
        if not isinstance(sharding := getattr(x, "sharding", None), NamedSharding):
            return Node(keys, *kind, x.shape)
        mesh = meshes.setdefault(sharding.mesh, len(meshes))  # type: ignore
        return Node(keys, *kind, x.shape, mesh, tuple(sharding.spec))

    nodes = tuple(describe(_keys(p), x) for p, x in jax.tree.leaves_with_path(tree, _is_empty))
    return Description(nodes, tuple(map(_describe_mesh, meshes)))


def abstract_tree(description: Description) -> PyTree:
    """The saved tree as dictionaries and lists, with abstract leaves."""
    meshes = list(map(_find_mesh, description.meshes))
    return _nest([(node.keys, _abstract(node, meshes)) for node in description.nodes])


def request_tree(name: str, description: Description, abstract: PyTree, partial: bool) -> Request:
    """Match `abstract` with what was saved. If it is None, all is loaded as it was saved.

    Args:
        partial: Whether `abstract` may lack saved leaves, and have others, which stay as they are.
    """
    meshes = list(map(_find_mesh, description.meshes))
    saved = {_text(node.keys): node for node in description.nodes if node.kind not in _EMPTY}
    abstract = abstract_tree(description) if abstract is None else abstract
    pairs, treedef = jax.tree.flatten_with_path(abstract, lambda x: x is None)
    wanted = [(_text(_keys(path)), x) for path, x in pairs]
    _check_paths(name, saved, dict(wanted), partial)
    templates = [
        _template(f"{name}{jax.tree_util.keystr(path)}", x, saved.get(keys), meshes)
        for (path, x), (keys, _) in zip(pairs, wanted, strict=True)
    ]

    def finish(loaded: PyTree) -> PyTree:
        values, leaves = iter(jax.tree.leaves(loaded)), []
        for (keys, x), template in zip(wanted, templates, strict=True):
            if template is not None:
                leaves.append(_like(template, next(values)))
            else:
                leaves.append(x if x is None or x is ... or keys not in saved else saved[keys].text)
        return treedef.unflatten(leaves)

    return Request(treedef.unflatten(templates), finish)


def _check_paths(name: str, saved: dict[Any, Node], wanted: dict[Any, Any], partial: bool) -> None:
    def listed(paths: list[tuple[str, ...]]) -> str:
        shown = ", ".join(repr(".".join((name, *path))) for path in paths[:5])
        return f"{shown} and {len(paths) - 5} more" if len(paths) > 5 else shown

    if missing := [path for path, x in wanted.items() if x is not None and path not in saved]:
        if not partial:
            raise MismatchError(f"The checkpoint has no {listed(missing)}. {_ADVICE}")
        _log.warning("The checkpoint has no %s, so the given values stay.", listed(missing))
    if not partial and (unused := [path for path in saved if path not in wanted]):
        raise MismatchError(f"The checkpoint also has {listed(unused)}. {_ADVICE}")


def _template(path: str, x: Any, node: Node | None, meshes: Sequence[Mesh | None]) -> Any:
    """What a recovery needs in order to load `node` as the abstract leaf `x` says."""
    if x is None or x is ... or node is None:
        return None
    if _is_string(x) != (node.kind == "str"):
        raise MismatchError(f"{path} was saved as a {node.kind} value, but {x!r} is asked for.")
    if node.kind == "str":
        return None
    saved: Any = _abstract(node, meshes)
    saved = saved if hasattr(saved, "shape") else np.asarray(saved)
    if isinstance(x, type) and x in _SCALARS.values():
        x = x()
    elif x is jax.ShapeDtypeStruct or x is jax.Array:
        x = saved if node.kind in ("jax", "key") else jax.ShapeDtypeStruct(node.shape, saved.dtype)
    elif x is np.ndarray:
        x = AbstractNumpyArray(node.shape, saved.dtype)
    is_array = hasattr(x, "shape") and hasattr(x, "dtype")
    if not (is_array or type(x) in _SCALARS.values()):
        raise InputError(f"{path} is a {type(x).__name__}. Pass an array, a number or a string.")
    if (shape := tuple(x.shape) if is_array else ()) != node.shape:
        raise MismatchError(f"{path} was saved with shape {node.shape}, but {shape} is asked for.")
    if not is_array or isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic):
        return x
    if hasattr(x, "sharding"):
        return jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding)
    return np.broadcast_to(np.zeros((), x.dtype), shape)


def _like(template: Any, value: Any) -> Any:
    """A recovery gives a scalar back as it was saved, and Orbax as it is asked for."""
    if type(template) in _SCALARS.values():
        return type(template)(value)
    if type(value) not in _SCALARS.values():
        return value
    value = np.asarray(value, template.dtype)
    return jax.device_put(value, template.sharding) if hasattr(template, "sharding") else value


def _abstract(node: Node, meshes: Sequence[Mesh | None]) -> Any:
    if node.kind == "numpy":
        return AbstractNumpyArray(node.shape, jnp.dtype(node.text))
    if node.kind not in ("jax", "key"):
        return "string" if node.kind == "str" else (_SCALARS | _EMPTY)[node.kind]()
    mesh = None if node.mesh is None else meshes[node.mesh]
    sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*node.spec))
    dtype = _key_dtype(node.text) if node.kind == "key" else jnp.dtype(node.text)
    return jax.ShapeDtypeStruct(node.shape, dtype, sharding=sharding)


@functools.cache
def _key_dtype(implementation: str) -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl=implementation)).dtype


def _describe_mesh(mesh: Mesh) -> _Mesh:
    types, ids = tuple(t.name for t in mesh.axis_types), tuple(d.id for d in mesh.devices.flat)
    return _Mesh(mesh.axis_sizes, tuple(map(str, mesh.axis_names)), types, ids)


def _find_mesh(mesh: _Mesh) -> Mesh | None:
    """None if this job lacks some of its devices."""
    present = {device.id: device for device in jax.devices()}
    if not present.keys() >= set(mesh.devices):
        return None
    devices = np.array([present[n] for n in mesh.devices]).reshape(mesh.sizes)
    return Mesh(devices, mesh.names, tuple(AxisType[name] for name in mesh.types))


def _is_string(x: Any) -> bool:
    return x is str or isinstance(x, str)


def _is_empty(x: Any) -> bool:
    return x is None or (isinstance(x, dict | list | tuple) and not x)


def _keys(path: Sequence[Any]) -> _Keys:
    texts = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return tuple(
        text if isinstance(key, DictKey | GetAttrKey) or not text.isdecimal() else int(text)
        for key, text in zip(path, texts, strict=True)
    )


def _text(keys: _Keys) -> tuple[str, ...]:
    return tuple(map(str, keys))


def _nest(pairs: list[tuple[_Keys, Any]]) -> PyTree:
    if pairs and not pairs[0][0]:
        return pairs[0][1]
    groups: dict[Any, list[tuple[_Keys, Any]]] = {}
    for keys, x in pairs:
        groups.setdefault(keys[0], []).append((keys[1:], x))
    if groups and all(isinstance(key, int) for key in groups):
        return [_nest(groups[i]) if i in groups else None for i in range(max(groups) + 1)]
    return {str(key): _nest(group) for key, group in groups.items()}
