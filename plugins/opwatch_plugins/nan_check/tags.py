"""Knows which value each tensor holds, and looks where it does not."""

from __future__ import annotations

import gc
import itertools

from torch import Tensor, UntypedStorage

from opwatch.plugin import Alarm, Context, Place, Scanner
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.rules import OpRule
from opwatch_plugins.nan_check.values import MOVED, OUTSIDE, REMOTE, Moment, Value

MAX_IN_FLIGHT = 16
_instances = itertools.count()
_readable, _on_host = Scanner.readable, Scanner.on_host

#: Scans on a GPU, gathered for one launch.
Jobs = list[tuple[Tensor, Value]]


class Tags:
    """A storage is tagged with the `Value` that it holds, so views need no work."""

    def __init__(self, context: Context, ledger: Ledger, any_output: Alarm | None) -> None:
        #: The name of the storages' attribute that holds the tag.
        self.name = f"_opwatch_{next(_instances)}"
        #: For values that a scan found in a tensor, as against those that an op made.
        self.found_rule = OpRule("opwatch.look", pointwise=False)
        self.moment = Moment(0, -1, 0, True)
        self.sent: list[Value] = []  # what the collectives of this pass have left
        self.numbers: dict[int, list[Value]] = {}  # by kind, what `item()` has read in this pass
        self.any_output = any_output
        self._context, self._ledger, self._scanner = context, ledger, ledger.scanner

    def examine(self, tensor: Tensor) -> Value | None:
        """Scan `tensor` as it is now. The value has its traces once the ledger is settled."""
        if (stored := _readable(tensor)) is None:
            return None
        known = getattr(stored.untyped_storage(), self.name, None)
        jobs: Jobs = []
        self.follow_pass()
        value = self._scan_found(stored, known, None, jobs)
        if value.sort is MOVED:
            value.sort = OUTSIDE  # Whatever its tag does not explain was written by no op.
        if jobs:
            self._scanner.start(jobs, self.moment.samples)
        return value

    def trust(self, tensors: list[Tensor]) -> None:
        """Take these to change only through ops on the bus, so that they are not read each step."""
        for tensor in map(_readable, tensors):
            value = None if tensor is None else getattr(tensor.untyped_storage(), self.name, None)
            if value is not None and value.valid_until >= self._ledger.generation:
                value.valid_until = self._ledger.last_generation

    def peek(self, tensor: Tensor) -> Value | None:
        """The tag as it is, which may be out of date."""
        stored = _readable(tensor)
        return None if stored is None else getattr(stored.untyped_storage(), self.name, None)

    def read(self, argument: Tensor, place: Place, jobs: Jobs) -> Value | None:
        """The value that an op reads: the tag if that is enough, or else a new scan's."""
        if (tensor := _readable(argument)) is None:
            return None
        storage = tensor.untyped_storage()
        known: Value | None = getattr(storage, self.name, None)
        holds = (
            known is not None
            and known.valid_until >= self._ledger.generation
            and not known.partly_known
        )
        if known and holds and (not known.suspect or tensor.nbytes == storage.nbytes()):
            return known
        value = self._scan_found(tensor, known, place, jobs)
        if tensor.nbytes == storage.nbytes():
            setattr(storage, self.name, value)
        return value

    def _scan_found(
        self, tensor: Tensor, known: Value | None, place: Place | None, jobs: Jobs
    ) -> Value:
        generation = self._ledger.generation
        value = Value(
            place, self.found_rule, [known] if known else [], self.moment, generation, tensor
        )
        if known is None and self.sent and place is not None and place.name == "aten.copy_":
            # Gloo works in memory of its own, and copies the result out when it is waited for.
            value.sort, value.parents = REMOTE, self.sent[-MAX_IN_FLIGHT:]
        elif known is None or known.valid_until < generation:
            value.sort = OUTSIDE
        elif known.partly_known:
            value.sort, value.place = known.sort, known.place
        else:
            value.sort, value.place = MOVED, None
        self.scan(tensor, value, jobs)
        return value

    def scan(self, tensor: Tensor, value: Value, jobs: Jobs) -> None:
        ledger = self._ledger
        ledger.open.append(value)
        if tensor.is_cuda:
            jobs.append((tensor, value))
            if ledger.careful or value.rule.suspect_until >= ledger.generation:
                value.suspect = True
        elif (tally := _on_host(tensor, self.moment.samples)) is not None:
            value.tally, value.suspect = tally, True
            if self.any_output is not None:
                self.any_output.on_host = True

    def unscanned(
        self, place: Place | None, rule: OpRule, parents: list[Value], tensor: Tensor
    ) -> Value:
        value = Value(place, rule, parents, self.moment, self._ledger.generation, tensor)
        value.sort, value.scanned = MOVED, False
        if parents:
            self._ledger.open.append(value)
        return value

    def overwrite(self, tensor: Tensor, value: Value, place: Place, lasting: bool) -> None:
        """Tag a storage that an op wrote in place. What it did not write keeps its history."""
        ledger, storage = self._ledger, tensor.untyped_storage()
        old: Value | None = getattr(storage, self.name, None)
        if old is value:
            return
        fresh = old is not None and old.valid_until >= ledger.generation
        if tensor.nbytes < storage.nbytes():
            part, value = value, self.unscanned(place, value.rule, [value], tensor)
            value.parents += [old] if old and fresh else []  # a reused bucket's past is no cause
            value.suspect = part.suspect or bool(old and old.suspect)
            if unsure := next(
                (v for v in (part, old if fresh else None) if v and v.partly_known), None
            ):
                value.sort, value.place, value.partly_known = unsure.sort, unsure.place, True
            elif not fresh:
                value.sort, value.partly_known = OUTSIDE, True
        if value.place is place:  # Otherwise a copy shares its source's value, which must stay.
            if lasting:
                value.valid_until = ledger.last_generation
            elif old and fresh:
                value.valid_until = old.valid_until
        setattr(storage, self.name, value)

    def remove(self) -> None:
        """Take the tag off every storage that is still alive.

        The garbage collector finds them, because a record of our own would cost every op.
        """
        if self.moment.pass_number < 0:  # No op was ever seen.
            return
        for each in gc.get_referrers(UntypedStorage):  # An instance refers to its class.
            if type(each) is UntypedStorage:
                vars(each).pop(self.name, None)

    def follow_pass(self) -> None:
        """Bring `moment` up to date with the pass that is running."""
        current, moment = self._context.current_pass, self.moment
        if current.number != moment.pass_number or (moment.before_model and current.call_count):
            if current.number != moment.pass_number:
                self.sent, self.numbers = [], {}
            called = bool(current.call_count)
            samples = current.size or 0 if called else 0
            self.moment = Moment(self._context.step, current.number, samples, not called)
