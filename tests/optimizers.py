"""Every optimizer that Optax exports and that keeps state, some hand-written ones, and a trial.

The trial trains, follows the run with a policy, and compares the next update from the running
checkpoint with the true one.
"""

import contextlib
import functools
import inspect
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

from perturbax.checkpoint import apply

SHAPES = {"table": (256, 64), "first": (64, 64), "second": (64, 64)}
WARM_UP, PATCH_EVERY, NUM_PATCHES = 400, 20, 3
DECAYS, DTYPES, RATES = (0.95, 0.999), ("float32", "bfloat16"), {"dense": 1.0, "rare": 0.005}


def hand_written(pack, unpack, *, by_rows=False):
    """Adam, with its moments arranged by `pack`; `by_rows` keeps one second moment for each row."""

    def make(b2):
        def square(g):
            return jnp.mean(g * g, axis=1, keepdims=True) if by_rows else g * g

        def init(params):
            zeros = jax.tree.map(jnp.zeros_like, params)
            return pack(zeros, jax.tree.map(square, zeros))

        def update(grads, state, params=None):
            m, v = unpack(state)
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
            v = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * square(g), v, grads)
            return jax.tree.map(lambda m, v: -1e-3 * m / (jnp.sqrt(v) + 1e-8), m, v), pack(m, v)

        return optax.GradientTransformation(init, update)

    return make


def _named(values):
    return dict(zip(sorted(SHAPES), values, strict=True))


HAND_WRITTEN = {
    "in a dictionary": hand_written(
        lambda m, v: {"exp_avg": m, "exp_avg_sq": v}, lambda s: (s["exp_avg"], s["exp_avg_sq"])
    ),
    "with swapped names": hand_written(
        lambda m, v: {"nu": m, "mu": v}, lambda s: (s["nu"], s["mu"])
    ),
    "in one list": hand_written(
        lambda m, v: jax.tree.leaves((v, m)), lambda s: (_named(s[3:]), _named(s[:3]))
    ),
    "in pairs": hand_written(
        lambda m, v: list(zip(*map(jax.tree.leaves, (m, v)), strict=True)),
        lambda s: map(_named, zip(*s, strict=True)),
    ),
    "by rows": hand_written(lambda m, v: [m, v], lambda s: s, by_rows=True),
}


