"""All ranks get the same answer, or all raise."""

import pytest
from threaded_job import make_peers, on_all

import perturbax as px
from perturbax.cluster import join


def test_rank_0_judges_all_reports_in_order():
    def agree(peers):
        return peers.agree("add", lambda: peers.rank**2, list, (int, list[int]))

    assert on_all(agree, make_peers(4)) == [[0, 1, 4, 9]] * 4


@pytest.mark.parametrize(
    ("error", "elsewhere", "message"),
    [
        (px.InputError("Bad."), px.InputError, "Bad. (This happened on rank 2.)"),
        (OSError("Full."), px.StorageError, "Full. (This happened on rank 2.)"),
        (KeyError(7), px.PeerError, "Rank 2 failed to work. Its error is KeyError: 7"),
    ],
)
def test_one_ranks_failure_is_everyones_and_the_channel_goes_on(error, elsewhere, message):
    def work(peers):
        if peers.rank == 2:
            raise error

    everyone = make_peers(3)
    found = on_all(lambda peers: peers.together("work", lambda: work(peers)), everyone)
    assert found[2] is error
    assert [(type(x), str(x)) for x in found[:2]] == [(elsewhere, message)] * 2
    assert on_all(lambda peers: peers.lead("go on", lambda: 5, int), everyone) == [5] * 3


def test_ranks_that_make_different_calls_are_told_so():
    found = on_all(lambda peers: peers.together(["save", "restore"][peers.rank]), make_peers(2))
    assert all("Rank 0 came to save, but rank 1 to restore" in str(error) for error in found)


def test_ranks_with_different_settings_are_refused():
    found = on_all(lambda p: join(p, "a", f"tolerate={p.rank}", linked=False), make_peers(2))
    assert all("tolerate=0, but rank 1 one with tolerate=1" in str(error) for error in found)
