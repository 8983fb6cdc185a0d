"""Orbax's own tests of its class, run on ours: `python tests/checkpointer/orbax_suite.py`.

They come from the installed package. It exits with an error if any but the listed ones fail.
"""

import sys
import unittest

import jax
from absl import flags
from orbax.checkpoint.experimental.v1._src.training import checkpointer_test_base as theirs

import perturbax as px

PRIVATE = [  # These read or patch private parts of Orbax.
    "cleanup_tmp_directories_false",
    "cleanup_tmp_directories_true",
    "constrained_continuous_checkpointing_cancels_ongoing_continuous_save",
    "constrained_continuous_checkpointing_ignores_ongoing_save",
    "default_save_decision_policy",
    "lightweight_initialize_false",
    "lightweight_initialize_true",
    "save_async",
    "save_async_raises_on_background_failure",
]


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    flags.FLAGS.mark_as_parsed()
    theirs.Checkpointer = px.Checkpointer
    cases = theirs.CheckpointerTestBase.Test, theirs.CheckpointerTestBase.DeprecationsTest
    result = unittest.TestResult()
    unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases)).run(result)
    failed = {}
    for test, trace in result.errors + result.failures:
        failed[getattr(test, "test_case", test).id().split(".test_")[1].split()[0]] = trace
    for name, trace in sorted(failed.items()):
        print(f"{name}: {'it uses private parts of Orbax' if name in PRIVATE else trace}")
    total = result.testsRun - len(result.skipped)
    print(f"{total - len(failed)} of {total} pass.")
    return bool(failed.keys() - set(PRIVATE))


if __name__ == "__main__":
    sys.exit(main())
