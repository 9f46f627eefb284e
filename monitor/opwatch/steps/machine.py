"""The states of a training step, and the table of what moves it between them.

A driver says what the loop did, as a `LoopEvent`. `TRANSITIONS` gives the next `State` and what
changes in the step's `Record`. The machine makes no guess: a step ends when a driver says so.
It knows nothing of PyTorch, so batches, passes and optimizers are only objects to keep.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from opwatch.errors import OpwatchError

KEPT_WITHOUT_BACKWARD = 8


class State(Enum):
    IDLE = "idle"
    FORWARD = "forward"
    BACKWARD = "backward"
    READY = "gradients ready"
    UPDATING = "updating"
    UPDATING_IN_BACKWARD = "updating in backward"
    UPDATED = "updated"  # another optimizer may follow
    ABANDONED = "abandoned"  # a plugin has raised; the step ends if the loop goes on
    REWOUND = "rewound"  # the loop is about to get the last step's batches again


class LoopEvent(Enum):
    BATCH_CAME = "batch came"
    BATCH_REPEATED = "batch repeated"
    BATCH_LEFT = "batch left without backward"
    FORWARD_BEGAN = "forward began"
    BACKWARD_BEGAN = "backward began"
    BACKWARD_ENDED = "backward ended"
    BACKWARD_FAILED = "backward failed"
    GRADIENTS_CLEARED = "gradients cleared"
    UPDATE_BEGAN = "update began"
    UPDATE_DEFERRED = "update deferred"  # to another call of its closure, or to the loop's code
    UPDATE_ENDED = "update ended"
    UPDATE_FAILED = "update failed"
    PLUGIN_RAISED = "plugin raised"
    STEP_ENDED = "step ended"
    STEP_DROPPED = "step dropped"
    STEP_SPLIT = "step split"  # it ended with its last update, and later work is the next one's
    STEP_REWOUND = "step rewound"


class Decision(IntEnum):
    """What becomes of a step's remaining updates. Of several requests, the highest counts."""

    APPLY = 0
    SKIP = 1
    REPLAY = 2
    RAISE = 3


class Outcome(IntEnum):
    """What became of an update. A step has the highest outcome of its updates."""

    NO_UPDATE = 0  # the run has no optimizer
    APPLIED = 1
    OVERFLOWED = 2  # GradScaler withheld it
    DROPPED = 3  # the loop never made it
    SKIPPED = 4
    REPLAYED = 5
    RAISED = 6
    PENDING = 7  # the device has applied or withheld it, and the host has yet to look


WITHHELD_AS = {
    Decision.SKIP: Outcome.SKIPPED,
    Decision.REPLAY: Outcome.REPLAYED,
    Decision.RAISE: Outcome.RAISED,
}


class PassLike(Protocol):
    dropped: bool


B = TypeVar("B")
P = TypeVar("P", bound=PassLike)


@dataclass(eq=False)
class Record(Generic[B, P]):
    """One step. Anyone may read it, and only the machine writes it."""

    index: int
    replaying: bool
    batches: list[B] = field(default_factory=list)
    #: Those whose backward has begun and has not failed.
    passes: list[P] = field(default_factory=list)
    without_backward: deque[P] = field(default_factory=lambda: deque(maxlen=KEPT_WITHOUT_BACKWARD))
    #: The optimizer that is stepping now, and those that have, applied or not.
    updating: Any = None
    updated: list[Any] = field(default_factory=list)
    #: How many of the passes came before the last update, and before the last applied one.
    passes_updated: int = 0
    passes_applied: int = 0
    weights_changed: bool = False
    updates_in_backward: bool = False
    decision: Decision = Decision.APPLY
    outcome: Outcome = Outcome.NO_UPDATE
    over: bool = False


class Observer(Protocol[B, P]):
    """Is told of a step's boundaries. If it raises, the machine has still crossed the boundary."""

    def step_began(self, record: Record[B, P], split: bool) -> None: ...

    def step_over(self, record: Record[B, P], split: bool) -> None: ...

    def between_steps(self) -> None: ...

    def replay_missed(self) -> None: ...


