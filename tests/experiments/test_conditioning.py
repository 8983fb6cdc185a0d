import json

import numpy as np
from typer.testing import CliRunner

from perturbax.cli._reproduce_codes import app


def test_gaussian_weights_meet_the_bound_and_the_others_do_not(tmp_path):
    args = ["conditioning", "--out", str(tmp_path), "--trials", "20"]
    assert CliRunner().invoke(app, args, catch_exceptions=False).exit_code == 0
    results = json.loads((tmp_path / "results.json").read_text())
    means = {name: found["mean_log10_condition"] for name, found in results["weights"].items()}
    np.testing.assert_array_less(means["gaussian"], results["bound_log10_condition"])
    assert results["bound_log10_condition"][-1] + 3 < means["vandermonde"][-1] < means["cauchy"][-1]
    assert results["weights"]["gaussian"]["median_error"][-1] < 1e-12
    assert len(results["schemes"]) == 7
    assert results["schemes"]["weighted_checksum"]["survival"][5:7] == [1, 0]
    assert (tmp_path / "conditioning.png").read_bytes().startswith(b"\x89PNG")
