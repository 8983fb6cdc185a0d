"""The final held-out loss after 10 approximate recoveries, beside fault-free seeds.

    python benchmarks/recoveries.py

Each recovery is a real restore of a full checkpoint and its `delta(2)` patches.
"""

import common
import jax
import numpy as np

import perturbax as px
from perturbax.models.transformer import Corpus, Decoder, Trainer

NUM_STEPS, NUM_RECOVERIES, CLEAN_SEEDS, FAULTY_SEEDS = 1100, 10, range(6), range(3)


def main():
    common.start()
    corpus = Corpus.of(common.shakespeare())
    trainer = Trainer(Decoder(corpus.num_symbols))
    init, step, loss = map(jax.jit, (trainer.init, trainer.step, trainer.loss))
    options = {"full_every": 392, "policy": px.checkpoint.delta(2), "patch_every": 8}

    def final_loss(seed, failures):
        sources = []
        with common.scratch() as folder:
            for stop in [*failures, NUM_STEPS]:
                with common.Killed(folder, **options) as manager:
                    state, report = manager.restore(init(seed))
                    sources.append(report.source)
                    for i in range(report.step, stop):
                        state, _ = step(state, corpus.batch(i, seed=seed))
                        if failures:
                            manager.save(i + 1, state)
        assert sources == ["fresh"] + ["patches"] * len(failures), sources
        return f"{loss(state['params'], corpus.held_out(512)):.4f}"

    def row(seed):
        jitter = np.random.default_rng(seed).integers(-20, 20, NUM_RECOVERIES)
        failures = (100 * np.arange(1, NUM_RECOVERIES + 1) + 40 + jitter).tolist()
        return (
            seed,
            final_loss(seed, []),
            final_loss(seed, failures) if seed in FAULTY_SEEDS else "",
        )

    common.table(["Seed", "Fault-free", "After 10 recoveries"], map(row, CLEAN_SEEDS))


if __name__ == "__main__":
    main()
