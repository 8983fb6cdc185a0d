import json
import logging
import signal

import pytest
from disks import LAST_OF_A_FULL, before_writes, no_space, read_tree
from runs import Killed
from states import small

import perturbax as px

OPTIONS = {"full_every": 4, "policy": px.checkpoint.round_robin(1 / 2), "patch_every": 2, "keep": 9}


def size(folder, part=""):
    return sum(len(data) for path, data in read_tree(folder).items() if part in path)


def test_metrics_and_log_records_tell_what_is_on_disk(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "perturbax")
    run, local = tmp_path / "run", tmp_path / "local"
    with Killed(run, local_dir=local, snapshot_every=5, **OPTIONS) as manager:
        first = manager.metrics
        manager.restore(small(0))
        for step in range(1, 8):
            manager.save(step, small(step))
        manager.restore(small(0), exact=True)
    metrics = manager.metrics
    assert metrics.keys() == first.keys() and set(first.values()) == {0, -1}
    assert json.loads(json.dumps(metrics)) == metrics
    kinds = "full", "patch", "snapshot"
    assert [metrics[f"{kind}/count"] for kind in (*kinds, "save")] == [2, 2, 2, 5]
    assert [metrics[f"{kind}/step"] for kind in (*kinds, "restore")] == [4, 6, 5, 5]
    assert metrics["patch/bytes"] == size(run, "patch-")
    assert metrics["full/bytes"] == size(run) - size(run, "patch-") - size(run, "_PERTURBAX")
    assert metrics["snapshot/bytes"] == size(local)
    assert (metrics["restore/fresh"], metrics["restore/local"]) == (1, 1)

    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    records = [record for record in caplog.records if record.name == "perturbax"]
    for kind in *kinds, "save", "restore":
        seconds = [r.perturbax["seconds"] for r in records if r.perturbax["event"] == kind]
        assert 0 < sum(seconds) == pytest.approx(metrics[f"{kind}/seconds"])
    aloud = [r.getMessage().split(":")[0] for r in records if r.levelno >= logging.INFO]
    assert aloud == [
        "Restored nothing, so the run starts afresh.",
        "Wrote a full checkpoint of step 1",
        "Wrote a full checkpoint of step 4",
        "Restored step 5 from local (exact).",
    ]


def test_failed_writes_and_damage_are_counted(tmp_path, monkeypatch):
    with Killed(tmp_path, full_every=1) as manager:
        for step in 1, 2:
            manager.save(step, small(step))
        manager.wait()
        before_writes(LAST_OF_A_FULL, no_space, monkeypatch.setattr)
        manager.save(3, small(3))
        with pytest.raises(px.StorageError):
            manager.wait()
        (tmp_path / "2/default/_METADATA").unlink()
        with pytest.warns(px.DamageWarning):
            manager.restore(small(0))
    keys = "full/count", "full/errors", "full/step", "restore/damage"
    assert [manager.metrics[key] for key in keys] == [2, 1, 1, 1]  # Step 2 is of no use now.


def test_a_restore_shows_how_far_the_run_had_got(tmp_path):
    run, local = tmp_path / "run", {"local_dir": tmp_path / "local"}
    keys = "full/step", "patch/step", "snapshot/step", "restore/step", "restore/ever_approximate"

    def found(**options):
        with Killed(run, **OPTIONS, **options) as manager:
            manager.restore(small(0))
        return [manager.metrics[key] for key in keys]

    with Killed(run, **OPTIONS, **local) as manager:
        for step in range(1, 12):
            manager.save(step, small(step))
    assert found(**local) == [8, 10, 11, 11, 0]
    with Killed(run, **OPTIONS | {"full_every": 100}) as manager:
        for step in range(12, 17):
            manager.save(step, small(step))
    assert found() == [12, 16, -1, 16, 1]


def test_should_save_foretells_save_and_hears_a_notice(tmp_path):
    with Killed(tmp_path / "all", **OPTIONS) as manager:
        answers = [(manager.should_save(n), manager.save(n, small(n))) for n in (1, 2, 3, 4, 4, 7)]
    assert answers == [(due, due) for due in (True, True, False, True, False, True)]
    saved = []
    with Killed(tmp_path / "some", full_every=4) as manager:
        for step in range(1, 10):
            if step == 6:
                signal.raise_signal(signal.SIGTERM)
            if manager.should_save(step) and manager.save(step, small(step)):
                saved.append(step)
            if manager.should_stop:
                break
    assert saved == [1, 4, 6]
