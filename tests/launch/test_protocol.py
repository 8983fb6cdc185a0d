"""The keepers' decisions, as transcripts and in seeded simulations."""

import itertools
import random

import pytest
from launch.simulation import Job

from perturbax.launch import _rules
from perturbax.launch._messages import Done, Roll, Rolls


def story(job):
    return "\n".join(["", *job.transcript, ""])


def test_a_spare_takes_over_and_then_the_job_shrinks_and_grows():
    job = Job(5, (4, 3)).run(10)
    job.kill(1)
    job.run(10).kill(0)
    # Found in 1 s, it waits 16: a quarter of 8 s is two starts, and its host has failed once.
    job.run(10).start(0)
    assert (
        story(job.run(30))
        == """
0 s: Start 0 seats [0, 1, 2, 3]. Failures: 0.
10 s: Start 1 seats [0, 4, 2, 3]. Failures: 1.
20 s: Start 2 seats [3, 4, 2]. Failures: 2.
47 s: The job stopped in order to grow from 3 to 4 ranks.
47 s: Start 3 seats [3, 4, 2, 0]. Failures: 2.
"""
    )


def test_a_process_that_keeps_coming_and_going_causes_no_growth():
    job = Job(4, (4, 3)).run(5)
    for _ in range(10):
        job.kill(3)
        job.run(1).start(3)
        job.run(6)
    assert len(job.transcript) == 2
    assert job.run(30).training() == [[0, 1, 2, 3]]


def test_without_sizes_all_wait_for_the_replacement():
    job = Job(3).run(5)
    job.kill(0, 2)
    job.run(95).start(2, 0)
    assert job.run(2).training() == [[0, 1, 2]]
    assert len(job.transcript) == 2


def test_only_the_majority_goes_on_and_the_rest_come_back_as_spares():
    job = Job(5, (2,)).run(10)
    job.split(0, 1)
    job.run(30).split()
    job.run(10).kill(2, 3)  # Three of five are left only if 0 and 1 are members again.
    assert (
        story(job.run(10))
        == """
0 s: Start 0 seats [0, 1]. Failures: 0.
27 s: Start 1 seats [2, 3]. Failures: 1.
52 s: Start 2 seats [1, 4]. Failures: 2.
"""
    )


def test_neither_half_goes_on_until_they_meet_again():
    job = Job(4, (4, 2)).run(5)
    job.split(2, 3)
    assert job.run(60).training() == []
    assert "a majority of the last members" in job.processes[3].protocol.awaited
    job.split()
    assert job.run(10).training() == [[0, 1, 2, 3]]


def test_the_majority_is_of_those_that_were_left():
    job = Job(7, (2,)).run(5)
    for number in 6, 5, 4, 3, 0:
        job.kill(number)
        job.run(5)
    assert job.training() == [[2, 1]]


def test_replacements_do_not_vote_for_the_dead_unless_all_are_present():
    job = Job(5, (2,)).run(5)
    job.split(3, 4)
    job.kill(1, 2)
    job.start(1, 2)
    assert job.run(60).training() == []
    job.split()
    assert len(job.run(10).training()) == 1


def test_the_first_start_does_without_the_late_after_a_while():
    job = Job(5, (4, 2), founding_seconds=60, late=[1, 3]).run(70)
    assert job.transcript == ["60 s: Start 0 seats [0, 2]. Failures: 0."]
    assert Job(5, (2,), founding_seconds=60, late=[1, 3, 4]).run(70).transcript == []


def test_a_host_that_fails_twice_or_has_a_bad_replica_loses_its_seat():
    job = Job(5, (3,)).run(10)
    job.crash(1)
    job.run(10).crash(1)
    job.run(10).processes[0].bad_hosts = ("h2",)
    job.crash(0)
    job.run(10).kill(3)  # With no other spare, the least suspect comes back.
    assert (
        story(job.run(10))
        == """
0 s: Start 0 seats [0, 1, 2]. Failures: 0.
10 s: Start 1 seats [0, 1, 2]. Failures: 1.
20 s: Start 2 seats [0, 3, 2]. Failures: 2.
30 s: Start 3 seats [0, 3, 4]. Failures: 3.
40 s: Start 4 seats [0, 1, 4]. Failures: 4.
"""
    )


def test_a_script_that_exits_with_0_when_told_to_stop_has_not_finished():
    job = Job(3, (3, 2), founding_seconds=1, late=[2]).run(5)
    job.start(2)
    while "in order to grow" not in job.transcript[-1]:
        job.run(0.02)
    for number in 0, 1:
        job.processes[number].advance(Done())
    assert job.run(1).training() == [[0, 1, 2]]


