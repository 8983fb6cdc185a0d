"""One process of a job in `headline.py`: a wide model, a link to storage, and a checkpointer."""

import dataclasses
import fcntl
import itertools
import json
import logging
import math
import os
import struct
import sys
import time
from pathlib import Path
from typing import NamedTuple

import common
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding

import perturbax as px
from perturbax.experiments.results import size_on_disk
from perturbax.models.transformer import Corpus
from perturbax.storage import Folder

STEP, EVALUATE_EVERY, NUM_HOSTS = 0.5, 10, 3
CONTEXT, SYMBOLS, EMBEDDING, WIDTH, BATCH = 8, 65, 32, 27_000, 32
SIZE = 3 * 4 * WIDTH * (CONTEXT * EMBEDDING + SYMBOLS)  # The bytes of the state.
QUANTUM = 0.02  # Seconds for which a transfer has the link before the next one's turn.
ORBAX_PAUSE = 0.1  # Seconds, from which its best interval follows.


class Contender(NamedTuple):
    orbax: bool = False
    compressed: bool | None = None  # None for whichever suits the storage.
    patches: bool = False
    snapshots: bool = False
    spares: bool = False


CONTENDERS = {
    "Orbax, compressed": Contender(orbax=True, compressed=True),
    "Orbax, uncompressed": Contender(orbax=True, compressed=False),
    "Orbax with our spares": Contender(orbax=True, spares=True),
    "The Manager alone": Contender(),
    "+ patches": Contender(patches=True),
    "+ snapshots": Contender(patches=True, snapshots=True),
    "+ spares": Contender(patches=True, snapshots=True, spares=True),
}


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path
    local: Path
    cache: Path
    contender: str
    seed: int
    write: float  # The seconds that the link needs for the state.
    mtbf: float

    def transfer(self, size, *, writing):
        """Wait while `size` bytes cross the one link that all ranks' reads and writes share."""
        left = size * self.write / SIZE
        link = os.open(self.folder / "link", os.O_RDWR | os.O_CREAT)
        while left > 0:
            turn, left = min(left, QUANTUM), left - QUANTUM
            fcntl.flock(link, fcntl.LOCK_EX)
            (free,) = struct.unpack("d", os.pread(link, 8, 0) or bytes(8))
            os.pwrite(link, struct.pack("d", end := max(free, time.monotonic()) + turn), 0)
            fcntl.flock(link, fcntl.LOCK_UN)
            # It asks for its next turn early, so that a late wake-up does not idle the link.
            time.sleep(max(end - time.monotonic() - QUANTUM * (left > 0), 0))
        os.close(link)
        if writing:
            self.note("written", size)

    def note(self, name, *values):
        with (self.folder / name).open("a") as file:
            print(*values, file=file)


CORPUS = Corpus.of(common.shakespeare())
OPTIMIZER = optax.adamw(1e-4)


