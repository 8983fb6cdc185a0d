import json

import jax.numpy as jnp
import numpy as np
import pytest

from perturbax.experiments.results import new_figure, save_figure, write_results


def test_results_are_versioned_strict_json(tmp_path):
    results = {"curve": jnp.array([1.0, jnp.nan]), "by_size": {2: np.float32(0.5)}, "ok": np.True_}
    path = write_results(tmp_path / "new", "trial", results)
    record = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (record["format_version"], record["experiment"]) == (1, "trial")
    assert (record["curve"], record["by_size"], record["ok"]) == ([1.0, None], {"2": 0.5}, True)


def test_a_failed_write_keeps_the_earlier_results(tmp_path):
    path = write_results(tmp_path, "trial", {"value": 1})
    with pytest.raises(TypeError, match="not JSON serializable"):
        write_results(tmp_path, "trial", {"value": object()})
    assert json.loads(path.read_text())["value"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_figure_is_saved_as_png(tmp_path):
    figure, (left, right) = new_figure(1, 2, sharey=True)
    left.plot([0, 1])
    right.plot([1, 0])
    assert save_figure(tmp_path, "lines", figure).read_bytes().startswith(b"\x89PNG")
