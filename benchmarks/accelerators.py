"""What XLA's CUDA and TPU compilers make of the pure transforms. Nothing is run.

    make accelerators [ARGS="delta bfloat16,int8 --compiler tpu"]

The machines, four H100s and four TPU v5e chips, are only described. A case is compiled if its name
has each of the given words; commas separate alternatives. Each compiler works in a process of its
own, in a network namespace that has only loopback. docs/accelerators.md explains the columns.
"""

import argparse
import dataclasses
import functools
import importlib.util
import math
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, SingleDeviceSharding

from perturbax import checkpoint, codes, faults, layout
from perturbax.health._checksums import checksum
from perturbax.health._finite import _may_not_be_finite

TEMPORARIES, ACCESSED, SECONDS = 1.5, 4, 15  # The targets.
DTYPES = "float32", "bfloat16", "int8"
PLUGINS = {"cuda": "jax_cuda13_plugin", "tpu": "libtpu"}
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "JAX_NUM_CPU_DEVICES": "4",  # `lost_devices` checks ids against those of real devices.
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # Tuning would need a real GPU.
    # Told all this, libtpu asks no metadata server.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Its lock guards chips, and there are none.
}
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 2**30,
    "memory_bandwidth": 3350 * 10**9,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


@dataclasses.dataclass
class Case:
    """A call to compile. Its arguments have shapes and shardings, and no values."""

    function: Callable
    args: tuple
    data: object  # The argument of whose size the temporaries are a multiple.
    donated: tuple[int, ...] = ()
    # The least traffic as a multiple of the data, if less than every argument and result once.
    least: float | None = None

    @functools.cached_property
    def program(self):
        function = jax.jit(self.function, donate_argnums=self.donated, keep_unused=True)
        return function.lower(*self.args).compile()

    def result(self):
        """What the call returns, with the shardings that the compiler gives it."""
        pairs = self.program.out_info, self.program.output_shardings
        return jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), *pairs)


class Place(NamedTuple):
    """One device, or a mesh of four, and the arrays that the cases put there."""

    devices: tuple
    dtype: str
    shape: tuple[int, int]  # Of one device's part of a leaf.
    num_params: int

    def sharding(self, *spec):
        if len(self.devices) == 1:
            return SingleDeviceSharding(self.devices[0])
        return NamedSharding(Mesh(np.array(self.devices), ("hosts",)), jax.P(*spec))

    def leaf(self, *stack):
        shape = *stack, self.shape[0] * len(self.devices), self.shape[1]
        sharding = self.sharding(*[None] * len(stack), "hosts")
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding)

    def state(self, *stack):
        """Parameters and Adam's moments."""
        leaves = {f"w{i}": self.leaf(*stack) for i in range(self.num_params)}
        return {"params": leaves, "opt_state": {"mu": leaves, "nu": leaves}}

    def replicated(self, make):
        """What `make()` returns, on every device."""
        return jax.tree.map(lambda x: x.update(sharding=self.sharding()), jax.eval_shape(make))


@functools.cache  # `apply` needs the same compilation.
def update(policy, place):
    state = place.state()
    init = functools.partial(policy.init, shardings=jax.tree.map(lambda x: x.sharding, state))
    return Case(policy.update, (Case(init, (state,), state).result(), state), state, (0,))


def apply(policy, place):
    _, patch = update(policy, place).result()
    return Case(checkpoint.apply, (place.state(), patch), place.state(), (0,))


def partial_restore(grid, place):
    state = place.state()
    lost = place.replicated(lambda: jnp.zeros(tuple(grid(place.leaf().shape)), bool))
    return Case(checkpoint.partial_restore, (state, state, lost), state, (0,))


def fault(make, place, stack=()):
    """`make(other, template)` is the fault, where `other` is a second state that it may read."""
    state, key = place.state(), place.replicated(lambda: jax.random.key(0))
    args = key, state, place.state(*stack)
    return Case(lambda key, x, other: make(other, state)(key, x), args, state, (1,), least=2)


def by_shard(function, place):
    if len(place.devices) == 1:
        return function
    rows = place.sharding("hosts")
    return jax.shard_map(function, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec)


def to_words(place):
    return Case(by_shard(layout.to_words, place), (place.leaf(),), place.leaf())


