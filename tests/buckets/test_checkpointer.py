"""`px.Checkpointer` in a bucket."""

import json

import numpy as np

import perturbax as px
from perturbax.storage import open_store


def test_it_saves_keeps_deletes_and_reopens(root, bucket):
    options = {"keep": 2, "custom_metadata": {"run": "a"}}
    with px.Checkpointer(root, **options) as checkpointer:
        for step in 1, 2, 3:
            checkpointer.save(step, {"w": np.full(3, step), "name": "a"}, metrics={"n": step})
        checkpointer.delete(3)
    with px.Checkpointer(root) as checkpointer:
        assert [(x.step, x.metrics) for x in checkpointer.checkpoints] == [(2, {"n": 2})]
        assert str(checkpointer.latest.path) == f"{root}/2"
        assert checkpointer.root_metadata().custom_metadata == {"run": "a"}
        assert checkpointer.load()["w"].tolist() == [2, 2, 2]
    store = open_store(root)
    assert [name for name in store.folders("") if name.isdigit()] == ["2"]
    assert json.loads(store.read("2/metrics/metrics")) == {"n": 2}
    assert json.loads(store.read("2/state/_strings.json")) == {"name": "a"}
