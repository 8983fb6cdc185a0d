"""Encoding and decoding at 8+2, beside a plain pass over the data and beside ISA-L.

    python benchmarks/codes.py [--megabytes 256] [--repeats 9] [--only TEXT]

The peers need `pip install pyeclib` and Debian's libisal2. Cases take turns, so that a noisy
machine affects them alike, and every decode is checked against the original data.
"""

import argparse
import concurrent.futures
import ctypes
import ctypes.util
import functools
import os
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from perturbax import codes

K, M, LOST = 8, 2, [1, 5]


def in_place(function, first, *rest):
    """A case that donates `first` to `function`, and passes the result to the next call."""
    function, box = jax.jit(function, donate_argnums=0, keep_unused=True), [first]

    def call():
        box[0] = function(box[0], *rest)
        return box[0]

    return call


def two_sums(shards):
    rows = list(shards)
    return jnp.stack([sum(rows), sum((i + 1) * row for i, row in enumerate(rows))])


def baseline_cases(data):
    """Ways to read 8 shards and write 2 sums. The quicker of the first two is the yardstick."""
    shards, weights = jnp.asarray(data), jnp.ones((M, K))
    yield "pass: 2 sums, written out", functools.partial(jax.jit(two_sums), shards)
    yield "pass: 2 sums, as a matmul", functools.partial(jax.jit(jnp.matmul), weights, shards)
    yield "pass: 2 sums, output reused", in_place(lambda _, x: two_sums(x), shards[:M], shards)


def code_cases(label, code, data, lost=LOST):
    shards, damaged = jnp.asarray(data), data.copy()
    damaged[lost] = np.nan
    checksums = code.encode(shards)
    decode = in_place(code.decode, jnp.asarray(damaged), checksums, code.plan(lost))
    rebuilt = np.asarray(decode()[np.array(lost)], np.float32)
    np.testing.assert_allclose(rebuilt, np.float32(data[lost]), atol=0 if code.exact else 1e-4)
    yield f"{label} encode", functools.partial(code.encode, shards)
    yield f"{label} decode, donated", decode


def other_cases(data):
    code, shards = codes.exact(K, M), jnp.asarray(data)
    reused = in_place(lambda _, x: code.encode(x), code.encode(shards), shards)
    yield "exact encode, output reused", reused
    parts = jax.lax.bitcast_convert_type(shards, jnp.uint32).reshape(K * code.num_parts, -1)
    yield "exact encode, plain matmul", functools.partial(jax.jit(jnp.matmul), code.matrix, parts)
    yield "exact encode, NumPy", functools.partial(code.encode, data)
    yield "exact decode, NumPy", functools.partial(code.decode, data, code.encode(data), LOST)


def pyeclib_cases(data):
    from pyeclib.ec_iface import ECDriver

    driver, raw = ECDriver(k=K, m=M, ec_type="isa_l_rs_cauchy"), data.tobytes()
    kept = [piece for i, piece in enumerate(driver.encode(raw)) if i not in LOST]
    assert driver.decode(kept) == raw
    yield "pyeclib (ISA-L) encode", functools.partial(driver.encode, raw)
    yield "pyeclib (ISA-L) decode", functools.partial(driver.decode, kept)


def isal_cases(data):
    """`ec_encode_data` itself, which both encodes and decodes."""
    if not (name := ctypes.util.find_library("isal")):
        raise ImportError("libisal is not installed")
    isal, threads = ctypes.CDLL(name), os.cpu_count()
    pool = concurrent.futures.ThreadPoolExecutor(threads)

    def pointers(rows):
        return (ctypes.c_void_p * len(rows))(*(row.ctypes.data for row in rows))

    def multiply(matrix, sources, targets, num_threads):
        tables = np.empty(32 * K * M, np.uint8)
        isal.ec_init_tables(K, M, matrix.ctypes, tables.ctypes)
        step = -(-len(sources[0]) // num_threads)

        def run(start):
            read, write = ([row[start : start + step] for row in r] for r in (sources, targets))
            isal.ec_encode_data(len(read[0]), K, M, tables.ctypes, pointers(read), pointers(write))

        list(pool.map(run, range(0, len(sources[0]), step)))

    shards, generator = data.view(np.uint8), np.empty((K + M, K), np.uint8)
    isal.gf_gen_cauchy1_matrix(generator.ctypes, K + M, K)
    checksums, rebuilt = np.empty_like(shards[:M]), np.empty_like(shards[:M])
    multiply(generator[K:], shards, checksums, 1)
    kept, inverse = [i for i in range(K + M) if i not in LOST], np.empty((K, K), np.uint8)
    isal.gf_invert_matrix(generator[kept].ctypes, inverse.ctypes, K)
    survivors = [[*shards, *checksums][i] for i in kept]
    multiply(inverse[LOST], survivors, rebuilt, threads)
    np.testing.assert_array_equal(rebuilt, shards[LOST])
    for count in sorted({1, threads}):
        yield (
            f"ISA-L kernel encode, output reused, threads={count}",
            functools.partial(multiply, generator[K:], shards, checksums, count),
        )
        yield (
            f"ISA-L kernel decode, output reused, threads={count}",
            functools.partial(multiply, inverse[LOST], survivors, rebuilt, count),
        )


def all_cases(data):
    yield from baseline_cases(data)
    yield from code_cases("exact", codes.exact(K, M), data)
    yield from other_cases(data)
    yield from code_cases("exact, odd length,", codes.exact(K, M), data[:, 1:])
    halves = np.hstack([data.astype(jnp.bfloat16)] * 2)
    yield from code_cases("exact, bfloat16,", codes.exact(K, M), halves)
    yield from code_cases("exact 64+8", codes.exact(64, 8), data.reshape(64, -1), [*range(8)])
    yield from code_cases("gaussian", codes.gaussian(K, M), data)
    for peer in (pyeclib_cases, isal_cases):
        try:
            yield from peer(data)
        except ImportError as error:
            print(f"Skipping a peer: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=256, help="all 8 shards, in MiB")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", default="", help="time only the cases that contain this text")
    args = parser.parse_args()
    data = np.random.default_rng(0).random((K, args.megabytes * 2**18 // K), np.float32)
    cases = {name: c for name, c in all_cases(data) if args.only in name or "pass:" in name}
    times = {name: [] for name in cases}
    for _ in range(args.repeats + 1):
        for name, call in cases.items():
            start = time.perf_counter()
            result = jax.block_until_ready(call())
            times[name].append(time.perf_counter() - start)
            del result
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    yardstick = min(list(medians.values())[:2])
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    print(f"{'':48} {'median ms':>10} {'best ms':>8} {'GB/s':>6} {'x pass':>7}")
    for name, seconds in medians.items():
        speed, best = data.nbytes / seconds / 1e9, 1e3 * min(times[name])
        print(
            f"{name:48} {1e3 * seconds:10.1f} {best:8.1f} {speed:6.1f} {seconds / yardstick:7.2f}"
        )


if __name__ == "__main__":
    main()