def exported(b2):
    """By name, each factory's optimizer, with whatever it requires and the second decay `b2`."""
    adam, everything = optax.adam(1e-3, b2=b2), dict.fromkeys(SHAPES, True)
    parts = {"a": adam, "b": optax.sgd(1e-2, 0.9)}
    required = {
        **dict.fromkeys(["inner", "fast_optimizer", "optimizer", "tx"], adam),
        **dict.fromkeys(["l2_norm_clip", "clipping", "max_delta", "max_norm", "threshold"], 1.0),
        **dict.fromkeys(["max_consecutive_errors", "sync_period"], 3),
        **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 5),
        **dict.fromkeys(["learning_rate", "step_size", "eta", "noise_multiplier"], 1e-3),
        **dict.fromkeys(["gamma", "slow_step_size"], 0.5),
        "base_optimizer": optax.adam(1e-3, b1=0.0, b2=b2),
        "adv_optimizer": optax.chain(optax.contrib.normalize(), optax.sgd(1e-3)),
        "decay": b2,
        "mask": everything,
        "freeze_mask": everything | {"table": False},
        "transforms": parts,
        "param_labels": dict.fromkeys(SHAPES, "a") | {"second": "b"},
        "should_transform_fn": lambda step, **_: step % 2 == 0,
        "step_size_fn": optax.linear_schedule(1e-3, 1e-4, 1000),
        "measure": lambda updates: updates,
        "measure_name": "last",
        "f": lambda updates, _: updates,
    }
    optional = dict.fromkeys(["b2", "decay", "decay_rate", "rho", "adam_b2", "beta2"], b2)
    optional |= {"betas": (0.9, b2), "key": 0}
    found = {
        "chain": optax.chain(optax.scale_by_rms(b2), optax.trace(0.9), optax.scale(-1e-3)),
        "named_chain": optax.named_chain(("a", optax.trace(0.9)), ("b", optax.rmsprop(1e-3, b2))),
        "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(1e-3, b2=b2),
        "MultiSteps": optax.MultiSteps(adam, 3).gradient_transformation(),
        "contrib.dog": optax.contrib.dog(),
        "contrib.dowg": optax.contrib.dowg(),
        "contrib.scale_by_muon": optax.contrib.scale_by_muon(
            weight_dimension_numbers=dict.fromkeys(SHAPES, optax.contrib.MuonDimensionNumbers())
        ),
        "adafactor": optax.adafactor(1e-3, min_dim_size_to_factor=32),
        "adadelta": optax.adadelta(1.0, rho=b2),
        "sgd": optax.sgd(1e-2, 0.9),
        "rmsprop, centered": optax.rmsprop(1e-3, b2, centered=True, momentum=0.9),
        "adafactor, with momentum": optax.adafactor(1e-3, min_dim_size_to_factor=32, momentum=0.9),
    }
    for prefix, module in ("", optax), ("contrib.", optax.contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(factory)
            is_factory = "GradientTransformation" in str(signature.return_annotation)
            if not is_factory or prefix + name in found or name.startswith(("_", "inject")):
                continue
            arguments = {
                key: required[key] if value.default is value.empty else optional[key]
                for key, value in signature.parameters.items()
                if (value.default is value.empty or key in optional) and key != "kwargs"
            }
            found[prefix + name] = factory(**arguments)
    return found


@functools.cache
def optimizers(b2):
    """Those that keep an array."""
    with _lenient():
        found = exported(b2) | {name: make(b2) for name, make in HAND_WRITTEN.items()}
        shapes = {name: jax.eval_shape(_starter(name, tx, "float32")) for name, tx in found.items()}
    return {name: tx for name, tx in found.items() if jax.tree.leaves(shapes[name]["slots"])}


def trial(name, b2, dtype):
    """Train with dense gradients, and with rare ones.

    Yields the kind, the states at a chain's saves by step, and a function of a state and its step
    that gives the largest update that follows.
    """
    tx = optax.with_extra_args_support(optimizers(b2)[name])
    # Transforms that only rescale give a direction, and leave the step's size to what follows.
    size = -1e-3 if "scale_by" in name or name in _DIRECTIONS else 1.0

    def step(state, n, rate):
        params, loss = state["weights"], functools.partial(_loss, n, rate)
        value, grads = jax.value_and_grad(loss)(getattr(params, "fast", params))
        extra = {"value": value, "grad": grads, "value_fn": loss}
        extra = {"obj_fn": loss} if "sophia" in name else extra
        extra = {"value": value} if name.endswith(("momo", "momo_adam")) else extra
        extra = {} if name == "contrib.sam" else extra
        grads = jax.tree.map(lambda g: g[None], grads) if name.endswith(_PER_EXAMPLE) else grads
        updates, slots = tx.update(grads, state["slots"], params, **extra)
        params = optax.apply_updates(params, jax.tree.map(lambda u: size * u, updates))
        new = jax.tree.map(_like, {"weights": params, "slots": slots}, state)
        return new, jnp.max(jnp.array([jnp.abs(u).max() for u in jax.tree.leaves(updates)], "f4"))

    @jax.jit
    def run(state, start, stop, rate):
        body = lambda n, both: step(both[0], n, rate)  # noqa: E731
        return jax.lax.fori_loop(start, stop, body, (state, jnp.float32(0)))

    with _lenient():
        first = jax.tree.map(lambda x: _like(x, x), _starter(name, tx, dtype)())
        compiled = run.lower(first, 0, 0, 1.0).compile()
    steps = [0, *range(WARM_UP, WARM_UP + PATCH_EVERY * NUM_PATCHES + 1, PATCH_EVERY)]
    for kind, rate in RATES.items():
        states = [first]
        for start, stop in itertools.pairwise(steps):
            states.append(compiled(states[-1], start, stop, rate)[0])
        following = functools.partial(lambda rate, x, n: compiled(x, n, n + 1, rate)[1], rate)
        yield kind, dict(zip(steps[1:], states[1:], strict=True)), following


def follow(policy, states):
    """The running checkpoint after each patch, by step."""
    (_, saved), *rest = states.items()
    carry = policy.init(saved)
    for n, state in rest:
        carry, patch = policy.update(carry, state)
        yield n, (saved := apply(saved, patch))


def growth(policy, states, following):
    """The largest update after a recovery over the true one, at the worst patch of the chain.

    None if the optimizer has diverged by itself.
    """
    ratios = []
    for n, saved in follow(policy, states):
        true, found = float(following(states[n], n)), float(following(saved, n))
        if np.isfinite(true):
            ratios.append(1.0 if found == true else found / true if true else np.inf)
    return float(np.max(ratios)) if ratios else None


_DIRECTIONS = (
    "trace",
    "ema",
    "apply_every",
    "add_noise",
    "measure_with_ema",
    "snapshot",
    "zero_nans",
)
_PER_EXAMPLE = "dpsgd", "private_aggregate"


@contextlib.contextmanager
def _lenient():
    """Optax mixes types and ranks freely."""
    with (
        warnings.catch_warnings(action="ignore"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _starter(name, tx, dtype):
    def start():
        rng = np.random.default_rng(0)
        params = {k: jnp.asarray(rng.standard_normal(x) / 50, dtype) for k, x in SHAPES.items()}
        params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
        return {"weights": params, "slots": tx.init(params)}

    return start


def _like(x, old):
    """Some optimizers widen their state at the first step, which a loop does not allow."""
    dtype = jnp.asarray(old).dtype
    return x if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else jnp.asarray(x, dtype)


def _loss(n, rate, params):
    """Each row is seen with probability `rate`, and then pulled towards a noisy target."""
    rows = jnp.concatenate([params[name] for name in SHAPES]).astype(jnp.float32)
    rng = np.random.default_rng(1)
    noise, draws = rng.standard_normal(2**16, "f4"), rng.random(2**16, "f4")
    start = (n * 40503) % (2**16 - rows.size)
    target = jax.lax.dynamic_slice_in_dim(noise, start, rows.size).reshape(rows.shape)
    is_seen = jax.lax.dynamic_slice_in_dim(draws, start, len(rows))[:, None] < rate
    return jnp.sum(jnp.where(is_seen, (rows - target) ** 2, 0)) / 200
