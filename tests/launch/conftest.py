import keepers
import pytest


@pytest.fixture
def make(tmp_path):
    jobs = []

    def make(size, before="", after="", **options):
        jobs.append(keepers.Job(tmp_path, size, before, after, **{"restarts": 9} | options))
        return jobs[-1]

    yield make
    for job in jobs:
        job.end()
