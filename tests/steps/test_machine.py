"""The step machine alone, with no model and no tensor."""

import contextlib
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

import opwatch
from opwatch.steps.machine import TRANSITIONS, Decision, LoopEvent, Machine, Outcome, State


@dataclass(eq=False)
class FakePass:
    before: object
    dropped: bool = False


class Listener:
    def __init__(self, fails=lambda: False):
        self.words, self.over, self.fails = [], [], fails

    def say(self, word):
        self.words.append(word)
        if self.fails():
            raise KeyError(word)

    def step_began(self, record, split):
        self.say(f"{'again' if record.replaying else 'begin'}:{record.index}")

    def step_over(self, record, split):
        self.over.append(record)
        self.say(f"{record.outcome.name.lower()}:{record.index}")

    def between_steps(self):
        pass

    def replay_missed(self):
        self.say("missed")


SUBJECTS = {
    LoopEvent.BATCH_CAME: "batch",
    LoopEvent.BATCH_REPEATED: "batch",
    LoopEvent.UPDATE_BEGAN: "optimizer",
    LoopEvent.UPDATE_ENDED: Outcome.APPLIED,
}


def after(*names):
    listener = Listener()
    machine = Machine(0, lambda before: FakePass(None), listener)
    for name in names:
        machine.send(LoopEvent[name], SUBJECTS.get(LoopEvent[name]))
    return machine, listener


FORWARD = ["BATCH_CAME", "FORWARD_BEGAN"]
READY = [*FORWARD, "BACKWARD_BEGAN", "BACKWARD_ENDED"]
UPDATED = [*READY, "UPDATE_BEGAN", "UPDATE_ENDED"]
WAY_TO = {
    State.IDLE: [],
    State.FORWARD: FORWARD,
    State.BACKWARD: [*FORWARD, "BACKWARD_BEGAN"],
    State.READY: READY,
    State.UPDATING: [*READY, "UPDATE_BEGAN"],
    State.UPDATING_IN_BACKWARD: [*FORWARD, "BACKWARD_BEGAN", "UPDATE_BEGAN"],
    State.UPDATED: UPDATED,
    State.ABANDONED: [*READY, "UPDATE_BEGAN", "PLUGIN_RAISED"],
    State.REWOUND: [*READY, "STEP_REWOUND"],
}
# State, event -> next state, what the observer hears, and the open step's batches, passes, updates.
EXPECTED = """
IDLE BATCH_CAME FORWARD begin:0 100
IDLE FORWARD_BEGAN FORWARD begin:0 000
IDLE BACKWARD_BEGAN BACKWARD begin:0 010
IDLE UPDATE_BEGAN UPDATING begin:0 000
FORWARD BATCH_CAME FORWARD - 200
FORWARD BATCH_REPEATED FORWARD - 200
FORWARD BATCH_LEFT FORWARD - 000
FORWARD FORWARD_BEGAN FORWARD - 100
FORWARD BACKWARD_BEGAN BACKWARD - 110
FORWARD GRADIENTS_CLEARED FORWARD - 100
FORWARD UPDATE_BEGAN UPDATING - 100
FORWARD STEP_ENDED IDLE no_update:0 -
FORWARD STEP_DROPPED IDLE dropped:0 -
FORWARD STEP_SPLIT FORWARD no_update:0,begin:1 100
FORWARD STEP_REWOUND REWOUND replayed:0 -
BACKWARD BACKWARD_ENDED READY - 110
BACKWARD BACKWARD_FAILED FORWARD - 100
BACKWARD UPDATE_BEGAN UPDATING_IN_BACKWARD - 110
READY BATCH_CAME FORWARD - 210
READY FORWARD_BEGAN FORWARD - 110
READY BACKWARD_BEGAN BACKWARD - 120
READY GRADIENTS_CLEARED FORWARD - 110
READY UPDATE_BEGAN UPDATING - 110
READY STEP_ENDED IDLE no_update:0 -
READY STEP_DROPPED IDLE dropped:0 -
READY STEP_SPLIT READY no_update:0,begin:1 110
READY STEP_REWOUND REWOUND replayed:0 -
UPDATING UPDATE_ENDED UPDATED - 111
UPDATING UPDATE_DEFERRED READY - 110
UPDATING UPDATE_FAILED READY - 110
UPDATING PLUGIN_RAISED ABANDONED - 110
UPDATING_IN_BACKWARD UPDATE_ENDED BACKWARD - 111
UPDATING_IN_BACKWARD UPDATE_DEFERRED BACKWARD - 110
UPDATING_IN_BACKWARD UPDATE_FAILED BACKWARD - 110
UPDATING_IN_BACKWARD PLUGIN_RAISED ABANDONED - 110
UPDATED BATCH_CAME FORWARD - 211
UPDATED FORWARD_BEGAN FORWARD - 111
UPDATED BACKWARD_BEGAN BACKWARD - 121
UPDATED UPDATE_BEGAN UPDATING - 111
UPDATED STEP_ENDED IDLE applied:0 -
UPDATED STEP_DROPPED IDLE dropped:0 -
UPDATED STEP_SPLIT IDLE applied:0 -
UPDATED STEP_REWOUND REWOUND replayed:0 -
ABANDONED BATCH_CAME FORWARD raised:0,begin:1 100
ABANDONED FORWARD_BEGAN FORWARD raised:0,begin:1 000
ABANDONED BACKWARD_BEGAN BACKWARD raised:0,begin:1 010
ABANDONED UPDATE_BEGAN UPDATING raised:0,begin:1 000
ABANDONED STEP_ENDED IDLE raised:0 -
ABANDONED STEP_DROPPED IDLE raised:0 -
REWOUND BATCH_REPEATED FORWARD again:0 100
REWOUND BATCH_CAME FORWARD missed,begin:0 100
REWOUND FORWARD_BEGAN FORWARD missed,begin:0 000
REWOUND BACKWARD_BEGAN BACKWARD missed,begin:0 010
REWOUND UPDATE_BEGAN UPDATING missed,begin:0 000
"""
ROWS = [line.split() for line in EXPECTED.strip().splitlines()]


