"""What an experiment leaves in its output folder: `results.json` and figures."""

import io
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

FORMAT_VERSION = 1


def write_results(out: Path, experiment: str, results: Mapping[str, Any]) -> Path:
    """Write `out/results.json`, whole or not at all, and return its path.

    Arrays become lists and paths text. JSON has no NaN or infinity, so those become `null`.
    """
    record = {
        "format_version": FORMAT_VERSION,
        "experiment": experiment,
        "jax_version": jax.__version__,
        **results,
    }
    return _replace(out / "results.json", json.dumps(_plain(record), indent=2).encode() + b"\n")


def new_figure(
    rows: int = 1, columns: int = 1, *, panel: tuple[float, float] = (4.2, 3.2), **options: Any
) -> tuple[Figure, list[Any]]:
    """A figure and a flat list of its axes, each `panel` inches. It needs no display."""
    figure = Figure(figsize=(columns * panel[0], rows * panel[1]), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def save_figure(out: Path, name: str, figure: Figure) -> Path:
    """Write `out/<name>.png`, whole or not at all, and return its path."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return _replace(out / f"{name}.png", image.getvalue())


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _replace(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
