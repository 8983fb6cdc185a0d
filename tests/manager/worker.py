"""A rank of the jobs in `test_hosts` and `test_processes`: `worker.py FOLDER SETTINGS_JSON`.

It trains a sharded model with AdamW and dropout, and saves all that it restores and ends with.
`faults` maps "restart,rank" to "what@step", for what that rank does to itself in that restart.
"""

import itertools
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from disks import PACK, PATCH, before_writes, no_space
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from runs import Killed

import perturbax as px
from perturbax.saves import ChainReader
from perturbax.snapshots import HostFolder, Salvage

folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", settings.get("devices", 1))
jax.config.update("jax_disable_most_optimizations", True)  # Compiling is most of a job's time.
px.initialize()
rank, restart = jax.process_index(), int(os.environ["PERTURBAX_RESTART"])
if hosts := settings.get("hosts", {}).get(str(restart)):
    os.environ["PERTURBAX_HOST"] = hosts[rank]
fault, _, fault_step = settings.get("faults", {}).get(f"{restart},{rank}", "").partition("@")
mesh = Mesh(np.array(jax.devices()), ("devices",))
optimizer = optax.adamw(optax.cosine_decay_schedule(0.05, 200))
target = np.random.default_rng(0).standard_normal((96, 512)).astype(np.float32)


def init():
    params = {"w": jnp.zeros((96, 512)), "shared": jnp.zeros(512)}
    keys = jax.random.split(jax.random.key(0), 24)
    return {"params": params, "opt": optimizer.init(params), "keys": keys, "step": jnp.int32(0)}


def loss(params, keep=True):
    return jnp.mean(jnp.where(keep, params["w"] + params["shared"] - target, 0) ** 2)


def train(state):
    keys = jax.vmap(jax.random.split)(state["keys"])
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, (4, 512)))(keys[:, 1])
    grads = jax.grad(loss)(state["params"], keep.reshape(96, 512))
    updates, opt = optimizer.update(grads, state["opt"], state["params"])
    params = optax.apply_updates(state["params"], updates)
    return {"params": params, "opt": opt, "keys": keys[:, 0], "step": state["step"] + 1}


def dump(name, state):
    state = state | {"keys": jax.random.key_data(state["keys"])}
    values = multihost_utils.process_allgather(state, tiled=True)
    if rank == 0:
        pairs = jax.tree.leaves_with_path(values)
        named = {jax.tree_util.keystr(p, simple=True, separator="."): x for p, x in pairs}
        np.savez(folder / f"{name}.npz", **named)


def die(*_):
    shutil.rmtree(folder / "local" / os.environ["PERTURBAX_HOST"], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    shutil.rmtree(folder / "local" / os.environ["PERTURBAX_HOST"], ignore_errors=True)
    os.kill(os.getpid(), signal.SIGSTOP)


failures = [no_space]
FAULTS = {
    "die_in_snapshot": lambda: setattr(HostFolder, "finish", die),
    "die_in_checkpoint": lambda: before_writes(PACK, lambda: os._exit(3)),
    "disk_full": lambda: before_writes(PATCH, lambda: failures and failures.pop()()),
    "stall": lambda: time.sleep(60),
    "stop": stop,
    "preempt": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "take_over": lambda: (folder / "run" / "commits" / "000099-00000000.writer").touch(),
}
if fault == "die_in_recovery":
    Salvage._decode = die
durable_boxes, read = [], ChainReader.read
ChainReader.read = lambda *args: durable_boxes.extend(itertools.chain(*args[1])) or read(*args)

shapes = jax.eval_shape(init)
shardings = jax.tree.map(
    lambda x: NamedSharding(
        mesh, jax.P("devices" if x.shape[:1] in [(96,), (24,)] else None) if x.shape else jax.P()
    ),
    shapes,
)
template = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)
step = jax.jit(train, out_shardings=shardings, donate_argnums=0)
options = {"full_every": 1000, "timeout": 120} | settings.get("manager", {})
if "patch_every" in options:
    options["policy"] = px.checkpoint.delta(4, offload=settings.get("offload"))
if settings.get("local", True):
    options["local_dir"] = folder / "local"

notes = {"errors": [], "parent": os.getppid()}
try:
    with Killed(folder / "run", **options) as manager:
        state, report = manager.restore(template, init=jax.jit(init, out_shardings=shardings))
        notes |= vars(report) | {"exact": report.exact, "durable_boxes": durable_boxes}
        (folder / f"notes-{restart}-{rank}.json").write_text(json.dumps(notes))
        dump(f"restored-{restart}", state)
        for done in range(report.step + 1, settings["steps"] + 1):
            state = jax.block_until_ready(step(state))
            if done in settings.get("dumps", ()):
                dump(f"step-{done}", state)
            if str(done) == fault_step:
                manager.wait()  # Or the fault could hit a write of the step before.
                FAULTS[fault]()
            try:
                manager.save(done, state, extra={"position": 1000 * rank + done})
                if done in settings.get("waits", (1,)):
                    manager.wait()
            except px.PerturbaxError as error:
                notes["errors"].append([done, type(error).__name__, str(error)])
                if not settings.get("go_on"):
                    raise
            if manager.should_stop:
                notes["stopped"] = done
                break
            time.sleep(settings.get("pause", 0))
        dump("final", state)
        notes["loss"] = float(jax.jit(loss)(state["params"]))
finally:
    (folder / f"notes-{restart}-{rank}.json").write_text(json.dumps(notes))
