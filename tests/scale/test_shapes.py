"""Full checkpoints of three large states, against a bucket that throttles."""

import pytest
from simulated_job.shapes import SHAPES, measure, throttle


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_few_objects_each_byte_read_once_and_no_request_given_up(name):
    found = measure(SHAPES[name])
    assert found.size == pytest.approx(1e9 * int(name.split()[0]), rel=0.02)
    assert found.most_written <= 1.25
    assert found.objects <= 12 + 4 * found.num_ranks + found.size / 256e6
    assert found.size <= found.bytes_read <= 1.2 * found.size
    assert found.failures == 0 and max(found.save_seconds, found.restore_seconds) < 30


def test_the_bucket_answers_at_its_rate_and_the_client_gives_up_in_the_end():
    assert throttle([[1] * 50], 1000) == (pytest.approx(1.0), 0)
    seconds, failures = throttle([[1]] * 1000, 100)
    assert 10 - 0.1 <= seconds < 20 and failures == 0
    assert throttle([[1]] * 1000, 1)[1] > 800