def test_a_roll_that_may_have_been_adopted_needs_its_majority_too():
    """The hub, 0, has died. It may have told 1 that the roll of 0, 1 and 2 is in force."""
    old, new = Roll.of(1, range(5), 5), Roll.of(2, range(3), 5)
    others = dict.fromkeys([2, 3, 4], 1)
    assert _rules.has_quorum(Rolls(old), others, 5, may_found=False)
    assert not _rules.has_quorum(Rolls(old, (new,)), others, 5, may_found=False)
    assert _rules.has_quorum(Rolls(old, (new,)), others | {1: 1}, 5, may_found=False)


@pytest.mark.parametrize("seed", range(20))
def test_survivors_keep_their_ranks_and_at_most_one_yields_to_a_spare(seed):
    rng = random.Random(seed)
    everyone = [_rules.Candidate(n, f"h{n}", n if n < 6 else None) for n in range(9)]
    alive = rng.sample(everyone, rng.randint(6, 9))
    strikes = {x.host: rng.randrange(4) for x in everyone}
    seats = _rules.choose_seats(alive, 6, 6, strikes)
    assert len(set(seats)) == 6 and set(seats) <= {x.number for x in alive}
    survivors = [x for x in alive if x.rank is not None]
    unseated = [x for x in survivors if seats[x.rank] != x.number]
    assert len(unseated) <= (1 if len(survivors) == 6 else 0)
    assert all(strikes[x.host] >= 2 for x in unseated)


def shake(seed):
    """Accidents, often so close together that they strike in the middle of a vote."""
    rng = random.Random(seed)
    count = rng.randint(3, 7)
    sizes = tuple(sorted(rng.sample(range(1, count + 1), 2), reverse=True))
    job = Job(count, sizes, seed=seed, most_delay=rng.choice([0.02, 0.3])).run(4)
    for _ in range(14):
        alive, dead = list(job.processes), sorted(set(range(count)) - set(job.processes))
        match rng.choice(["kill", "silence", "crash", "replace", "replace", "split", "heal"]):
            case "kill" | "silence" as how if alive:
                job.kill(rng.choice(alive), silently=how == "silence")
            case "crash" if alive:
                job.crash(rng.choice(alive))
            case "replace":
                job.start(*rng.sample(dead, rng.randint(0, len(dead))))
            case "split":
                job.split(*rng.sample(range(count), rng.randint(1, count - 1)))
            case "heal":
                job.split()
        job.run(rng.choice([0.1, 0.4, 1, 3, 14, 20]) * rng.uniform(0.7, 1.3))
    job.split()
    job.start(*sorted(set(range(count)) - set(job.processes)))
    return job


@pytest.mark.parametrize("seed", range(40))
def test_there_are_never_two_jobs_and_in_the_end_one_of_the_largest_size(seed):
    job = shake(seed).run(15)
    while [len(ranks) for ranks in job.training()] != [max(job.sizes)]:
        assert job.run(5).now < 1000, story(job)
    assert not any(process.protocol.is_duplicate for process in job.processes.values())


def test_the_simulation_finds_two_jobs_without_the_majority_rule(monkeypatch):
    monkeypatch.setattr(_rules, "has_quorum", lambda *_, **__: True)
    with pytest.raises(AssertionError, match="two jobs"):
        for seed in range(40):
            shake(seed)


def test_a_seed_replays_exactly():
    assert shake(3).transcript == shake(3).transcript != shake(4).transcript


def test_4096_keepers_lose_their_hub_and_a_rack_for_a_few_messages_each():
    job = Job(4096, (4032,)).run(1)
    before = job.num_messages
    job.kill(*range(32))
    (seats,) = job.run(3).training()
    assert seats == list(itertools.chain(range(4032, 4064), range(32, 4032)))
    assert job.num_messages - before < 16 * 4096  # Six for the start, and two for each second.


def test_both_sides_name_sizes_that_differ_even_after_the_hub_is_gone():
    job = Job(2, (2,), late=[1])
    job.sizes = (2, 1)
    job.start(1)
    awaited = job.run(5).processes[0].protocol.awaited
    assert awaited.endswith("(process 1 has 2 processes and `sizes=(2, 1)`)")
    job.kill(0)
    assert job.run(5).processes[1].protocol.awaited.endswith("has 2 processes and `sizes=(2,)`")
