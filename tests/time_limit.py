"""A pytest plugin that ends the process when a test hangs, and says where.

pytest-timeout and `faulthandler_timeout` stop counting once a test has failed, which is when its
fixtures are most likely to hang. The latter also needs the one timer that `hang_timeout` uses.
"""

import faulthandler
import os
import threading

import pytest

STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addini("time_limit", "Seconds that a test and its fixtures may take.", default="900")


def pytest_configure(config):
    config.stash[STDERR] = descriptor = os.dup(2)  # pytest captures the original during a test.
    config.add_cleanup(lambda: os.close(descriptor))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    seconds, stderr = float(item.config.getini("time_limit")), item.config.stash[STDERR]

    def give_up():
        os.write(stderr, f"\n{item.nodeid} has not ended after {seconds:g} s.\n".encode())
        faulthandler.dump_traceback(stderr)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        return (yield)
    finally:
        timer.cancel()
