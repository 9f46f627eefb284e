"""What plugins are shown of a step, and what they may ask of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from opwatch.batches.batch import Batch
from opwatch.batches.samples import Sample
from opwatch.batches.stream import FetchedBatch
from opwatch.scan.norms import GradientNorms
from opwatch.steps.checks import Decide, Flag
from opwatch.steps.clips import Clip, TotalNorm
from opwatch.steps.machine import Decision, Machine, Outcome, Record
from opwatch.steps.passes import Pass

StepRecord = Record[FetchedBatch, Pass]
StepMachine = Machine[FetchedBatch, Pass]
Without = Mapping[Pass, Sequence[Sample]]

_NOT_APPLIED = (Outcome.OVERFLOWED, Outcome.DROPPED, Outcome.SKIPPED, Outcome.RAISED)


@dataclass
class Rerun:
    """What `with step.rerun()` gives."""

    #: Whether the whole loss was computed again. If not, backward started from zero.
    complete: bool
    #: Whether it began where the loop got its batch, and not only at the model's call.
    from_start: bool = False
    #: The scalar losses, or else the models' scalar outputs, each with its pass.
    outputs: list[tuple[Pass, Tensor]] = field(default_factory=list)
    #: By name, the buffers that the loop's own code has replaced, as the rerun made them.
    buffers: dict[str, Tensor] = field(default_factory=dict)
    #: What cut it short, or None, and the variables of the code that raised.
    error: str | None = None
    suspects: list[Tensor] = field(default_factory=list)
    #: In words, the passes that were left out because their inputs were not kept, or None.
    lacked: str | None = None
    #: Whether the samples that it was to go `without` could be taken out of their losses.
    left_out: bool = True


class Arbiter(Protocol):
    """Acts on what plugins ask of a step."""

    def skip(self, record: StepRecord) -> None: ...

    def check(self, flag: Flag, decide: Decide, withholds: bool) -> None: ...

    def gradient_norms(self) -> GradientNorms: ...

    def total_norm(self) -> TotalNorm | None: ...

    def shown(self, optimizer: Optimizer) -> Optimizer: ...

    def is_captured(self) -> bool: ...

    def was_withheld(self, record: StepRecord) -> bool: ...

    def share(self, text: str) -> list[str]: ...

    def overflowed(self, record: StepRecord) -> bool: ...

    def can_replay(self, record: StepRecord) -> bool: ...

    def replay(self, record: StepRecord, otherwise: Callable[[], None] | None) -> bool: ...


class Reruns(Protocol):
    def why_not(self, record: StepRecord) -> str | None: ...

    def why_inexact(self, record: StepRecord) -> list[str]: ...

    def run(
        self, record: StepRecord, zero_gradient: bool, without: Without | None
    ) -> AbstractContextManager[Rerun]: ...


class Step:
    """One attempted update, applied or skipped. It can hold several batches."""

    def __init__(
        self, record: StepRecord, machine: StepMachine, arbiter: Arbiter, reruns: Reruns
    ) -> None:
        self._record, self._machine = record, machine
        self._arbiter, self._reruns = arbiter, reruns

    @property
    def index(self) -> int:
        """Its number."""
        return self._record.index

    @property
    def replaying(self) -> bool:
        """Whether the loop is running this step for the second time."""
        return self._record.replaying

    @property
    def batches(self) -> list[Batch]:
        """Its batches so far."""
        return [fetched.batch for fetched in self._record.batches]

    @property
    def passes(self) -> list[Pass]:
        """The passes that have had their backward."""
        return self._record.passes

    @property
    def forwards(self) -> list[Pass]:
        """`passes`, the pass in progress and the latest 8 that got no backward, in their order."""
        return forwards_of(self._record, self._machine)

    @property
    def losses(self) -> list[Tensor]:
        """What was given to each `backward()`, as scalars without GradScaler's scale."""
        return [each.unscaled_loss() for each in self.passes if each.loss is not None]

    @property
    def clips(self) -> list[Clip]:
        """A `Clip` for each time that the loop has clipped gradients, outside compiled code."""
        return [clip for each in self.passes for clip in each.clips]

    @property
    def loss_scale(self) -> Tensor | None:
        """GradScaler's scale, if one is in use."""
        scales = (each.loss_scale for each in reversed(self.passes))
        return next((scale for scale in scales if scale is not None), None)

    @property
    def optimizer(self) -> Optimizer | None:
        """In `before_update`, the optimizer that is about to step."""
        optimizer = self._record.updating
        return None if optimizer is None else self._arbiter.shown(optimizer)

    @property
    def overflowed(self) -> bool:
        """Whether GradScaler refuses the update. This may wait for the GPU."""
        return self._arbiter.overflowed(self._record)

    @property
    def skipped(self) -> bool:
        """Whether a plugin, GradScaler or the loop itself kept an update from being applied.

        Under `decide: late` this may wait for the GPU.
        """
        record = self._record
        if record.outcome is Outcome.PENDING:
            return self._arbiter.was_withheld(record)
        will_be = not record.over and (record.decision is Decision.SKIP or self.overflowed)
        return will_be or record.outcome in _NOT_APPLIED

    @property
    def decided_late(self) -> bool:
        """Whether `decide` is called a step late, after the device has dealt with the update."""
        return self._record.outcome is Outcome.PENDING

    @property
    def captured(self) -> bool:
        """Whether the loop's own CUDA graph ran it, so `before_update` follows the update."""
        return self._arbiter.is_captured()

    @property
    def skips_in_a_row(self) -> int:
        """How many steps plugins have skipped since the last applied one, alike on all ranks."""
        return self._machine.skips_in_a_row

    @property
    def updates_in_backward(self) -> bool:
        """Whether optimizers step from gradient hooks, so that no update can be withheld."""
        return self._record.updates_in_backward

    @property
    def partly_applied(self) -> bool:
        """Whether an optimizer has changed the weights in this step."""
        return self._record.weights_changed

    def skip(self) -> None:
        """[Withhold the update](monitor.md#skips), and put buffers and plugin state back.

        Once the update has been applied, this only logs `request_ignored`.
        """
        self._arbiter.skip(self._record)

    def check(
        self, flag: Tensor | bool, decide: Callable[[bool], None], *, withholds: bool = False
    ) -> None:
        """Call `decide` with whether `flag` is set on any rank. Every rank must call this.

        A tensor flag is a float32 scalar, 0 or 1. While it is set, no update is applied before
        `decide` could skip or raise. All plugins' flags are read together, so `decide` may run
        after `before_update` has returned.

        `withholds` promises that `decide` skips or raises whenever the flag is set. Under [`decide:
        late`](monitor.md#deciding-late) it may then run during the next step.
        """
        self._arbiter.check(flag, decide, withholds)

    def gradient_norms(self) -> GradientNorms:
        """In `before_update`, the `GradientNorms`, from one pass that all plugins share."""
        return self._arbiter.gradient_norms()

    def total_norm(self) -> TotalNorm | None:
        """In `before_update`, the `TotalNorm`.

        It is None if there are no gradients, or if an earlier update's norm covers them.
        """
        return self._arbiter.total_norm()

    def share(self, text: str) -> list[str]:
        """Every rank's `text`, in rank order. Every rank must call this."""
        return self._arbiter.share(text)

    def gather(self, value: Any) -> list[Any]:
        """Like `share`, for any value that JSON can hold."""
        return [json.loads(text) for text in self.share(json.dumps(value))]

    @property
    def can_replay(self) -> bool:
        """Whether `replay()` would succeed."""
        return self._arbiter.can_replay(self._record)

    def replay(self, otherwise: Callable[[], None] | None = None) -> bool:
        """Withhold the update, rewind, and have `batches()` hand the step's batches over again.

        Returns False if that cannot be done. `otherwise` is called if the loop does not come back.
        """
        return self._arbiter.replay(self._record, otherwise)

    @property
    def why_no_rerun(self) -> str | None:
        """Why `rerun()` cannot be done, or None."""
        return self._reruns.why_not(self._record)

    @property
    def why_inexact(self) -> list[str]:
        """Why running the step again may not give the same numbers."""
        return self._reruns.why_inexact(self._record)

    def rerun(
        self, zero_gradient: bool = False, *, without: Without | None = None
    ) -> AbstractContextManager[Rerun]:
        """Run the step's recorded calls again, eagerly and unseen by the loop.

        Plugins that want ops now get them. After the `with` block, gradients, buffers, random
        generators and the attributes of modules and parameters are as the loop left them. With
        `zero_gradient`, backward starts from zero.

        `without` maps passes to some of their samples, which then give no gradient. With it, even
        if it is empty, the rerun ends with the last backward, so the gradients are not clipped.
        """
        return self._reruns.run(self._record, zero_gradient, without)


def forwards_of(record: StepRecord, machine: StepMachine) -> list[Pass]:
    in_progress = [machine.current] if machine.step is record and machine.current.call_count else []
    found = {each.number: each for each in (*record.passes, *record.without_backward, *in_progress)}
    return [found[number] for number in sorted(found)]
