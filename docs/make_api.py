"""Writes api.md from the public names' signatures and docstrings: `make api`."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import perturbax.models

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

This page lists every public name with its arguments. What is not listed here is private. `help()`
has further notes and examples, and `perturbax COMMAND --help` describes each command's options.
`make api` writes this page from the docstrings.
"""
PYTREE_METHODS = "tree_flatten_with_keys", "tree_unflatten"  # Only JAX calls these.


class Entry(typing.NamedTuple):
    """A public function, class, method or property."""

    name: str
    signature: str  # Empty for what users do not call.
    doc: str
    arguments: list[str]  # Its parameters or fields, which `doc` must describe.

    @property
    def summary(self):
        return " ".join(self.doc.split("\n\n")[0].split())

    def section(self, title):
        """The items under `title:` in the docstring, each joined into one line."""
        found = re.search(rf"^{title}:\n((?: {{4}}.*\n?)+)", self.doc, re.MULTILINE)
        items = re.split(r"\n(?= {4}\S)", found[1]) if found else []
        return [" ".join(item.split()) for item in items]

    @property
    def described(self):
        """What the docstring says of each argument or field, by its name."""
        items = self.section("Args") + self.section("Attributes")
        return {name: text.strip() for name, _, text in (item.partition(":") for item in items)}


def modules():
    names = ["", ".checkpoint", ".layout", ".codes", ".faults", ".bounds"]
    names += [f".models.{m.name}" for m in pkgutil.iter_modules(perturbax.models.__path__)]
    return [importlib.import_module(f"perturbax{name}") for name in names if "._" not in name]


def function_entry(name, function, doc=None):
    """Its signature has no annotations, whose text depends on the versions of Python and JAX."""

    def plain(p):
        default = p.default
        if callable(default) and default is not p.empty:
            default = type("Named", (), {"__repr__": lambda _, name=default.__name__: name})()
        return p.replace(annotation=p.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    parameters = [plain(p) for p in parameters if p.name not in ("self", "cls")]
    arguments = [str(p).partition("=")[0] for p in parameters]
    doc = inspect.cleandoc(doc or function.__doc__ or "")
    return Entry(name, str(inspect.Signature(parameters)), doc, arguments)


def method_entry(name, cls, key):
    """If its summary begins "As `other`", it need not describe what that method describes."""
    entry = function_entry(f"{name}.{key}", getattr(cls, key))
    if (found := re.match(r"As `(\w+)`", entry.summary)) and found[1] in vars(cls):
        shared = set(function_entry("", getattr(cls, found[1])).arguments) - set(entry.described)
        return entry._replace(arguments=[x for x in entry.arguments if x not in shared])
    return entry


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, enum.Enum):
        return list(cls.__members__)
    return list(cls.__annotations__ if typing.is_typeddict(cls) else getattr(cls, "_fields", ()))


def class_entries(name, cls):
    doc, init = inspect.cleandoc(cls.__doc__ or ""), vars(cls).get("__init__")
    public = [field for field in fields(cls) if not field.startswith("_")]
    if re.search(r"Its (fields are|constructor is) private", doc):
        yield Entry(name, "", doc, [])
    elif not fields(cls) and init and init.__name__ == "__init__":
        yield function_entry(name, init, doc)
    else:
        yield Entry(name, "", doc, public)
    for key, member in vars(cls).items():
        if key.startswith("_") or key in public or key in PYTREE_METHODS:
            continue
        if isinstance(member, property):
            yield Entry(f"{name}.{key}", "", inspect.getdoc(member) or "", [])
        elif callable(method := getattr(cls, key)):
            if method.__name__ == key:
                yield method_entry(name, cls, key)
            else:
                yield Entry(f"{name}.{key}", "", f"Another name for `{method.__name__}`.", [])


def entries(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.isclass(thing):
            yield from class_entries(name, thing)
        elif not inspect.ismodule(thing):
            yield function_entry(name, thing)


def render():
    lines = [INTRODUCTION]
    for module in modules():
        summary = Entry("", "", module.__doc__, []).summary
        lines += [f"## `{module.__name__}`\n", f"{summary}\n"]
        for entry in entries(module):
            lines.append(f"**`{entry.name}{entry.signature}`**<br>\n{entry.summary}\n")
            items = [f"- `{name}`: {text}" for name, text in entry.described.items()]
            if returns := entry.section("Returns"):
                items.append(f"- *Returns:* {' '.join(returns)}")
            items += [f"- *Raises* {item}" for item in entry.section("Raises")]
            lines += [*items, ""] if items else []
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