def from_words(place):
    size = layout.num_words(place.shape, place.dtype) * len(place.devices)
    words = jax.ShapeDtypeStruct((size,), np.uint32, sharding=place.sharding("hosts"))
    undo = functools.partial(layout.from_words, shape=place.shape, dtype=place.dtype)
    return Case(by_shard(undo, place), (words,), words)


def summary(function, place):
    """What the Manager computes of each shard at every save."""
    run = by_shard(lambda x: function(x).reshape(-1), place)
    return Case(run, (place.leaf(),), place.leaf())


def encode(code, place):
    return Case(code.encode, (place.leaf(code.num_data),), place.leaf(code.num_data))


def decode(code, place):
    shards, lost = place.leaf(code.num_data), (1, 5)
    sums = place.replicated(lambda: code.encode(jnp.zeros(shards.shape, shards.dtype)))
    args = shards, sums, place.replicated(lambda: code.plan(lost))
    return Case(code.decode, args, shards, (0,), least=1 + len(lost) / code.num_data)


def encode_on_mesh(scheme, place):
    return Case(scheme.on_mesh(place.state(), "hosts").encode, (place.state(),), place.state())


def decode_on_mesh(scheme, place):
    state, lost = place.state(), range(scheme.code.num_checksums)
    coder = scheme.on_mesh(state, "hosts")
    sums = jax.eval_shape(coder.encode, state)
    sums = jax.tree.map(lambda x: x.update(sharding=place.sharding("hosts")), sums)
    run = functools.partial(coder.decode, lost=lost)
    return Case(run, (state, sums), state, (0,), least=2)


def transforms():
    """Each transform's name, a function from a `Place` to its `Case`, and where it applies."""
    bind, anywhere = functools.partial, ("alone", "mesh")
    policies = {
        "delta(2)": checkpoint.delta(2),
        "priority(1/8)": checkpoint.priority(1 / 8),
        "round_robin(1/8)": checkpoint.round_robin(1 / 8),
        "random(1/8)": checkpoint.random(1 / 8),
        "lossless()": checkpoint.lossless(),
    }
    for name, policy in policies.items():
        yield f"{name}.update", bind(update, policy), anywhere
        yield f"apply, {name}", bind(apply, policy), anywhere
    yield "partial_restore, shards", bind(partial_restore, lambda x: np.gcd(x, (4, 2))), anywhere
    yield "partial_restore, rows", bind(partial_restore, lambda x: x[:1]), anywhere
    for name, make in FAULTS.items():
        places = ("mesh",) if name in ("lose_devices", "lose_hosts") else anywhere
        yield f"faults.{name}", bind(fault, make, stack=(2,) if name == "stale" else ()), places
    yield "search for NaN", bind(summary, _may_not_be_finite), anywhere
    yield "checksum of a replica", bind(summary, checksum), anywhere
    yield "to_words", to_words, anywhere
    yield "from_words", from_words, anywhere
    for make in codes.exact, codes.gaussian:
        yield f"{make(8, 2)}.encode", bind(encode, make(8, 2)), ("alone",)
        yield f"{make(8, 2)}.decode", bind(decode, make(8, 2)), ("alone",)
        for count in 1, 2:
            scheme = codes.weighted_checksum(4, count, rotated=True, code=make)
            yield f"{scheme.code}.encode", bind(encode_on_mesh, scheme), ("mesh",)
            yield f"{scheme.code}.decode", bind(decode_on_mesh, scheme), ("mesh",)


FAULTS = {
    "rollback": lambda other, _: faults.rollback(other),
    "lose_devices": lambda other, state: faults.lose_devices(state, 1, other),
    "lose_hosts": lambda other, state: faults.lose_hosts(state, 1, other, devices_per_host=2),
    "lose_blocks": lambda other, _: faults.lose_blocks(1 / 4, other),
    "lose_layers": lambda other, _: faults.lose_layers(1 / 4, other),
    "reset": lambda other, _: faults.reset(other, 1 / 4),
    "stale": lambda other, _: faults.stale(other),
    "random": lambda *_: faults.random(1.0),
    "adversarial": lambda other, _: faults.adversarial(1.0, other),
    "reduce_precision": lambda *_: faults.reduce_precision(3),
    "flip_bits": lambda *_: faults.flip_bits(),
}
# The other faults leave integers alone.
FOR_INTEGERS = "faults.rollback", "faults.lose_devices", "faults.lose_hosts"