class Machine(Generic[B, P]):
    """`step` is None exactly when the state is idle or rewound, except inside `step_over`."""

    def __init__(
        self, index: int, new_pass: Callable[[P | None], P], observer: Observer[B, P]
    ) -> None:
        self.state = State.IDLE
        self.step: Record[B, P] | None = None
        #: Of the step in progress, or else of the next one.
        self.index = index
        #: The pass that model calls and ops belong to now.
        self.current = new_pass(None)
        self.steps_ended = 0
        #: The steps that plugins have skipped since an update was last applied.
        self.skips_in_a_row = 0
        self._new_pass, self._observer = new_pass, observer

    @property
    def open_step(self) -> Record[B, P] | None:
        """The step that more work would belong to."""
        return None if self.state is State.ABANDONED else self.step

    @property
    def busy(self) -> bool:
        """Whether a backward or an update is running. What it calls is a part of it."""
        return self.state in (State.BACKWARD, State.UPDATING, State.UPDATING_IN_BACKWARD)

    def send(self, event: LoopEvent, subject: Any = None) -> None:
        """`subject` is the event's batch or optimizer, or the outcome of an update that ended."""
        transition = TRANSITIONS.get((self.state, event))
        if transition is None:
            raise OpwatchError(f"{event.value!r} cannot happen in the state {self.state.value!r}")
        self.state = transition.state
        if transition.action is not None:
            transition.action(self, subject)
        if transition.passes_on:
            self.send(event, subject)

    def request(self, record: Record[B, P], decision: Decision) -> bool:
        """Ask for `decision` on the updates that are still to come. False if the step is over."""
        in_time = not record.over or record.outcome is Outcome.PENDING
        if in_time:
            record.decision = max(record.decision, decision)
        return in_time

    def resolve(self, record: Record[B, P], outcome: Outcome) -> None:
        """The host has learned what became of a step that ended as pending."""
        record.outcome, record.weights_changed = outcome, outcome is Outcome.APPLIED
        self._count_skip(outcome)

    @contextmanager
    def looking_back(self, record: Record[B, P]) -> Iterator[None]:
        """So that what plugins log or ask about is taken to be of that step."""
        index, self.index = self.index, record.index
        try:
            yield
        finally:
            self.index = index

    def renumber(self, index: int) -> None:
        self.index = index
        if self.step is not None:
            self.step.index = index

    def swap_pass(self, other: P) -> P:
        """For an evaluation or a rerun, which must swap the returned pass back."""
        interrupted, self.current = self.current, other
        return interrupted

    # The actions of the table

    @property
    def _open(self) -> Record[B, P]:
        assert self.step is not None
        return self.step

    def _begin(self, _: Any) -> None:
        self.step = Record(self.index, replaying=False)
        self._observer.step_began(self.step, split=False)

    def _begin_again(self, _: Any) -> None:
        self.step = Record(self.index, replaying=True)
        self._observer.step_began(self.step, split=False)

    def _miss_replay(self, _: Any) -> None:
        self._observer.replay_missed()

    def _add_batch(self, batch: B) -> None:
        self._open.batches.append(batch)

    def _leave_batch(self, _: Any) -> None:
        self._open.batches.pop()
        self._open.without_backward.append(self.current)
        self._next_pass()

    def _add_pass(self, _: Any) -> None:
        self._open.passes.append(self.current)

    def _next_pass(self, _: Any = None) -> None:
        self.current = self._new_pass(self.current)

    def _fail_pass(self, _: Any) -> None:
        """Its forward may have changed buffers, so it is not forgotten."""
        step = self._open
        if len(step.passes) > step.passes_updated:  # else updates inside it have used it
            step.without_backward.append(step.passes.pop())
        self._next_pass()

    def _drop_passes(self, _: Any) -> None:
        for each in self._open.passes[self._open.passes_updated :]:
            each.dropped = True

    def _begin_update(self, optimizer: Any) -> None:
        self._open.updating = optimizer

    def _begin_update_in_backward(self, optimizer: Any) -> None:
        self._open.updating, self._open.updates_in_backward = optimizer, True

    def _leave_update(self, _: Any) -> None:
        self._open.updating = None

    def _end_update(self, outcome: Outcome) -> None:
        step = self._open
        step.updated.append(step.updating)
        step.updating, step.passes_updated = None, len(step.passes)
        step.outcome = max(step.outcome, outcome)
        if outcome is Outcome.APPLIED:
            step.weights_changed, step.passes_applied = True, len(step.passes)

    def _abandon(self, _: Any) -> None:
        step = self._open
        step.updating, step.decision, step.outcome = None, Decision.RAISE, Outcome.RAISED

    def _end(self, _: Any) -> None:
        self._close(split=False)

    def _drop(self, _: Any) -> None:
        self._open.outcome = max(self._open.outcome, Outcome.DROPPED)
        self._close(split=False)

    def _rewind(self, _: Any) -> None:
        self._open.outcome = Outcome.REPLAYED
        self._close(split=False)

    def _split(self, _: Any) -> None:
        old, state, self.state = self._open, self.state, State.IDLE
        old.passes, later = old.passes[: old.passes_updated], old.passes[old.passes_updated :]
        in_progress = self.swap_pass(self._new_pass(self.current))
        self._close(split=True)
        self.state, self.current = state, in_progress
        self.step = Record(self.index, replaying=False, batches=old.batches[-1:], passes=later)
        self._observer.step_began(self.step, split=True)

    def _close(self, split: bool) -> None:
        step = self._open
        step.over = True
        if step.decision is Decision.SKIP and not step.weights_changed:
            step.outcome = max(step.outcome, Outcome.SKIPPED)
        try:
            self._observer.step_over(step, split)
        finally:
            self.step = None
            self._next_pass()
            if self.state is not State.REWOUND:
                self.index += 1
                self.steps_ended += 1
            self._count_skip(step.outcome)
            self._observer.between_steps()

    def _count_skip(self, outcome: Outcome) -> None:
        if outcome is Outcome.SKIPPED:
            self.skips_in_a_row += 1
        elif outcome <= Outcome.APPLIED:
            self.skips_in_a_row = 0


