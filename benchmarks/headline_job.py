"""One rank of a job in `headline.py`: a small transformer, slow storage, and a checkpointer."""

import dataclasses
import fcntl
import itertools
import json
import logging
import os
import struct
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import common
import jax
import numpy as np
import orbax.checkpoint as ocp
from jax._src import compiler
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding

import perturbax as px
from perturbax.experiments.results import size_on_disk
from perturbax.models.transformer import Corpus, Decoder, Trainer
from perturbax.storage import Folder

STEP, EVALUATE_EVERY, NUM_HOSTS, BATCH, HELD_OUT = 0.2, 5, 3, 18, 66
NOTHING, DALY, CONTINUOUS = "No checkpoints", "Orbax, Daly's interval", "Orbax, continuous"
FULL, PATCHES, BOTH = "No settings", "Patches", "Patches and snapshots"
IN_PLACE = "The same, restarting in place"
QUANTUM = 0.02  # Seconds for which a transfer has the link before the next one's turn.


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path
    cache: Path
    contender: str
    seed: int
    target: float  # It ends at this loss,
    last_step: float  # or at this step.
    write: float  # The seconds that the link needs for the state,
    size: int  # which has so many bytes.
    mtbf: float | None

    def transfer(self, size, *, writing):
        """Wait while `size` bytes cross the one link that all ranks' reads and writes share."""
        left = size * self.write / self.size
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


# A rank that is forked, from the launcher or from its keeper, need not do this again.
CORPUS = Corpus.of(common.shakespeare())
TRAINER = Trainer(Decoder(CORPUS.num_symbols))


def first_state(seed):
    """The parameters are one flat array."""
    flat = ravel_pytree(TRAINER.init(seed)["params"])[0]
    return TRAINER.start(jax.numpy.pad(flat, (0, -len(flat) % NUM_HOSTS)))


PARAMS, STATE = jax.eval_shape(TRAINER.init, 0)["params"], jax.eval_shape(first_state, 0)


def make_model(cache):
    """A template, `init`, a step and the held-out loss. Hosts share out the batch and the state."""
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # On CPU each rank has entries of its own, but JAX lets only rank 0 write any.
    compiler.distributed = SimpleNamespace(global_state=SimpleNamespace(process_id=0, client=None))
    logging.disable(logging.WARNING)
    mesh, corpus, trainer = Mesh(np.array(jax.devices()), ("hosts",)), CORPUS, TRAINER
    leaves, treedef = jax.tree.flatten(PARAMS)
    ends = np.cumsum([x.size for x in leaves])

    def loss(own, tokens):
        parts = jax.numpy.split(jax.lax.all_gather(own, "hosts", tiled=True), ends)
        params = [x.reshape(like.shape) for x, like in zip(parts, leaves, strict=False)]
        return trainer.loss(treedef.unflatten(params), tokens)

    def split(function, out):
        return jax.shard_map(function, mesh=mesh, in_specs=jax.P("hosts"), out_specs=out)

    gradient = split(jax.grad(lambda *args: loss(*args) / mesh.size), jax.P("hosts"))
    mean_loss = jax.jit(split(lambda *args: jax.lax.pmean(loss(*args), "hosts"), jax.P()))
    place = lambda x: NamedSharding(mesh, jax.P("hosts") if x.ndim else jax.P())  # noqa: E731
    put = lambda x: jax.make_array_from_callback(x.shape, place(x), x.__getitem__)  # noqa: E731
    template = jax.tree.map(lambda x: x.update(sharding=place(x)), STATE)
    shardings, held_out = jax.tree.map(place, template), put(corpus.held_out(HELD_OUT))
    update = jax.jit(
        lambda state, tokens: trainer.update(state, gradient(state["params"], tokens)),
        out_shardings=shardings,
    )
    return (
        template,
        jax.jit(first_state, out_shardings=shardings),
        lambda state, n, seed: update(state, put(corpus.batch(n, seed=seed, size=BATCH))),
        lambda state: float(mean_loss(state["params"], held_out)),
    )


def with_orbax(job, template, init):
    finalize = ocp.StandardCheckpointHandler.finalize

    def slowly(handler, folder):
        job.transfer(size_on_disk(Path(folder)), writing=True)
        finalize(handler, folder)

    ocp.StandardCheckpointHandler.finalize = slowly
    if job.contender == DALY:
        every = round(px.bounds.daly_interval(job.write, job.mtbf) / STEP)
        when = ocp.checkpoint_managers.FixedIntervalPolicy(every)
    else:
        when = ocp.checkpoint_managers.ContinuousCheckpointingPolicy()
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2, cleanup_tmp_directories=True, save_decision_policy=when
    )
    plain = ocp.CheckpointManager(job.folder / "run", options=options)
    save = lambda step, state: plain.save(step, args=ocp.args.StandardSave(state))  # noqa: E731
    if (first := plain.latest_step()) is None:
        return init(), 0, save
    job.transfer(size_on_disk(job.folder / "run" / str(first)) / NUM_HOSTS, writing=False)
    return plain.restore(first, args=ocp.args.StandardRestore(template)), first, save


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
    options = {"mtbf": job.mtbf} if job.mtbf else {}
    options |= {"policy": px.checkpoint.delta(2)} if job.contender != FULL else {}
    options |= {"local_dir": job.folder / "local"} if job.contender in (BOTH, IN_PLACE) else {}
    manager = px.Manager(job.folder / "run", **options)
    state, report = manager.restore(template, init=init)
    if jax.process_index() == 0:
        job.note("sources", report.source, report.step, manager.metrics["restore/seconds"])
    return state, report.step, manager.save


def train(job):
    """Rank 0 notes each step: the job's life, the step, its end, and the pause before it."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(job.cache))
    px.initialize(restarts=1000 if job.contender == IN_PLACE else 0)
    template, init, step, evaluate = make_model(job.cache)
    if job.contender == NOTHING:
        state, first, save = init(job.seed), 0, lambda *_: None
    else:
        protect = with_orbax if job.contender in (DALY, CONTINUOUS) else with_perturbax
        state, first, save = protect(job, template, lambda: init(job.seed))
    pause = 0.0
    for n in itertools.count(first):
        end = time.monotonic() + STEP
        state = jax.block_until_ready(step(state, n, job.seed))
        reached = (n + 1) % EVALUATE_EVERY == 0 and evaluate(state) <= job.target
        time.sleep(max(end - time.monotonic(), 0))
        if jax.process_index() == 0:
            job.note("steps", os.environ["PERTURBAX_RESTART"], n + 1, time.monotonic(), pause)
        if reached or n + 1 >= job.last_step:
            if jax.process_index() == 0:
                job.note("done")
            time.sleep(3600)  # It is ended from outside, as at any other step.
        pause = common.seconds(lambda: save(n + 1, state))  # noqa: B023


if __name__ == "__main__":
    fields = json.loads(sys.argv[1])
    job = Job(**fields | {name: Path(fields[name]) for name in ("folder", "cache")})
    with (job.folder / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    train(job)