def applies(name, dtype):
    return dtype != "int8" or not name.startswith(("faults", "search")) or name in FOR_INTEGERS


def measure(case, compiler, dump):
    """The figures of one case, each marked if it misses its target."""
    leaves = jax.tree.leaves(case.data)
    size = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
    jax.clear_caches()  # Rows may share a program, or part of one, and each must pay for it.
    # This is processor time, which other work on the machine disturbs less than it does the clock.
    start = sum(os.times()[:4])
    program = case.program
    seconds = sum(os.times()[:4]) - start
    memory, text = program.memory_analysis(), program.as_text()
    if dump:
        dump.write_text(text)
    cells = [mark(memory.temp_size_in_bytes / size, TEMPORARIES, 2)]
    if compiler == "tpu":  # The CUDA compiler reports no traffic.
        once = memory.argument_size_in_bytes + memory.output_size_in_bytes
        accessed = program.cost_analysis().get("bytes accessed", 0)
        cells.append(mark(accessed / (case.least * size if case.least else once), ACCESSED, 1))
        cells[-1] += " (loop)" * (" while(" in text)  # XLA counts one pass through a loop.
    return [*cells, mark(seconds, SECONDS, 1)]


def mark(value, target, digits):
    return f"{value:.{digits}f}" + " MISS" * (value > target)


def described_devices(compiler):
    if any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo"):
        raise SystemExit("The compilers must not see a network. Leave out --isolated.")
    jax.devices()  # This loads the plug-ins.
    if compiler == "tpu":
        return get_topology_desc("v5e:2x2", "tpu").devices
    fields = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }}'
    return get_topology_desc("h100", "cuda", target_config=config, topology="1x1x4").devices


def print_table(args):
    devices, compiler = described_devices(args.compiler), args.compiler
    columns = ["Temporaries", *["Accessed"] * (compiler == "tpu"), "Compile, CPU s"]

    def figures(name, make, where, dtype):
        title = f"{name} {where} {dtype}"
        wanted = all(any(word in title for word in words.split(",")) for words in args.words)
        if not wanted or not applies(name, dtype):
            return None
        used = tuple(devices[: 4 if where == "mesh" else 1])
        place = Place(used, dtype, tuple(args.shape), args.params)
        dump = args.dump and args.dump / f"{compiler} {title.replace('/', '_')}.txt"
        try:
            return measure(make(place), compiler, dump)
        except jax.errors.JaxRuntimeError as error:  # Such as running out of memory.
            print(f"{title}: {str(error).splitlines()[0][:160]}", file=sys.stderr)
            return ["MISS"] * len(columns)

    print(f"\nCompiled for {devices[0].device_kind}, with JAX {jax.__version__}.")
    print(f"Each cell is {' / '.join(DTYPES)}.\n")
    print(f"| Transform | Where | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    for name, make, places in transforms():
        for where in places:
            found = [figures(name, make, where, dtype) for dtype in DTYPES]
            if any(found):
                cells = [" / ".join(x[i] if x else "-" for x in found) for i in range(len(columns))]
                print(f"| {name} | {where} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="compile only the cases with these words")
    parser.add_argument("--compiler", choices=PLUGINS, help="by default, both")
    parser.add_argument("--shape", type=int, nargs=2, default=(8192, 4096), help="of each shard")
    parser.add_argument("--params", type=int, default=1, help="how many parameters a state has")
    parser.add_argument("--dump", type=Path, help="a folder for the compiled programs' text")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.isolated:
        return print_table(args)
    isolate = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for compiler in [args.compiler] if args.compiler else PLUGINS:
        if not importlib.util.find_spec(PLUGINS[compiler]):
            print(f"\nNo table for {compiler}: {PLUGINS[compiler]} is not installed.", flush=True)
            continue
        command = [sys.executable, *sys.argv, "--isolated", "--compiler", compiler]
        if status := subprocess.call([*isolate, *command], env=os.environ | ENVIRONMENT):
            raise SystemExit(status)


if __name__ == "__main__":
    main()
