"""From a kill to the first finished step, in place and cold; and the bits after many kills.

    python benchmarks/restarts.py [--ranks 4] [--repeats 5] [--kills 100] [--spares 1]

Each rank is a new Python process that trains the demo's model, with a snapshot at every step. All
ways of restarting take turns, and share one compilation cache. The cold restart is as quick as one
can be: the death is noticed at once, and all ranks are started again at once. With a spare, and
when the job shrinks by one rank, the dead host is not replaced while the restart is timed. A first
job fills the cache, and is not counted.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import sys
import time
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

import perturbax as px
from perturbax.experiments._demo_worker import load
from perturbax.launch.processes import command, running
from perturbax.models.transformer import shard

COLD, CHILD, HOST = "Cold", "In place, a process dies", "In place, a host is replaced"
SPARE, SHRINK = "A spare takes over", "The job shrinks"


def flat_model(trainer, mesh, num_rows):
    """The first state and the loss, with one parameter whose shape suits several sizes of job."""
    shapes = jax.eval_shape(trainer.init, 0)["params"]
    zeros, unravel = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def init():
        flat = ravel_pytree(trainer.init(0)["params"])[0]
        return trainer.start(jnp.pad(flat, (0, -flat.size % num_rows)).reshape(num_rows, -1))

    def loss(rows, batch):
        flat = jax.lax.all_gather(rows, "devices").reshape(-1)[: zeros.size]
        return jax.lax.pmean(trainer.loss(unravel(flat), batch), "devices")

    specs = jax.P("devices"), jax.P("devices" if 16 % mesh.size == 0 else None)
    return init, jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=jax.P())


def train(folder, restarts, last_step, num_rows):
    """Rank 0 notes each step: the job's life, the step, when it ended, and the state's digest."""
    host = os.environ["PERTURBAX_HOST"]
    with (folder / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    logging.disable(logging.WARNING)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(folder.parent / "cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    corpus, trainer = load(folder.parent)
    px.initialize(restarts=restarts)
    (folder / f"rank-{jax.process_index()}").write_text(host)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    init, loss = flat_model(trainer, mesh, num_rows)
    shardings = shard(shapes := jax.eval_shape(init), mesh)
    template = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
    step = jax.jit(
        lambda state, batch: trainer.update(state, jax.grad(loss)(state["params"], batch)),
        out_shardings=shardings,
        donate_argnums=0,
    )
    with px.Manager(folder / "run", full_every=50, local_dir=folder / "local") as manager:
        state, report = manager.restore(template, init=jax.jit(init, out_shardings=shardings))
        if jax.process_index() == 0:
            (folder / "source").write_text(report.source)
        for done in itertools.count(report.step + 1):
            state = jax.block_until_ready(step(state, corpus.batch(done - 1)))
            end, digest = time.monotonic(), "-"
            if done % 10 == 0 or done == last_step:
                values = jax.tree.leaves(multihost_utils.process_allgather(state, tiled=True))
                digest = hashlib.sha256(b"".join(x.tobytes() for x in values)).hexdigest()
            if jax.process_index() == 0:
                with (folder / "steps").open("a") as file:
                    print(os.environ["PERTURBAX_RESTART"], done, end, digest, file=file)
            manager.save(done, state)
            if done == last_step:
                break


class Job:
    def __init__(self, folder, size, restarts, last_step=0, sizes=(), spares=0):
        folder.mkdir()
        (folder / "steps").touch()
        self.folder, self.hosts, self.life = folder, [f"host{n}" for n in range(size + spares)], 0
        words = [__file__, "--train", folder, restarts, last_step, max(1, size - 1) * size]
        self._launch, self._stack = (
            command([sys.executable, *map(str, words)]),
            contextlib.ExitStack(),
        )
        self.ranks, _ = self._stack.enter_context(running(self._launch, self.hosts, 0, sizes=sizes))

    def close(self):
        self._stack.close()

    def steps(self):
        lines = (self.folder / "steps").read_text().split("\n")[:-1]
        return [(int(a), int(b), float(c), d) for a, b, c, d in map(str.split, lines)]

    def await_steps(self, count):
        """The steps of this life, once there are so many."""
        deadline = time.monotonic() + 600
        while len(found := [x for x in self.steps() if x[0] >= self.life]) < count:
            if time.monotonic() > deadline or any(
                x.poll() not in (None, 0, -9) for x in self.ranks
            ):
                raise RuntimeError((self.folder / "log").read_text()[-5000:])
            time.sleep(0.05)
        self.life = found[-1][0]
        return found

    def processor_seconds(self):
        """By process, for those that live."""
        keepers = [psutil.Process(x.pid) for x in self.ranks if x.poll() is None]
        everyone = [*keepers, *(child for keeper in keepers for child in keeper.children())]
        return {process: sum(process.cpu_times()[:2]) for process in everyone}

    def holder(self, rank):
        """The number of the process that has this rank."""
        return self.hosts.index((self.folder / f"rank-{rank}").read_text())

    def kill(self, way, victim):
        """Returns when that was."""
        self.life, start = self.life + 1, time.monotonic()
        if way == CHILD:
            psutil.Process(self.ranks[victim].pid).children()[0].kill()
            return start
        self.close() if way == COLD else self.ranks.end([victim])
        shutil.rmtree(self.folder / "local" / self.hosts[victim], ignore_errors=True)
        if way == HOST:
            self.ranks.replace(victim, self.life)
        elif way == COLD:
            self.ranks, _ = self._stack.enter_context(running(self._launch, self.hosts, self.life))
        return start


def time_restarts(folder, size, repeats):
    """Turn by turn, the victim is rank 0, rank 1 and so on."""
    setups = [
        ([COLD], {"restarts": 0}),
        ([CHILD, HOST], {"restarts": 99}),
        ([SPARE, SHRINK], {"restarts": 99, "spares": 1, "sizes": (size, size - 1)}),
    ]
    setups = setups if size > 2 else setups[:2]  # One of two is no majority.
    seconds, work = collections.defaultdict(list), collections.defaultdict(list)
    sources = collections.defaultdict(set)
    for turn, (ways, options) in [(-1, setups[-1]), *itertools.product(range(repeats), setups)]:
        with contextlib.closing(job := Job(folder / f"{turn}-{ways[0]}", size, **options)):
            for way in ways:
                job.await_steps(6)
                before = job.processor_seconds()
                start = job.kill(way, job.holder(turn % size))
                end, after = job.await_steps(1)[0][2], job.processor_seconds()
                if turn >= 0:
                    seconds[way].append(end - start)
                    work[way].append(sum(x - before.get(each, 0) for each, x in after.items()))
                    sources[way].add((job.folder / "source").read_text())
    medians = {way: np.median(x) for way, x in seconds.items()}
    rows = (
        [
            way,
            f"{medians[way]:.2f}",
            f"{min(x):.2f} to {max(x):.2f}",
            *(f"{medians[way] / medians[other]:.2f}" for other in (COLD, CHILD)),
            f"{np.median(work[way]):.1f}",
            ", ".join(sorted(sources[way])),
        ]
        for way, x in seconds.items()
    )
    header = "Median, s", "Range", "Of cold", "Of a crash", "Processor, s", "From"
    common.table([f"{size} ranks", *header], rows)
    print(f"\nLoad average over the last five minutes: {os.getloadavg()[1]:.1f}")


def compare_bits(folder, size, kills, spares):
    """A victim is a rank's child or its whole host, which is replaced."""
    rng, sizes = np.random.default_rng(0), (size,) if spares else ()
    with contextlib.closing(job := Job(folder / "killed", size, 10 * kills, 0, sizes, spares)):
        for _ in range(kills):
            job.await_steps(rng.integers(1, 4))
            time.sleep(rng.uniform(0, 0.3))
            job.kill(rng.choice([CHILD, HOST]), job.holder(rng.integers(size)))
        job.await_steps(10)
    found = {(step, digest) for _, step, _, digest in job.steps() if digest != "-"}
    last = max(found)[0]
    with contextlib.closing(clean := Job(folder / "clean", size, 0, last)):
        expected = {(step, digest) for _, step, _, digest in clean.await_steps(last)}
    print(
        f"After {kills} kills and {job.life} restarts in place, {len(found & expected)} of "
        f"{len(found)} states up to step {last} have the bits of a run without kills."
    )
    return found <= expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5, help="of each way of restarting")
    parser.add_argument("--kills", type=int, default=100, help="before the bits are compared")
    parser.add_argument("--spares", type=int, default=1, help="during those kills")
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, JAX {jax.__version__}\n")
    with common.scratch() as folder:
        (folder / "text.txt").write_text(common.shakespeare())
        if args.repeats:
            time_restarts(folder, args.ranks, args.repeats)
        if args.kills and not compare_bits(folder, args.ranks, args.kills, args.spares):
            sys.exit("The states differ.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        main()
