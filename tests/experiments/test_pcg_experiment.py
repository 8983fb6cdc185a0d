import json

import jax
import pytest
import scipy.io
import scipy.sparse
from typer.testing import CliRunner

from perturbax import InputError
from perturbax.cli._reproduce_codes import app


def reproduce(*args):
    jax.devices()  # Starts the back end, so that the command keeps the tests' eight devices.
    return CliRunner().invoke(app, ["pcg", *map(str, args)], catch_exceptions=False)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "matrices").mkdir()
    laplacian = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(200, 200))
    scipy.io.mmwrite(tmp_path / "matrices" / "line.mtx", laplacian)
    return tmp_path


def test_both_codes_finish_like_the_fault_free_run(data):
    sizes = "--shards", 3, "--failures", 2, "--iterations", 45, "--interval", 10
    output = reproduce("--data", data, "--out", data / "out", "--model", "line", *sizes).output
    results = json.loads((data / "out" / "results.json").read_text())
    assert (results["format_version"], results["unknowns"], results["failure_step"]) == (1, 600, 25)
    # On this matrix, conjugate gradient's relative residual after k steps is 1 / (k + 1).
    assert results["fault_free_residual"] == pytest.approx(1 / 46)
    runs = results["runs"]
    assert [(run["code"], len(run["lost"])) for run in runs] == [
        (code, count) for count in (1, 2) for code in ("exact", "gaussian")
    ]
    for run in runs:
        assert run["residual"] == pytest.approx(1 / 46)
        assert run["identical"] == (run["code"] == "exact")
        assert set(run["seconds"]) == {"solve", "checkpoint", "rework", "recovery"}
    assert output.count("bit-identical") == 2
    assert (data / "out" / "pcg.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--model", "other"], r"no matrix at .*other\.mtx\.gz.*Pass --data"),
        (["--shards", 2], "5 of 2 shards cannot fail"),
        (["--model", "line"], "need 20 devices, and JAX has 8"),
    ],
)
def test_bad_settings_are_explained(data, args, message):
    with pytest.raises(InputError, match=message):
        reproduce("--data", data, "--out", data / "out", *args)
    assert not (data / "out").exists()