def make_model(cache):
    """A template, `init`, a step and the held-out loss, of an MLP that predicts a character.

    The hosts share out its hidden units, and every value of the state moves in every step.
    """
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    logging.disable(logging.WARNING)
    mesh = Mesh(np.array(jax.devices()), ("hosts",))
    table = np.random.default_rng(0).standard_normal((SYMBOLS, EMBEDDING), np.float32)

    def first_state(seed):
        inputs = jax.random.normal(jax.random.key(seed), (WIDTH, CONTEXT * EMBEDDING)) / 16
        params = {"in": inputs, "out": jax.numpy.zeros((WIDTH, SYMBOLS))}
        return params, OPTIMIZER.init(params)

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("hosts"), jax.P()), out_specs=jax.P())
    def loss(params, tokens):
        inputs = jax.numpy.asarray(table)[tokens[:, :CONTEXT]].reshape(len(tokens), -1)
        logits = jax.lax.psum(jax.nn.relu(inputs @ params["in"].T) @ params["out"], "hosts") / 4
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, CONTEXT]).mean()

    def update(state, tokens):
        updates, moments = OPTIMIZER.update(jax.grad(loss)(state[0], tokens), state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    place = lambda x: NamedSharding(mesh, jax.P("hosts") if x.ndim else jax.P())  # noqa: E731
    template = jax.tree.map(lambda x: x.update(sharding=place(x)), jax.eval_shape(first_state, 0))
    shardings, held_out = jax.tree.map(place, template), CORPUS.held_out(256)
    step, evaluate = jax.jit(update, out_shardings=shardings, donate_argnums=0), jax.jit(loss)
    return (
        template,
        jax.jit(first_state, out_shardings=shardings),
        lambda state, n, seed: step(state, CORPUS.batch(n, seed=seed, size=BATCH)),
        lambda state: float(evaluate(state[0], held_out)),
    )


def with_orbax(job, template, init):
    """In the background: back to back, or at Young's interval for its pause if that is longer."""
    finalize, compressed = (
        ocp.PyTreeCheckpointHandler.finalize,
        CONTENDERS[job.contender].compressed,
    )

    def slowly(handler, folder):
        job.transfer(size_on_disk(Path(folder)), writing=True)
        finalize(handler, folder)

    ocp.PyTreeCheckpointHandler.finalize = slowly
    young = math.sqrt(2 * ORBAX_PAUSE * job.mtbf)
    if is_slow := job.write > young:
        when = ocp.checkpoint_managers.ContinuousCheckpointingPolicy()
    else:
        when = ocp.checkpoint_managers.FixedIntervalPolicy(round(young / STEP))
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=is_slow if compressed is None else compressed
    )
    for kind in ocp.args.PyTreeSave, ocp.args.PyTreeRestore:
        handlers.add(None, kind, handler)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, save_decision_policy=when
    )
    plain = ocp.CheckpointManager(job.folder / "run", options=options, handler_registry=handlers)
    save = lambda step, state: plain.save(step, args=ocp.args.PyTreeSave(state))  # noqa: E731
    if (first := plain.latest_step()) is None:
        return init(), 0, save
    job.transfer(size_on_disk(job.folder / "run" / str(first)) / NUM_HOSTS, writing=False)
    args = ocp.args.PyTreeRestore(template, ocp.checkpoint_utils.construct_restore_args(template))
    return plain.restore(first, args=args), first, save


def with_perturbax(job, template, init):
    write, read, read_into = Folder.write, Folder.read, Folder.read_into

    def write_slowly(store, key, *parts, **options):
        job.transfer(sum(map(len, parts)), writing=True)
        write(store, key, *parts, **options)

    def read_slowly(*args, **options):
        job.transfer(len((data := read(*args, **options)) or b""), writing=False)
        return data

    def read_into_slowly(*args):
        job.transfer((size := read_into(*args)) or 0, writing=False)
        return size

    Folder.write, Folder.read, Folder.read_into = write_slowly, read_slowly, read_into_slowly
    contender = CONTENDERS[job.contender]
    manager = px.Manager(
        job.folder / "run",
        mtbf=job.mtbf,
        policy=px.checkpoint.delta(2) if contender.patches else None,
        local_dir=job.local if contender.snapshots else None,
    )
    state, report = manager.restore(template, init=init)
    if jax.process_index() == 0:
        job.note("log", report, manager.metrics["restore/seconds"])
    return state, report.step, manager.save


def train(job):
    """Rank 0 notes each step: the job's life, its number, its end, the pause before, the loss."""
    contender = CONTENDERS[job.contender]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(job.cache))
    job.note(f"loaded-{os.getpid()}")
    px.initialize(restarts=1000 * contender.spares)
    (job.folder / f"rank-{jax.process_index()}").write_text(os.environ["PERTURBAX_HOST"])
    template, init, step, evaluate = make_model(job.cache)
    protect = with_orbax if contender.orbax else with_perturbax
    state, first, save = protect(job, template, lambda: init(job.seed))
    pause = 0.0
    for n in itertools.count(first + 1):
        end = time.monotonic() + STEP
        state = jax.block_until_ready(step(state, n - 1, job.seed))
        loss = evaluate(state) if n % EVALUATE_EVERY == 0 else math.nan
        time.sleep(max(end - time.monotonic(), 0))
        if jax.process_index() == 0:
            job.note("steps", os.environ["PERTURBAX_RESTART"], n, time.monotonic(), pause, loss)
        pause = common.seconds(lambda: save(n, state))  # noqa: B023


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    job = Job(**fields | {name: Path(fields[name]) for name in ("folder", "local", "cache")})
    with (job.folder / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    train(job)
