"""A bucket that counts requests."""

import os
import threading

import numpy as np

_PAGE = 1000  # Keys in one reply to a listing, as in GCS and S3.


class Blobs:
    """Bytes in a file, so that what a rank has stored does not count as its memory."""

    def __init__(self, file):
        self._file, self._end, self._lock = file, 0, threading.Lock()

    def add(self, parts):
        """Returns their offset and size."""
        with self._lock:
            start = self._end
            for part in parts:
                self._end += os.pwrite(self._file.fileno(), part, self._end)
            return start, self._end - start

    def read(self, place, start=0, stop=None):
        start, stop, _ = slice(start, stop).indices(place[1])
        return os.pread(self._file.fileno(), max(stop - start, 0), place[0] + start)


class CountingStore:
    """Implements `Store`. The bytes of a request are those of its key and its data."""

    root, can_move = "gs://simulated/run", False

    def __init__(self, blobs, meter, places=()):
        self.places = dict(places)  # Of each file, in `blobs`.
        self.written = {}  # The same for all that came through `write`, even if deleted since.
        self.blobs, self._meter = blobs, meter

    def read(self, key, start=0, stop=None, *, limit=None):
        place = self.places.get(key)
        data = place and self.blobs.read(place, start, stop)
        self._meter.count("store", len(key) + len(data or b""))
        return data

    def read_into(self, key, start, buffers):
        if (data := self.read(key, start, start + sum(map(len, buffers)))) is None:
            return None
        rest = np.frombuffer(data, np.uint8)
        for buffer in buffers:
            buffer[: len(rest)], rest = rest[: len(buffer)], rest[len(buffer) :]
        return len(data)

    def write(self, key, *parts, replace=True):
        place = self.blobs.add(parts)
        self._meter.count("store", len(key) + place[1])
        if replace or key not in self.places:
            self.places[key] = self.written[key] = place

    def delete(self, key):
        self._meter.count("store", len(key))
        self.places.pop(key, None)

    def files(self, folder, *, deep=True):
        return [key for key in self._list(folder, deep=deep) if not key.endswith("/")]

    def folders(self, folder, skip=()):
        found = (key[len(folder) :] for key in self._list(folder, deep=False))
        return [x[:-1] for x in found if x.endswith("/") and not x.startswith(tuple(skip))]

    def _list(self, folder, *, deep):
        """As `Bucket` does, it pages through the keys below `folder`, or lists by a delimiter."""
        keys = {key for key in list(self.places) if key.startswith(folder)}
        if not deep:
            keys = {folder + "".join(key[len(folder) :].partition("/")[:2]) for key in keys}
        self._meter.count("store", len(folder) + sum(map(len, keys)), 1 + len(keys) // _PAGE)
        return sorted(keys)
