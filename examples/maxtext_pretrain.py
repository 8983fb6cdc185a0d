"""Kill MaxText, preempt it and resume it: `python examples/maxtext_pretrain.py DIRECTORY`.

It needs MaxText 0.2.7, as `make trainers` installs it. A tiny model is trained on Grain data, with
full checkpoints at the same steps under Orbax's `training.Checkpointer` and under ours.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--train", choices=["orbax", "perturbax"], help="Only train, with this class.")
args, maxtext_arguments = parser.parse_known_args()
root = args.directory.resolve()
STEPS, FULL_EVERY, KILL_AT, TERMINATE_AT = 55, 20, 35, 43


def train(kind):
    from orbax.checkpoint import v1 as ocp

    import perturbax as px

    class Checkpointer(px.Checkpointer):
        """A class, since MaxText calls `isinstance` with it."""

        def __init__(self, directory, *, save_decision_policy, **options):
            levels = {"local_dir": root / "snapshots", "snapshot_every": 1}
            super().__init__(directory, full_every=FULL_EVERY, **levels, **options)

    if kind == "perturbax":
        ocp.training.Checkpointer = Checkpointer  # The one change.

    from absl import app
    from maxtext.trainers.pre_train import train

    app.run(train.main, ["train", *maxtext_arguments])


def write_data():
    """Each token is one of four that depend on the one before."""
    import numpy as np
    import pyarrow
    from pyarrow import parquet

    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 256, size=(2048, 128))
    for n in range(1, tokens.shape[1]):
        tokens[:, n] = 1 + (7 * tokens[:, n - 1] + rng.integers(4, size=len(tokens))) % 255
    parquet.write_table(pyarrow.table({"text": tokens.tolist()}), root / "data.parquet")


def run(kind, name, stop=(None, None), **more):
    """Train in a child process, which gets a signal once it has logged a step, if `stop` says so.

    Returns its exit status, and the loss of each step that it logged.
    """
    package = Path(importlib.util.find_spec("maxtext").origin).parent
    (metrics := root / "metrics.jsonl").write_text("")
    options = f"""
        run_name={name} base_output_directory={root} jax_cache_dir={root}/cache steps={STEPS}
        checkpoint_period={FULL_EVERY} metrics_file={metrics} learning_rate=3e-3
        hardware=cpu skip_jax_distributed_system=true attention=dot_product dtype=float32
        base_emb_dim=64 base_mlp_dim=256 base_num_decoder_layers=2 base_num_query_heads=2
        base_num_kv_heads=2 head_dim=32 vocab_size=256 max_target_length=128
        per_device_batch_size=16 dataset_type=grain grain_file_type=parquet grain_worker_count=0
        grain_train_files={root}/data.parquet tokenize_train_data=false packing=false
        tokenizer_path={package}/assets/tokenizers/tokenizer.llama2 log_config=false
        enable_goodput_recording=false monitor_goodput=false enable_tensorboard=false
    """.split()
    # With this option MaxText asks the checkpointer at every step, and not just at its period.
    options.append(f"enable_continuous_checkpointing={kind == 'perturbax'}")
    options += [f"{key}={value}" for key, value in more.items()]
    command = [sys.executable, __file__, root, "--train", kind, package / "configs/base.yml"]
    environment = os.environ | {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with (
        subprocess.Popen([*command, *options], env=environment, **pipes) as child,
        (root / "log").open("a", buffering=1) as log,
    ):
        for line in child.stdout:
            log.write(line)
            if re.search(rf"completed step: {stop[0]},", line):
                child.send_signal(stop[1])
    lines = [json.loads(x) for x in metrics.read_text().splitlines() if x.endswith("}")]
    if not lines:
        sys.exit(f"MaxText did not train. See {root / 'log'}.")
    return child.returncode, {int(x["step"]): x["learning/loss"] for x in lines}


def last_folder(name):
    folders = (root / name / "checkpoints").iterdir()
    return max((path for path in folders if path.name.isdigit()), key=lambda path: int(path.name))


def compare():
    write_data()
    status, undisturbed = run("orbax", "undisturbed")
    assert status == 0
    _, before = run("orbax", "theirs", (KILL_AT, signal.SIGKILL))
    they_lost = max(before) - int(last_folder("theirs").name)
    print(f"orbax: killed after step {max(before)}, lost {they_lost} steps")

    _, before = run("perturbax", "ours", (KILL_AT, signal.SIGKILL))
    status, second = run("perturbax", "ours", (TERMINATE_AT, signal.SIGTERM))
    we_lost = max(max(before) + 1 - min(second), 0)
    print(f"perturbax: killed after step {max(before)}, lost {we_lost} steps")
    stopped_at = int(last_folder("ours").name)
    print(f"perturbax: SIGTERM after step {TERMINATE_AT}, saved step {stopped_at}, exit {status}")
    assert we_lost < they_lost and status == 75 and stopped_at >= TERMINATE_AT

    status, third = run("perturbax", "ours")
    assert status == 0 and min(third) == stopped_at + 1
    assert last_folder("ours").name == str(STEPS - 1)
    losses = [*before.items(), *second.items(), *third.items()]
    assert all(loss == undisturbed[step] for step, loss in losses)
    print(f"perturbax: ended at step {max(third)}; all {len(losses)} losses are as if undisturbed")

    first = {}
    for name in "undisturbed", "ours":
        parameters = last_folder(name) / "items"
        first[name] = run("orbax", f"from-{name}", steps=1, load_parameters_path=parameters)[1][0]
    assert first["ours"] == first["undisturbed"] < undisturbed[0]
    print(f"load_parameters_path: loss {first['ours']:.4f}, and {undisturbed[0]:.4f} without")


if args.train:
    train(args.train)
elif root.exists() and any(root.iterdir()):
    sys.exit(f"{root} is not empty. Give a new directory.")
else:
    root.mkdir(parents=True, exist_ok=True)
    compare()
