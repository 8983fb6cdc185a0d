"""A bucket that counts requests."""

import bisect
import itertools
import os
import threading

import numpy as np

_PAGE = 1000  # Keys in one reply to a listing, as in GCS and S3.
_LAST = "\U0010ffff"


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
        keys = self._list(folder, ())
        return [key for key in keys if deep or "/" not in key[len(folder) :]]

    def folders(self, folder, skip=()):
        parts = (key[len(folder) :].partition("/") for key in self._list(folder, skip))
        return sorted({name for name, slash, _ in parts if slash})

    def _list(self, folder, skip):
        """It pages through all keys below `folder`, and starts anew after each skipped range."""
        every = sorted(self.places)
        ranges = [(folder + prefix, folder + prefix + _LAST) for prefix in sorted(skip)]
        ends = [folder, *itertools.chain(*ranges), folder + _LAST]
        cuts = [bisect.bisect_left(every, end) for end in ends]
        keys = [key for a, b in zip(cuts[::2], cuts[1::2], strict=True) for key in every[a:b]]
        size = len(folder) + sum(map(len, keys))
        self._meter.count("store", size, 1 + len(skip) + len(keys) // _PAGE)
        return keys
