"""What two ranks do about each event. Lines with ">" are given, and the others are what follows.

An event reaches both ranks, unless it says "on" which. Meetings and captures succeed as soon as
both have come, and the verdict is shown. Writes go on until a line ends them.
"""

import textwrap

from perturbax.errors import InputError, StorageError
from perturbax.formats import Name
from perturbax.schedule import (
    Call,
    Captured,
    Chain,
    Failed,
    Finished,
    Mark,
    Meet,
    Noticed,
    Plan,
    Refused,
    Reply,
    Restored,
    Rules,
    Run,
    Summon,
    Summoned,
    Take,
    advance,
    decide,
)

EPOCH = "000002-00000000"


class Ranks:
    def __init__(self, intervals):
        self._runs = [Run(rules=Rules(intervals=intervals, is_leader=not n)) for n in range(2)]
        self._waiting, self._heard = {}, [[], []]
        self._step, self._refuses = -1, False

    def follow(self, line):
        """The lines that follow from one that is given."""
        command, _, rank = line.partition(" on ")
        event = self._parse(*command.split())
        for n in [int(rank)] if rank else range(2):
            self._post(n, event)
        while len(self._waiting) == 2:
            event = self._answer(self._waiting.pop(0), self._waiting.pop(1))
            for n in range(2):
                self._post(n, event)
        (first, second), self._heard = self._heard, [[], []]
        if first == second:
            return first
        return [f"rank {n}: {x}" for n, heard in enumerate([first, second]) for x in heard]

    def _parse(self, verb, subject="-1", *words):
        if verb in ("save", "end", "wait", "object"):
            previous, self._refuses = self._step if verb == "save" else -1, "NaN" in words
            self._step = int(subject) if verb == "save" else self._step
            flags = {"force": "forced" in words, "has_state": "donated" not in words}
            return Call(kind=verb, step=int(subject), previous=previous, is_clean=True, **flags)
        if verb == "restored":  # From a full checkpoint. The run had got to the last word.
            step, name = int(subject), Name("000001-00000000", 1, "full", int(subject))
            chain = Chain(name, name, is_restored=True) if "patch" in words else None
            return Restored(step=step, reached=int(words[-1]), full=Mark(step, 0.0), chain=chain)
        return {
            "finished": Finished(subject, payload="bytes", most_waiting=8),
            "failed": Failed(subject, StorageError("The disk is full.")),
            "SIGTERM": Noticed(),
            "summoned": Summoned(),
        }[verb]

    def _answer(self, first, second):
        if isinstance(first, Meet):
            return decide(first.run, [first.status, second.status], 0.0)
        if self._refuses and not first.reused:
            return Refused(InputError("The state holds NaN."))
        return Captured(epoch=EPOCH, payload="capture")

    def _post(self, n, event):
        self._runs[n], jobs = advance(self._runs[n], event, 0.0)
        for job in jobs:
            if isinstance(job, Meet | Take):
                self._waiting[n] = job
            if not isinstance(job, Meet):
                self._heard[n].append(describe(job))


def describe(job):
    if isinstance(job, Summon):
        return "summon"
    if isinstance(job, Take):
        return f"{'reuse' if job.reused else 'capture'} {job.plan.step}"
    if isinstance(job, Reply):
        if job.error:
            return f"raise {str(job.error).partition('.')[0]}"
        return "return, and stop" if job.should_stop else "return"
    text, plan = f"{job.kind} {job.name.step}", job.verdict
    if isinstance(plan, Plan) and job.kind in ("full", "patch"):
        text += f" ({plan.reason})" if plan.reason else f" on {plan.parent.step}"
        text += f", after {plan.follows}" if plan.follows < plan.step - 1 else ""
    return text + "".join(f", sparing {root.step}" for root in job.spared)


def check(intervals, transcript):
    ranks, lines = Ranks(intervals), []
    expected = textwrap.dedent(transcript).strip().splitlines()
    for line in expected:
        if line.startswith("> "):
            lines += [line, *ranks.follow(line[2:])]
    assert "\n".join(lines) == "\n".join(expected)


FIRST_CHAIN = """
        > save 0
        capture 0
        return
        full 0 (interval)
        rebase 0
        > finished encode
        > finished full
        clean 0, sparing 0
        > finished full"""


