import importlib.util
import json
import math
from pathlib import Path

import pytest
from typer.testing import CliRunner

from perturbax import InputError, bounds
from perturbax.cli._plan import app

spec = importlib.util.spec_from_file_location(
    "planner", Path(__file__).parents[2] / "benchmarks" / "planner.py"
)
simulation = importlib.util.module_from_spec(spec)
spec.loader.exec_module(simulation)

JOB = {"state_size": 80e9, "hosts": 64, "step_time": 1.5, "bandwidth": 2e9, "mtbf": 21600}


@pytest.mark.parametrize("changes", [{}, {"restart": 0.0, "outages": 0.3, "spread": 0.4}])
@pytest.mark.parametrize("hosts", [8, 128, 2048, 16384])
def test_predictions_are_within_a_fifth_of_a_simulation(hosts, changes):
    plan, pairs = simulation.compare(simulation.job(hosts, **changes), failures=10_000)
    for predicted, simulated in pairs:
        assert predicted == pytest.approx(simulated, rel=0.2)
    assert plan.time_lost <= plan.background_time_lost
    assert plan.bytes_ratio <= 1
    assert plan.full_every % plan.patch_every == 0
    assert plan.full_every // plan.patch_every <= 48


def test_daly_is_near_youngs_formula_when_failures_are_rare():
    plan = bounds.plan(**JOB | {"mtbf": 1e8, "restart": 0})
    assert plan.daly_every == pytest.approx(math.sqrt(2 * 40 * 1e8) / 1.5, rel=0.01)
    assert plan.daly_time_lost == pytest.approx(math.sqrt(2 * 40 / 1e8), rel=0.01)


def test_rank_0s_work_for_each_host_and_shard_lengthens_a_write():
    job = JOB | {"mtbf": 1e8, "restart": 0, "hosts": 4096, "shards": 25_000_000}
    write = 40 + 0.1 + 1.6384 + 15
    assert bounds.plan(**job).daly_every == pytest.approx(math.sqrt(2e8 * write) / 1.5, rel=0.01)


def test_advice_follows_the_failures_and_the_drill():
    assert bounds.plan(**JOB | {"hosts": 1}).tolerate == 0
    assert bounds.plan(**JOB | {"hosts": 2, "spread": 0.5, "host_bandwidth": 1e12}).tolerate == 1
    assert bounds.plan(**JOB, outages=1).snapshot_every is None
    assert bounds.plan(**JOB, spread=0.5).tolerate > bounds.plan(**JOB, spread=0).tolerate
    assert bounds.plan(**JOB, snapshot_pause="5s").time_lost > bounds.plan(**JOB).time_lost
    assert bounds.plan(**JOB, bits=1, patch_cost=5000).policy is None


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("state_size", "80GB", 80e9),
        ("state_size", " 80 gb ", 80e9),
        ("state_size", "80G", 80e9),
        ("state_size", ".5TiB", 2**39),
        ("bandwidth", "500MB/s", 5e8),
        ("bandwidth", "2GBps", 2e9),
        ("bandwidth", "16Gbps", 2e9),
        ("bandwidth", "16 Gbit/s", 2e9),
        ("step_time", "250ms", 0.25),
        ("mtbf", "1h 30m", 5400),
        ("mtbf", "2 Days", 172800),
        ("restart", "0", 0),
    ],
)
def test_quantities_as_people_type_them(name, text, value):
    job = JOB | {"bits": 2, "group_size": 2}  # Fewer settings to search.
    assert bounds.plan(**job | {name: text}) == bounds.plan(**job | {name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_size": "80"}, "with its unit: 80GB"),
        ({"state_size": "80GB/s"}, "with its unit: 80GB"),
        ({"state_size": "1,500GB"}, "with its unit"),
        ({"bandwidth": "10Gb/s"}, "may mean bits or bytes"),
        ({"step_time": "1,5s"}, "time with its unit"),
        ({"step_time": "-2s"}, "time with its unit"),
        ({"step_time": "0s"}, "above 0"),
        ({"mtbf": "6"}, "time with its unit"),
        ({"mtbf": "6 fortnights"}, "time with its unit"),
        ({"mtbf": None}, "Give one mean time"),
        ({"host_mtbf": "1y"}, "Give one mean time"),
        ({"mtbf": "10s"}, "fails every 10 s"),
        ({"step_time": 1e-12}, "steps apart"),
        ({"hosts": 0}, "`hosts` is 0"),
        ({"outages": 5}, "from 0 to 1"),
        ({"bits": 3}, "Use 1, 2, 4 or 8"),
        ({"patch_cost": 3}, "`bits` it was measured at"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(InputError, match=message):
        bounds.plan(**JOB | changes)


def test_the_command():
    arguments = ["--state-size=80GB", "--hosts=64", "--step-time=1.5s", "--bandwidth=2GB/s"]
    plan = bounds.plan(**JOB)
    text = CliRunner().invoke(app, [*arguments, "--mtbf=6h"]).output
    for part in f"full_every={plan.full_every},", plan.policy, f"{plan.daly_time_lost:.2%}":
        assert part in text
    record = json.loads(CliRunner().invoke(app, [*arguments, "--host-mtbf=16d", "--json"]).output)
    assert (record["format_version"], record["time_lost"]) == (1, plan.time_lost)
    assert "--host-mtbf is '6'" in str(
        CliRunner().invoke(app, [*arguments, "--host-mtbf=6"]).exception
    )
