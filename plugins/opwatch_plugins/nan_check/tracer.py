"""Records the data flow of each op, and starts the scans of its outputs."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from opwatch import hookimpl
from opwatch.plugin import Alarm, Context, Op, OpCall, Place, Scanner
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.rules import Rule, can_overflow
from opwatch_plugins.nan_check.scope import Scope
from opwatch_plugins.nan_check.values import (
    COMPUTED,
    MOVED,
    NAN,
    NEGINF,
    OUTSIDE,
    POSINF,
    REMOTE,
    UNCHECKED,
    UNSET,
    Moment,
    Value,
)

MAX_OPEN_VALUES = 512  # values that lived longer would set off full garbage collections
HELD_VALUES = 32  # in a rerun, whose inputs are kept until it is known who needs them
MAX_IN_FLIGHT = 16
_FLOAT16_MAX = 65504.0
_tracers = itertools.count()
_readable, _on_host = Scanner.readable, Scanner.on_host

Jobs = list[tuple[Tensor, Value]]


class Tracer:
    """A storage is tagged with the `Value` that it holds, so views need no work."""

    def __init__(
        self,
        context: Context,
        scope: Scope,
        ledger: Ledger,
        any_output: Alarm | None,
        updated_weights: Alarm,
    ) -> None:
        self._context, self._ledger, self._scanner = context, ledger, ledger.scanner
        self._scope = scope if scope.is_narrowed else None
        self._any_output, self._updated_weights = any_output, updated_weights
        self._tag = f"_opwatch_{next(_tracers)}"
        self._rules: dict[object, Rule] = {}
        self._looking = Rule("opwatch.look", pointwise=False)
        self._moment = Moment(0, -1, 0, True)
        self._sent: list[Value] = []  # what the collectives of this pass have left
        self._numbers: dict[int, list[Value]] = {}  # by kind, what `item()` has read in this pass
        self._before_writing: dict[Place, tuple[list[list[Value]], OpCall | None]] = {}

    @hookimpl
    def before_write(self, op: Op) -> None:
        """What an op overwrites has to be looked at before it runs."""
        schema = op.schema
        rule = self._rules.get(schema) or self._learn(op)
        if schema.collective or schema.uninitialised or not any(map(_is_float, op.outputs)):
            return
        call = None
        if self._ledger.keeps_calls:
            self._ledger.settle(wait=True)  # earlier ops may have read what is overwritten
            call = None if rule.moves and not rule.casts else self._ledger.copy_call(op)
        if self._scope is None or self._includes(op.place):
            self._follow_pass()
            jobs: Jobs = []
            self._before_writing[op.place] = self._parents(op, rule, jobs), call
            if jobs:
                self._scanner.start(jobs, self._moment.samples)

    @hookimpl
    def on_op(self, op: Op) -> None:
        schema, place = op.schema, op.place
        rule = self._rules.get(schema) or self._learn(op)
        early = self._before_writing.pop(place, None) if schema.writes else None
        if schema.collective:
            self._leave_vague(op, rule, REMOTE, [*op.inputs, *op.outputs])
        elif schema.uninitialised:
            self._leave_vague(op, rule, UNSET, op.outputs)
        elif self._scope is not None and not self._includes(place):
            self._leave_vague(op, rule, UNCHECKED, op.outputs)
        elif outputs := [
            (at, t) for at, t in enumerate(map(_readable, op.outputs)) if t is not None
        ]:
            self._record(op, rule, outputs, early)
        elif type(op.result) is float and not math.isfinite(op.result):
            self._follow_pass()
            self._numbers[_scalars((op.result,))[0]] = [*filter(None, map(self._peek, op.inputs))]

    def examine(self, tensor: Tensor) -> Value | None:
        """Scan `tensor` as it is now. The value has its traces once the ledger is settled."""
        if (stored := _readable(tensor)) is None:
            return None
        known = getattr(stored.untyped_storage(), self._tag, None)
        jobs: Jobs = []
        self._follow_pass()
        value = self._look(stored, known, None, jobs)
        if value.sort is MOVED:
            value.sort = OUTSIDE  # if what is known does not account for it, no op was seen to
        if jobs:
            self._scanner.start(jobs, self._moment.samples)
        return value

    def trust(self, tensors: list[Tensor]) -> None:
        """Take these to change only through ops on the bus, so that they are not read each step."""
        for tensor in map(_readable, tensors):
            value = None if tensor is None else getattr(tensor.untyped_storage(), self._tag, None)
            if value is not None and value.until >= self._ledger.epoch:
                value.until = self._ledger.lasting

    def _record(
        self,
        op: Op,
        rule: Rule,
        outputs: list[tuple[int, Tensor]],
        early: tuple[list[list[Value]], OpCall | None] | None,
    ) -> None:
        self._follow_pass()
        ledger, schema, place, moment = self._ledger, op.schema, op.place, self._moment
        jobs: Jobs = []
        groups, call = early or (self._parents(op, rule, jobs), None)
        if ledger.keeps_calls and not schema.writes:
            call = OpCall(place.name, schema.overload, op.args, op.kwargs)
        written, large = (0, False) if rule.is_plain and not rule.pointwise else _scalars(op.args)
        updates = place.phase == "optimizer" and bool(schema.writes)
        may_spare = not (rule.is_plain or written or updates)
        count = len(groups)
        for at, output in outputs:
            parents = groups[at % count]
            if schema.results is not None and at >= schema.results:
                value = self._unscanned(place, rule, [], output)  # working memory, with garbage
            elif rule.is_fused_update and 0 < at // count < 3 and output.is_cuda:
                if at // count == 1:
                    continue
                value = self._unscanned(place, rule, parents, output)  # it shows in the parameter
            elif may_spare and rule.moves and _is_safe(op, rule, output, large):
                value = self._move(op, rule, parents, output, jobs)
            elif may_spare and _is_tame(op, rule, parents):
                value = self._unscanned(place, rule, parents, output)
                value.sort = COMPUTED
            else:
                value = Value(place, rule, parents, moment, ledger.epoch, output)
                if rule.moves and not (rule.casts and _narrows(op, output, at % count)):
                    value.sort = MOVED
                if written:
                    value.written, value.suspect = written, True
                    value.parents = [*parents, *self._numbers.get(written, ())]
                if rule.has_pole:
                    self._note_pole(op, value, at % count, jobs)
                if call is not None:
                    value.call = call
                self._scan(output, value, jobs)
                if updates and value.tally is not None:
                    self._updated_weights.on_host = True
            storage = output.untyped_storage()
            if schema.writes or (at and hasattr(storage, self._tag)):  # outputs may share memory
                self._overwrite(output, value, place, updates)
            else:
                setattr(storage, self._tag, value)
        if jobs:
            alarm = self._updated_weights if updates else self._any_output
            self._scanner.start(jobs, moment.samples, alarm)
        if len(ledger.open) > (HELD_VALUES if ledger.keeps_calls else MAX_OPEN_VALUES):
            self._before_writing.clear()  # those of ops that raised
            ledger.settle(wait=ledger.keeps_calls)

    def _move(self, op: Op, rule: Rule, parents: list[Value], output: Tensor, jobs: Jobs) -> Value:
        arriving = rule.casts and output.is_cpu and not _source(op, 0).is_cpu  # maybe not yet here
        for parent in parents:
            if parent.suspect and not arriving:
                break
        else:
            if len(parents) == 1:
                return parents[0]
            if parents or not (rule.casts and _is_float(_source(op, 0))) or arriving:
                return self._unscanned(op.place, rule, parents, output)
        value = Value(op.place, rule, parents, self._moment, self._ledger.epoch, output)
        value.sort = MOVED if parents else OUTSIDE  # a batch is looked at once it is on the GPU
        self._scan(output, value, jobs)
        return value

    def _parents(self, op: Op, rule: Rule, jobs: Jobs) -> list[list[Value]]:
        """The values that the op reads: a list for each position of a foreach op, or else one."""
        place, read = op.place, self._read
        shared: list[Value] = []
        lists = []
        for argument in op.reads():
            if argument is None:
                continue
            if isinstance(argument, Tensor):
                if rule.casts and self._is_upload(argument, op.outputs[0]):
                    continue
                if (value := read(argument, place, jobs)) is not None:
                    shared.append(value)
            elif type(argument) in (list, tuple) and argument:
                lists.append(
                    [read(t, place, jobs) if isinstance(t, Tensor) else None for t in argument]
                )
        if not lists:
            return [shared]
        if not op.schema.per_tensor:
            return [shared + [value for values in lists for value in values if value]]
        return [[*filter(None, row), *shared] for row in zip(*lists, strict=False)]

    def _is_upload(self, source: Tensor, target: Tensor) -> bool:
        """Whether data that no op made goes to the GPU, where a scan costs less."""
        if not (source.is_cpu and target.is_cuda) or can_overflow(source.dtype, target.dtype):
            return False
        return self._peek(source) is None

    def _peek(self, tensor: Tensor) -> Value | None:
        stored = _readable(tensor)
        return None if stored is None else getattr(stored.untyped_storage(), self._tag, None)

    def _read(self, argument: Tensor, place: Place, jobs: Jobs) -> Value | None:
        if (tensor := _readable(argument)) is None:
            return None
        storage = tensor.untyped_storage()
        known: Value | None = getattr(storage, self._tag, None)
        fresh = known is not None and known.until >= self._ledger.epoch and not known.vague
        if fresh and not known.suspect:  # type: ignore[union-attr]
            return known
        whole = tensor.nbytes == storage.nbytes()
        if fresh and whole:
            return known
        value = self._look(tensor, known, place, jobs)
        if whole:
            setattr(storage, self._tag, value)
        return value

    def _look(self, tensor: Tensor, known: Value | None, place: Place | None, jobs: Jobs) -> Value:
        epoch = self._ledger.epoch
        value = Value(place, self._looking, [known] if known else [], self._moment, epoch, tensor)
        if known is None and self._sent and place is not None and place.name == "aten.copy_":
            # Gloo works in memory of its own, and copies the result out when it is waited for.
            value.sort, value.parents = REMOTE, self._sent[-MAX_IN_FLIGHT:]
        elif known is None or known.until < epoch:
            value.sort = OUTSIDE
        elif known.vague:
            value.sort, value.place = known.sort, known.place
        else:
            value.sort, value.place = MOVED, None
        self._scan(tensor, value, jobs)
        return value

    def _scan(self, tensor: Tensor, value: Value, jobs: Jobs) -> None:
        ledger = self._ledger
        ledger.open.append(value)
        if tensor.is_cuda:
            jobs.append((tensor, value))
            if ledger.careful or value.rule.suspect_until >= ledger.epoch:
                value.suspect = True
        elif (tally := _on_host(tensor, self._moment.samples)) is not None:
            value.tally, value.suspect = tally, True
            if self._any_output is not None:
                self._any_output.on_host = True

    def _unscanned(
        self, place: Place | None, rule: Rule, parents: list[Value], tensor: Tensor
    ) -> Value:
        value = Value(place, rule, parents, self._moment, self._ledger.epoch, tensor)
        value.sort, value.scanned = MOVED, False
        if parents:
            self._ledger.open.append(value)
        return value

    def _leave_vague(self, op: Op, rule: Rule, sort: str, tensors: list[Tensor]) -> None:
        self._follow_pass()
        parents = [] if sort is UNSET else list(filter(None, map(self._peek, op.inputs)))
        for tensor in map(_readable, tensors):
            if tensor is not None:
                value = self._unscanned(op.place, rule, parents, tensor)
                value.sort, value.vague = sort, True
                if sort is REMOTE:
                    self._sent = [*self._sent[-MAX_IN_FLIGHT:], value]
                if sort is UNSET and not op.schema.writes:
                    setattr(tensor.untyped_storage(), self._tag, value)
                else:
                    self._overwrite(tensor, value, op.place, lasting=False)

    def _overwrite(self, tensor: Tensor, value: Value, place: Place, lasting: bool) -> None:
        ledger, storage = self._ledger, tensor.untyped_storage()
        old: Value | None = getattr(storage, self._tag, None)
        if old is value:
            return
        fresh = old is not None and old.until >= ledger.epoch
        if tensor.nbytes < storage.nbytes():
            part, value = value, self._unscanned(place, value.rule, [value], tensor)
            value.parents += [old] if old and fresh else []  # a reused bucket's past is no cause
            value.suspect = part.suspect or bool(old and old.suspect)
            if vague := next((v for v in (part, old if fresh else None) if v and v.vague), None):
                value.sort, value.place, value.vague = vague.sort, vague.place, True
            elif not fresh:
                value.sort, value.vague = OUTSIDE, True
        if value.place is place:  # and not a parent's, which a copy shares
            value.until = ledger.lasting if lasting else old.until if old and fresh else value.until
        setattr(storage, self._tag, value)

    def _note_pole(self, op: Op, value: Value, at: int, jobs: Jobs) -> None:
        rule, arguments = value.rule, op.reads()
        exponent = arguments[1] if rule.base == "pow" else -1
        value.pole = isinstance(exponent, int | float) and exponent < 0
        if rule.divisor is None or not value.pole:
            return
        divisor = arguments[rule.divisor]
        divisor = divisor[at] if isinstance(divisor, list | tuple) else divisor
        if not isinstance(divisor, Tensor):
            value.pole = divisor == 0
            return
        known = self._peek(divisor)
        value.divisor = next(
            (p for p in value.parents if p is known or (p.place is None and known in p.parents)),
            None,
        )
        probed = op.place.phase != "optimizer" and value.dtype is torch.float16
        if probed and not op.schema.writes and (stored := _readable(divisor)) is not None:
            quotient = torch.zeros((), dtype=stored.dtype) / stored
            value.probe = self._unscanned(None, self._looking, [], quotient)
            if quotient.is_cuda:
                jobs.append((quotient, value.probe))
            else:
                value.probe.tally = _on_host(quotient)

    def _includes(self, place: Place) -> bool:
        assert self._scope is not None
        return self._scope.includes(place.name, place.module, place.phase)

    def _follow_pass(self) -> None:
        current, moment = self._context.current_pass, self._moment
        if current.number != moment.pass_number or (moment.before_model and current.call_count):
            if current.number != moment.pass_number:
                self._sent, self._numbers = [], {}
            called = bool(current.call_count)
            samples = current.size or 0 if called else 0
            self._moment = Moment(self._context.step, current.number, samples, not called)

    def _learn(self, op: Op) -> Rule:
        return self._rules.setdefault(op.schema, Rule(op.name, op.schema.pointwise))


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _scalars(arguments: tuple[Any, ...]) -> tuple[int, bool]:
    """A bit for each kind of non-finite scalar, and whether a finite one is beyond float16."""
    written, large = 0, False
    for argument in arguments:
        if type(argument) is float and not -_FLOAT16_MAX <= argument <= _FLOAT16_MAX:
            if math.isfinite(argument):
                large = True
            else:
                written |= 1 << (
                    NAN if math.isnan(argument) else POSINF if argument > 0 else NEGINF
                )
    return written, large


def _source(op: Op, at: int) -> Tensor:
    """What a cast or a copy reads."""
    source = op.args[1] if op.schema.writes else op.args[0]
    return source[at] if isinstance(source, list | tuple) else source  # type: ignore[no-any-return]


def _narrows(op: Op, output: Tensor, at: int) -> bool:
    source = _source(op, at)
    return not isinstance(source, Tensor) or can_overflow(source.dtype, output.dtype)


def _is_tame(op: Op, rule: Rule, parents: list[Value]) -> bool:
    """Whether the output is finite if the inputs are, as they are expected to be."""
    if rule.tame_within is not None:
        number, (low, high) = op.args[-1], rule.tame_within
        fits = len(op.args) == 2 and type(number) in (int, float) and low <= abs(number) <= high
        if op.kwargs or not fits:
            return False
    elif not rule.is_tame or op.kwargs:  # `out=` may narrow the dtype
        return False
    for parent in parents:
        if parent.suspect or parent.dtype.is_complex:
            return False
    return bool(parents)


def _is_safe(op: Op, rule: Rule, output: Tensor, large: bool) -> bool:
    """Whether an op that moves values cannot make a non-finite one."""
    if not rule.casts:
        return not (large and output.dtype is torch.float16)
    if op.schema.per_tensor:
        return False
    source = _source(op, 0)
    if not isinstance(source, Tensor):
        return False
    return not can_overflow(source.dtype, output.dtype) or (output.is_cpu and source.is_cuda)
