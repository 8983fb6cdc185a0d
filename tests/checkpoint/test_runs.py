"""The bytes of a run, against a plain writer that follows the format's description."""

import numpy as np
import pytest
import zstandard

from perturbax.checkpoint.quantise import Coded
from perturbax.checkpoint.runs import RowChanges, Rows
from perturbax.errors import DamageError

KEEP = 8
# Rows and width: a piece of two runs, one with a short second run, and sizes that need padding.
SHAPES = [(2048, 256), (1500, 192), (7, 33), (1, 1), (16, 6)]


def draw(seed, count, width):
    """Changes in which some rows stand still, some are exact, and some name their ends."""
    rng = np.random.default_rng(seed)
    still, exact, far = [(0, 0, 0), (0.3, 0.1, 0.01), (0.99, 0, 1)][seed % 3]
    levels = rng.integers(-3, 4, (count, width))
    levels = np.where(rng.random(levels.shape) < far, rng.integers(-127, 127, levels.shape), levels)
    levels[rng.random(count) < still] = 0
    step, (low, high) = rng.integers(2**16, size=count), rng.integers(2**31, size=(2, count))
    coded = Coded((levels + KEEP).astype("u1"), step.astype("u2"), *np.int32([low, high]))
    ids = np.flatnonzero(rng.random(count) < exact)
    return RowChanges(ids, rng.random((len(ids), width), np.float32), np.arange(count), coded)


def planes(numbers):
    data = numbers.tobytes()
    return b"".join(data[n :: numbers.itemsize] for n in range(numbers.itemsize))


def plain_run(changes, run):
    codes, step, low, high = (x[run] for x in changes.coded)
    levels = (codes - np.uint8(KEEP)).view(np.int8).astype(int)
    exact = np.isin(np.arange(run.start, run.stop), changes.ids)
    moves = levels.any(axis=1) & ~exact
    if not (moves | exact).any():
        return b""
    low = np.where((levels == -126).any(axis=1), low, 0)
    high = np.where(((np.abs(levels) > 62) & (levels != -127)).any(axis=1), high, 0)
    first, second = np.pad(codes[moves].ravel(), (0, -codes[moves].size % 16)).reshape(2, -1)
    rows = changes.rows[(run.start <= changes.ids) & (changes.ids < run.stop)]
    masks = np.packbits(exact), np.packbits(moves)
    nibbles = first % 16 + second % 16 * 16, first // 16 + second // 16 * 16
    return b"".join(map(planes, [*masks, step[moves], low[moves], high[moves], *nibbles, rows]))


def unpack(rows, frames):
    room = Coded(
        np.full((rows.count, rows.width), 99, "u1"),
        *(np.full(rows.count, 99, dtype) for dtype in ("u2", "i4", "i4")),
    )
    return room, rows.unpack(rows.pieces[0], [np.frombuffer(x, "u1") for x in frames], room)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("count", "width"), SHAPES)
def test_runs_are_written_as_described_and_read_back(seed, count, width):
    rows, changes = Rows(count, width, np.dtype("f4"), True), draw(seed, count, width)
    frames = rows.pack(rows.pieces[0], changes)
    expected = [plain_run(changes, run) for run in rows.runs]
    assert [frame and zstandard.decompress(frame) for frame in frames] == expected

    coded, exact = unpack(rows, frames)
    assert [n for x in exact for n in x.ids] == list(changes.ids)
    assert b"".join(x.rows.tobytes() for x in exact) == changes.rows.tobytes()
    assert np.all(coded.codes[changes.ids] == KEEP)
    again = changes._replace(coded=coded)
    assert [plain_run(again, run) for run in rows.runs] == expected


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plain: zstandard.compress(plain[:-1]), "shorter than its rows"),
        (lambda plain: zstandard.compress(plain + b"x"), "longer than its rows"),
        (lambda plain: zstandard.compress(plain * 99), "wrong size"),
        (lambda plain: zstandard.compress(plain)[:-9], "decompression error"),
    ],
)
def test_a_damaged_run_is_refused_and_does_not_affect_the_next(spoil, message):
    rows, changes = Rows(7, 33, np.dtype("f4"), True), draw(0, 7, 33)
    plain = plain_run(changes, rows.runs[0])
    with pytest.raises(DamageError, match=message):
        unpack(rows, [spoil(plain)])
    coded, _ = unpack(rows, [zstandard.compress(plain)])
    np.testing.assert_array_equal(coded.codes, changes.coded.codes)
