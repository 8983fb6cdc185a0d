"""A commit outlasts a power cut, which keeps only what was synced."""

import os
import stat
import threading

import numpy as np
import pytest
from disks import write_tree
from runs import EXACT_PATCHES, load, manager
from states import assert_same_bits, small

from perturbax.catalog import inspect_directory


class Disk:
    """Replays a writer's syncs. A file's bytes, and a folder's entries, last only once synced."""

    def __init__(self, top):
        self.top, self.synced, self.held, self.lock = top, {}, [], threading.Lock()
        self.sync(os.open(top, os.O_RDONLY), close=True)

    def sync(self, descriptor, close=False):
        self.held.append(descriptor if close else os.dup(descriptor))  # So no inode is used twice.
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            with os.scandir(descriptor) as entries:
                self.synced[status.st_ino] = {x.name: (x.inode(), x.is_dir()) for x in entries}
        else:
            with open(f"/dev/fd/{descriptor}", "rb") as file:
                self.synced[status.st_ino] = file.read()

    def image(self, path=None, inode=None):
        files = {}
        for name, (child, is_folder) in self.synced.get(
            inode or self.top.stat().st_ino, {}
        ).items():
            place = os.path.join(path or self.top, name)
            files |= self.image(place, child) if is_folder else {place: self.synced.get(child, b"")}
        return files


@pytest.mark.filterwarnings("ignore:Saving step")
def test_whatever_was_committed_is_whole_after_a_cut_at_any_sync(tmp_path, monkeypatch):
    run, options = tmp_path / "new" / "run", EXACT_PATCHES | {"keep": 1}
    disk, done, images = Disk(tmp_path), [0], []

    def note():
        if (image := (len(done), disk.image())) not in images[-1:]:
            images.append(image)

    def fsync(descriptor):
        with disk.lock:
            disk.sync(descriptor)
            note()

    with monkeypatch.context() as patched, manager(run, **options) as writer:
        patched.setattr(os, "fsync", fsync)
        for step, value in (7, 7), (10, 10), (14, 14), (20, 20), (20, 120), (24, 124):
            writer.save(step, small(value), extra=value, force=value == 120)
            writer.wait()
            done.append(value)
            note()
    for descriptor in disk.held:
        os.close(descriptor)

    assert len(images) > 40
    for num_done, files in images:
        write_tree(tmp_path, files)
        state, report = load(run, **options)
        assert (report.extra or 0) in done[num_done - 1 : num_done + 1]
        assert_same_bits(state, small(report.extra or 0))
        assert not report.extra or not inspect_directory(run).damage


def test_folders_are_synced_as_often_however_many_files_there_are(tmp_path, monkeypatch):
    synced, counts = [], {}
    monkeypatch.setattr("perturbax.saves._chunks._PACK", 2**20)
    monkeypatch.setattr(os, "fsync", lambda x: synced.append(stat.S_ISDIR(os.fstat(x).st_mode)))
    for num_packs in 1, 24:
        with manager(tmp_path / str(num_packs)) as writer:
            for step in 10, 20:
                synced.clear()
                writer.save(step, np.ones((num_packs, 2**20), np.uint8))
                writer.wait()
        assert synced.count(False) > num_packs
        counts[num_packs] = synced.count(True)
    assert counts[1] == counts[24] < 30
