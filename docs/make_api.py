"""Writes api.md from the public names' signatures and docstrings: `make api`."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import perturbax.models

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every public name, with its signature and what it is for; `help()` has the arguments in full. What
is not listed here is private. `perturbax --help` lists the commands. `make api` writes this page.
"""


def modules():
    names = ["", ".checkpoint", ".layout", ".codes", ".faults", ".bounds"]
    names += [f".models.{m.name}" for m in pkgutil.iter_modules(perturbax.models.__path__)]
    return [importlib.import_module(f"perturbax{name}") for name in names if "._" not in name]


def summary(thing):
    doc = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
    return " ".join((doc or "").split("\n\n")[0].split()).replace("|", r"\|")


def signature(function):
    """Without annotations, whose text depends on the versions of Python and JAX."""

    def plain(p):
        default = p.default
        if callable(default) and default is not p.empty:
            default = type("Named", (), {"__repr__": lambda _, name=default.__name__: name})()
        return p.replace(annotation=p.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(p) for p in parameters if p.name not in ("self", "cls")]))


def class_rows(name, cls):
    own = {k: v for k, v in vars(cls).items() if not k.startswith("_")}
    is_data = dataclasses.is_dataclass(cls)
    fields = [f.name for f in dataclasses.fields(cls)] if is_data else getattr(cls, "_fields", ())
    fields = [field for field in fields if not field.startswith("_")]
    made_by_users = "__init__" in vars(cls) and not is_data and cls.__init__.__name__ == "__init__"
    text = summary(cls)
    if fields and "fields are private" not in text:
        text += " Fields: " + ", ".join(f"`{field}`" for field in fields) + "."
    yield name + (signature(cls.__init__) if made_by_users else ""), text
    for key, member in own.items():
        if isinstance(member, property):
            yield f"{name}.{key}", summary(member)
        elif key not in fields and (inspect.isfunction(member) or isinstance(member, classmethod)):
            yield f"{name}.{key}{signature(getattr(cls, key))}", summary(getattr(cls, key))


def render():
    lines = [INTRODUCTION]
    for module in modules():
        lines += [f"## `{module.__name__}`\n", f"{summary(module)}\n", "| Name | |\n|---|---|"]
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.ismodule(thing):
                continue
            if inspect.isclass(thing):
                rows = class_rows(name, thing)
            else:
                rows = [(name + signature(thing), summary(thing))]
            lines += [f"| `{head}` | {text} |" for head, text in rows]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
