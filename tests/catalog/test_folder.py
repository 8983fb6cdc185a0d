"""A folder's writers and cleaners work side by side."""

import os

import pytest

from perturbax.storage import Folder


@pytest.fixture
def store(tmp_path):
    return Folder(str(tmp_path))


def after_first_call(monkeypatch, name, meanwhile):
    call = getattr(os, name)

    def once(*args, **options):
        monkeypatch.setattr(os, name, call)
        call(*args, **options)
        meanwhile()

    monkeypatch.setattr(os, name, once)


@pytest.mark.parametrize("call", ["makedirs", "mkdir"])
@pytest.mark.parametrize("way", ["write", "move"])
def test_a_folder_may_be_pruned_just_before_it_is_filled(store, monkeypatch, call, way):
    store.write("a/source", b"new")
    after_first_call(monkeypatch, call, lambda: [store.delete(x) for x in ("a/b/c/x", "a/b/x")])
    if way == "write":
        store.write("a/b/c/file", b"new")
    else:
        store.move("a/source", "a/b/c/file")
    assert store.read("a/b/c/file") == b"new"


def test_a_folder_may_be_pruned_just_after_it_is_left(store, monkeypatch):
    store.write("a/b/file", b"new")
    after_first_call(monkeypatch, "rename", lambda: store.delete("a/b/x"))
    store.move("a/b/file", "c/file")
    assert store.files("") == ["c/file"]


def test_moving_what_is_missing_fails(store):
    with pytest.raises(FileNotFoundError):
        store.move("a", "b/c")
