"""Puts tags on storages and rows on the tape, and scans a tensor that has no valid tag."""

from __future__ import annotations

import gc
import itertools
from weakref import ref

from torch import Tensor, UntypedStorage

from opwatch.plugin import Alarm, Context, Place, Scanner
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.rules import OpRule
from opwatch_plugins.nan_check.tape import NO_TAG, SCANNED, UNSCANNED, Details, Tag
from opwatch_plugins.nan_check.values import MOVED, OUTSIDE, REMOTE, Moment

MAX_IN_FLIGHT = 16
_instances = itertools.count()
_readable, _on_host = Scanner.readable, Scanner.on_host

#: Scans on a GPU, gathered for one launch.
Jobs = list[tuple[Tensor, Tag]]


class Tags:
    """A tag is on the storage and not on the tensor, so views need no work."""

    def __init__(self, context: Context, ledger: Ledger, any_output: Alarm | None) -> None:
        #: The name of the storages' attribute that holds the tag.
        self.name = f"_opwatch_{next(_instances)}"
        #: For values that a scan found in a tensor, as against those that an op made.
        self.found_rule = OpRule("opwatch.look", pointwise=False)
        self.moment = Moment(0, -1, 0, True)
        #: The number of the pass for all of whose ops `moment` holds from now on, if any.
        self.steady_pass = -1
        self.sent: list[Tag] = []  # what the collectives of this pass have left
        self.numbers: dict[int, list[Tag]] = {}  # by kind, what `item()` has read in this pass
        self.any_output = any_output
        self._context, self._ledger, self._scanner = context, ledger, ledger.scanner

    def examine(self, tensor: Tensor) -> Tag | None:
        """Scan `tensor` as it is now. The tag has its traces once the ledger is settled."""
        if (stored := _readable(tensor)) is None:
            return None
        known = getattr(stored.untyped_storage(), self.name, None)
        jobs: Jobs = []
        self.follow_pass()
        # Whatever a valid tag does not explain was written by no op.
        tag = self._scan_found(stored, known, None, jobs, unexplained=OUTSIDE)
        if jobs:
            self._scanner.start(jobs, self.moment.samples)
        return tag

    def trust(self, tensors: list[Tensor]) -> None:
        """Take these to change only through ops on the bus, so that they are not read each step."""
        for tag in map(self.peek, tensors):
            if tag is not None and tag.valid_until >= self._ledger.generation:
                tag.extend(self._ledger.last_generation)

    def peek(self, tensor: Tensor) -> Tag | None:
        """The tag as it is, which may be out of date."""
        stored = _readable(tensor)
        return None if stored is None else getattr(stored.untyped_storage(), self.name, None)

    def read(self, argument: object, place: Place, jobs: Jobs) -> Tag | None:
        """The tag of what an op reads: the storage's if that is enough, or else a new scan's."""
        if not isinstance(argument, Tensor) or (tensor := _readable(argument)) is None:
            return None
        storage = tensor.untyped_storage()
        known: Tag | None = getattr(storage, self.name, None)
        is_whole = tensor.nbytes == storage.nbytes()
        holds = known and known.valid_until >= self._ledger.generation and not known.unknown
        if known and holds and (is_whole or not known.suspect):
            return known
        tag = self._scan_found(tensor, known, place, jobs, unexplained=MOVED)
        if is_whole:
            setattr(storage, self.name, tag)
        elif known:
            tag.part_of = ref(known)
        return tag

    def _scan_found(
        self, tensor: Tensor, known: Tag | None, place: Place | None, jobs: Jobs, unexplained: str
    ) -> Tag:
        parents = [known] if known else []
        if known is None and self.sent and place is not None and place.name == "aten.copy_":
            # Gloo works in memory of its own, and copies the result out when it is waited for.
            sort, parents = REMOTE, self.sent[-MAX_IN_FLIGHT:]
        elif known is None or known.valid_until < self._ledger.generation:
            sort = OUTSIDE
        elif known.unknown:
            sort, place = known.unknown, known.place
        else:
            sort, place = unexplained, None
        return self.scan(tensor, parents, sort, place, self.found_rule, jobs)

    def scan(
        self,
        tensor: Tensor,
        parents: list[Tag],
        sort: str,
        place: Place | None,
        rule: OpRule,
        jobs: Jobs,
        details: Details = SCANNED,
    ) -> Tag:
        ledger, tag = self._ledger, Tag()
        tag.place = place
        tag.valid_until = tag.clear_until = generation = ledger.generation
        row = tag, parents, sort, rule, self.moment, tensor.dtype, tensor.shape, details
        if tensor.is_cuda:
            ledger.tape.append(row)
            jobs.append((tensor, tag))
            if ledger.careful or rule.suspect_until >= generation:
                tag.mark_suspect()
            return tag
        if (tally := _on_host(tensor, self.moment.samples)) is not None:
            tag.tally = tally
            tag.mark_suspect()
            ledger.tainted.add(tag)
            if self.any_output is not None:
                self.any_output.on_host = True
        ledger.tape.append(row)
        return tag

    def unscanned(
        self, tensor: Tensor, parents: list[Tag], sort: str, place: Place | None, rule: OpRule
    ) -> Tag:
        ledger, tag = self._ledger, Tag()
        tag.place = place
        tag.valid_until = tag.clear_until = ledger.generation
        if parents:
            row = tag, parents, sort, rule, self.moment, tensor.dtype, tensor.shape, UNSCANNED
            ledger.tape.append(row)
        return tag

    def overwrite(
        self, tensor: Tensor, tag: Tag, place: Place, rule: OpRule, lasting: bool
    ) -> None:
        """Tag a storage that an op wrote in place. What it did not write keeps its history."""
        storage = tensor.untyped_storage()
        old: Tag = getattr(storage, self.name, NO_TAG)
        if old is tag:
            return
        if tensor.nbytes < storage.nbytes():
            tag = self._merge(tensor, tag, old, place, rule)
        if tag.place is place:  # Otherwise a copy shares its source's tag, which must stay.
            if lasting:
                tag.extend(self._ledger.last_generation)
            elif old.valid_until > tag.valid_until:
                tag.extend(old.valid_until)
        setattr(storage, self.name, tag)

    def _merge(self, tensor: Tensor, part: Tag, old: Tag, place: Place, rule: OpRule) -> Tag:
        """The tag of a storage of which an op wrote only `tensor`."""
        fresh = old.valid_until >= self._ledger.generation
        parents = [part, old] if fresh else [part]  # A reused bucket's past is no cause.
        unknown, where = None if fresh else OUTSIDE, place
        if unsure := next((each for each in parents if each.unknown), None):
            unknown, where = unsure.unknown, unsure.place or place
        tag = self.unscanned(tensor, parents, unknown or MOVED, where, rule)
        if unknown:
            tag.mark_unknown(unknown)
        if part.suspect or old.suspect:
            tag.mark_suspect()
        return tag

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
            self.steady_pass = current.number if called else -1