class Transition(NamedTuple):
    state: State
    action: Callable[[Machine[Any, Any], Any], None] | None = None
    #: The event then happens again, in the new state.
    passes_on: bool = False


WORK = (
    LoopEvent.BATCH_CAME,
    LoopEvent.FORWARD_BEGAN,
    LoopEvent.BACKWARD_BEGAN,
    LoopEvent.UPDATE_BEGAN,
)
_OPEN = (State.FORWARD, State.READY, State.UPDATED)
_ROWS: list[tuple[tuple[State, ...], tuple[LoopEvent, ...], Transition]] = [
    # Any work begins a step.
    ((State.IDLE,), WORK, Transition(State.FORWARD, Machine._begin, passes_on=True)),
    (_OPEN, (LoopEvent.BATCH_CAME,), Transition(State.FORWARD, Machine._add_batch)),
    (_OPEN, (LoopEvent.FORWARD_BEGAN,), Transition(State.FORWARD)),
    ((State.FORWARD,), (LoopEvent.BATCH_LEFT,), Transition(State.FORWARD, Machine._leave_batch)),
    # Backward
    (_OPEN, (LoopEvent.BACKWARD_BEGAN,), Transition(State.BACKWARD, Machine._add_pass)),
    ((State.BACKWARD,), (LoopEvent.BACKWARD_ENDED,), Transition(State.READY, Machine._next_pass)),
    (
        (State.BACKWARD,),
        (LoopEvent.BACKWARD_FAILED,),
        Transition(State.FORWARD, Machine._fail_pass),
    ),
    (
        (State.FORWARD, State.READY),
        (LoopEvent.GRADIENTS_CLEARED,),
        Transition(State.FORWARD, Machine._drop_passes),
    ),
    # Updates
    (_OPEN, (LoopEvent.UPDATE_BEGAN,), Transition(State.UPDATING, Machine._begin_update)),
    ((State.UPDATING,), (LoopEvent.UPDATE_ENDED,), Transition(State.UPDATED, Machine._end_update)),
    (
        (State.UPDATING,),
        (LoopEvent.UPDATE_DEFERRED, LoopEvent.UPDATE_FAILED),
        Transition(State.READY, Machine._leave_update),
    ),
    (
        (State.BACKWARD,),
        (LoopEvent.UPDATE_BEGAN,),
        Transition(State.UPDATING_IN_BACKWARD, Machine._begin_update_in_backward),
    ),
    (
        (State.UPDATING_IN_BACKWARD,),
        (LoopEvent.UPDATE_ENDED,),
        Transition(State.BACKWARD, Machine._end_update),
    ),
    (
        (State.UPDATING_IN_BACKWARD,),
        (LoopEvent.UPDATE_DEFERRED, LoopEvent.UPDATE_FAILED),
        Transition(State.BACKWARD, Machine._leave_update),
    ),
    # A plugin's error
    (
        (State.UPDATING, State.UPDATING_IN_BACKWARD),
        (LoopEvent.PLUGIN_RAISED,),
        Transition(State.ABANDONED, Machine._abandon),
    ),
    ((State.ABANDONED,), WORK, Transition(State.IDLE, Machine._end, passes_on=True)),
    # The end
    ((*_OPEN, State.ABANDONED), (LoopEvent.STEP_ENDED,), Transition(State.IDLE, Machine._end)),
    ((*_OPEN, State.ABANDONED), (LoopEvent.STEP_DROPPED,), Transition(State.IDLE, Machine._drop)),
    ((State.UPDATED,), (LoopEvent.STEP_SPLIT,), Transition(State.IDLE, Machine._end)),
    ((State.FORWARD,), (LoopEvent.STEP_SPLIT,), Transition(State.FORWARD, Machine._split)),
    ((State.READY,), (LoopEvent.STEP_SPLIT,), Transition(State.READY, Machine._split)),
    # Running a step again
    (_OPEN, (LoopEvent.STEP_REWOUND,), Transition(State.REWOUND, Machine._rewind)),
    (
        (State.REWOUND,),
        (LoopEvent.BATCH_REPEATED,),
        Transition(State.FORWARD, Machine._begin_again, passes_on=True),
    ),
    ((State.FORWARD,), (LoopEvent.BATCH_REPEATED,), Transition(State.FORWARD, Machine._add_batch)),
    ((State.REWOUND,), WORK, Transition(State.IDLE, Machine._miss_replay, passes_on=True)),
]
TRANSITIONS = {
    (state, event): transition
    for states, events, transition in _ROWS
    for state in states
    for event in events
}