@pytest.mark.parametrize(("state", "event", "then", "heard", "counts"), ROWS)
def test_a_transition(state, event, then, heard, counts):
    machine, listener = after(*WAY_TO[State[state]])
    assert machine.state is State[state]
    listener.words.clear()
    machine.send(LoopEvent[event], SUBJECTS.get(LoopEvent[event]))
    step = machine.step
    found = "-" if step is None else f"{len(step.batches)}{len(step.passes)}{len(step.updated)}"
    assert (machine.state.name, ",".join(listener.words) or "-", found) == (then, heard, counts)


def test_every_transition_has_a_row_and_any_other_pair_is_an_error():
    assert {(State[state], LoopEvent[event]) for state, event, *_ in ROWS} == set(TRANSITIONS)
    for state, event in {(s, e) for s in State for e in LoopEvent} - set(TRANSITIONS):
        machine, _ = after(*WAY_TO[state])
        with pytest.raises(opwatch.OpwatchError, match=f"{event.value}.*{state.value}"):
            machine.send(event)
        assert machine.state is state


def test_clearing_drops_only_the_passes_since_the_last_update():
    machine, _ = after(*UPDATED, "BACKWARD_BEGAN", "BACKWARD_ENDED", "GRADIENTS_CLEARED")
    assert [each.dropped for each in machine.step.passes] == [False, True]


def test_a_split_gives_the_later_passes_and_the_one_in_progress_to_the_next_step():
    machine, listener = after(*UPDATED, "BACKWARD_BEGAN", "BACKWARD_ENDED", "FORWARD_BEGAN")
    (first, second), in_progress = machine.step.passes, machine.current
    machine.send(LoopEvent.STEP_SPLIT)
    assert (listener.over[0].passes, machine.step.passes) == ([first], [second])
    assert machine.current is in_progress


def test_the_highest_request_counts_and_none_after_the_end():
    machine, _ = after(*READY)
    step = machine.step
    assert machine.request(step, Decision.REPLAY) and machine.request(step, Decision.SKIP)
    assert step.decision is Decision.REPLAY
    machine.send(LoopEvent.STEP_REWOUND)
    assert not machine.request(step, Decision.RAISE) and step.decision is Decision.REPLAY


def test_skips_are_counted_until_an_update_is_applied():
    machine, counts = after()[0], []
    for outcome in "SKIPPED", "OVERFLOWED", "SKIPPED", "APPLIED", "SKIPPED":
        machine.send(LoopEvent.UPDATE_BEGAN, "optimizer")
        machine.send(LoopEvent.UPDATE_ENDED, Outcome[outcome])
        machine.send(LoopEvent.STEP_ENDED)
        counts.append(machine.skips_in_a_row)
    assert counts == [1, 1, 2, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_random_events_and_failing_observers_keep_steps_whole(seed):
    rng = random.Random(seed)
    listener = Listener(fails=lambda: rng.random() < 0.05)
    machine, seen = Machine(7, lambda before: FakePass(None), listener), set()
    for _ in range(3000):
        event = rng.choice([event for state, event in TRANSITIONS if state is machine.state])
        if event is LoopEvent.BATCH_LEFT and not machine.step.batches:
            continue
        if machine.step is not None and rng.random() < 0.05:
            machine.request(machine.step, Decision.SKIP)
        outcome = rng.choice([Outcome.APPLIED, Outcome.SKIPPED, Outcome.OVERFLOWED])
        with contextlib.suppress(KeyError):
            machine.send(event, outcome if event is LoopEvent.UPDATE_ENDED else object())
        seen.add(machine.state)
        step = machine.step
        assert (step is None) == (machine.state in (State.IDLE, State.REWOUND))
        assert machine.index == 7 + machine.steps_ended
        if step is not None:
            updating = machine.state in (State.UPDATING, State.UPDATING_IN_BACKWARD)
            assert (step.updating is not None) == updating
            assert step.index == machine.index and not step.over
            assert step.passes_applied <= step.passes_updated <= len(step.passes)
    assert seen == set(State)
    ended = [step for step in listener.over if step.outcome is not Outcome.REPLAYED]
    assert [step.index for step in ended] == list(range(7, machine.index))
    passes = [each for step in listener.over for each in step.passes]
    assert len(passes) == len(set(passes))
    boundaries = [word.startswith(("begin", "again")) for word in listener.words if ":" in word]
    assert boundaries == [at % 2 == 0 for at in range(len(boundaries))]


def test_it_imports_no_torch():
    script = "import sys, opwatch.steps.machine; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", script]) == 0