def test_patches_overtake_a_full_checkpoint_and_move_to_it_once_any_rank_hears_of_its_commit():
    check(
        {"full": 4, "patch": 1},
        FIRST_CHAIN
        + """
        > save 4
        capture 4
        return
        full 4 (interval)
        > save 5
        capture 5
        return
        encode 5
        > finished encode
        patch 5 on 0
        > finished patch
        > finished full on 1
        rank 1: clean 4, sparing 4
        rank 1: rebase 4
        > save 6
        rank 0: rebase 4
        > finished encode
        capture 6
        return
        encode 6
        > finished encode
        rank 1: patch 6 on 4
        > finished full on 0
        rank 0: clean 4, sparing 4
        rank 0: patch 6 on 4
        """,
    )


def test_a_failure_that_one_rank_has_heard_of_is_raised_by_all_and_the_save_is_tried_again():
    check(
        {"full": 10},
        """
        > save 10
        capture 10
        return
        full 10 (interval)
        > failed full on 1
        rank 1: summon
        > summoned
        > save 12
        rank 1: raise The disk is full
        > failed full on 0
        rank 0: raise The disk is full
        > save 13
        capture 13
        return
        full 13 (interval)
        """,
    )


def test_no_patch_is_written_on_one_that_failed():
    check(
        {"full": 100, "patch": 1},
        FIRST_CHAIN
        + """
        > save 1
        capture 1
        return
        encode 1
        > finished encode
        patch 1 on 0
        > save 2
        > failed patch
        capture 2
        return
        summon
        > summoned
        > save 3
        raise The disk is full
        > save 4
        capture 4
        return
        full 4 (other)
        rebase 4
        """,
    )


def test_a_notice_on_one_rank_stops_all_once_the_step_is_committed():
    check(
        {"full": 100, "patch": 50},
        FIRST_CHAIN
        + """
        > SIGTERM on 1
        rank 1: summon
        > summoned
        > save 7
        capture 7
        full 7 (other)
        > finished full
        clean 7, sparing 7
        rebase 7
        > finished encode
        > finished full
        return, and stop
        """,
    )


def test_a_notice_at_a_checkpoint_that_fails_raises_and_does_not_stop_the_job_unsaved():
    check(
        {"full": 100},
        """
        > save 7
        capture 7
        return
        full 7 (automatic)
        > SIGTERM on 0
        rank 0: summon
        > summoned
        > save 7 on 0
        > failed full on 0
        > save 7 on 1
        rank 0: raise The disk is full
        > failed full on 1
        rank 1: raise The disk is full
        > save 8
        capture 8
        full 8 (automatic)
        """,
    )


def test_a_job_whose_last_state_is_refused_ends_with_its_newest_capture():
    check(
        {"full": 100, "patch": 1},
        FIRST_CHAIN
        + """
        > save 1
        capture 1
        return
        encode 1
        > end 2 NaN
        > finished encode
        patch 1 on 0
        > finished patch
        capture 2
        reuse 1
        full 1 (other)
        > finished full
        clean 1
        > finished full
        return
        """,
    )


def test_a_rollback_sets_later_steps_aside_even_if_its_first_write_fails():
    check(
        {"full": 100},
        """
        > restored 10 of 50
        > save 11
        capture 11
        return
        full 11 (other)
        > save 30 forced
        > failed full
        capture 30
        return
        full 30 (forced), after 10
        summon
        """,
    )


def test_a_failure_to_save_the_restored_step_again_does_not_set_it_aside():
    check(
        {"full": 100},
        """
        > restored 10 of 10
        > save 10
        capture 10
        return
        full 10 (other)
        > failed full
        summon
        > summoned
        > save 11
        raise The disk is full
        > save 15
        capture 15
        return
        full 15 (other), after 10
        """,
    )


def test_the_first_save_after_a_restart_is_a_patch_on_the_restored_chain():
    check(
        {"full": 100, "patch": 5},
        """
        > restored 10 with a patch chain of 10
        > save 11
        capture 11
        return
        resume 10
        > finished encode
        encode 11
        > finished encode
        patch 11 on 10
        > finished patch
        clean 11, sparing 10
        """,
    )


def test_a_save_that_one_rank_forces_alone_is_refused_on_both():
    check(
        {"full": 100},
        """
        > save 5 forced on 0
        > object 5 on 1
        raise Rank 0 is saving step 5, in full, but rank 1 passed step 5 with nothing to save
        """,
    )
