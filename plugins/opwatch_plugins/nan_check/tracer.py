"""Records the data flow of each op, and starts the scans of its outputs."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opwatch import hookimpl
from opwatch.plugin import Alarm, Op, OpCall, Place, Scanner
from opwatch_plugins.nan_check.arguments import (
    is_float,
    is_safe,
    is_tame,
    narrows,
    source_of,
    unusual_scalars,
)
from opwatch_plugins.nan_check.ledger import Ledger
from opwatch_plugins.nan_check.rules import OpRule, can_overflow
from opwatch_plugins.nan_check.scope import Scope
from opwatch_plugins.nan_check.tags import MAX_IN_FLIGHT, Jobs, Tags
from opwatch_plugins.nan_check.values import (
    COMPUTED,
    MOVED,
    OUTSIDE,
    REMOTE,
    UNCHECKED,
    UNSET,
    Value,
)

MAX_OPEN_VALUES = 512  # values that lived longer would set off full garbage collections
HELD_VALUES = 32  # in a rerun, whose inputs are kept until it is known who needs them
_readable, _on_host = Scanner.readable, Scanner.on_host


class Tracer:
    def __init__(self, scope: Scope, tags: Tags, ledger: Ledger, updated_weights: Alarm) -> None:
        self._tags, self._ledger, self._scanner = tags, ledger, ledger.scanner
        self._scope = scope if scope.is_narrowed else None
        self._updated_weights = updated_weights
        self._rules: dict[object, OpRule] = {}
        self._before_writing: dict[Place, tuple[list[list[Value]], OpCall | None]] = {}

    @hookimpl
    def before_write(self, op: Op) -> None:
        """What an op overwrites has to be looked at before it runs."""
        schema = op.schema
        rule = self._rules.get(schema) or self._make_rule(op)
        if keeps_calls := self._ledger.keeps_calls:
            self._ledger.release(op.outputs)
        if schema.collective or schema.uninitialised or not any(map(is_float, op.outputs)):
            return
        can_be_guilty = rule.casts or not rule.moves
        call = self._ledger.copy_call(op) if keeps_calls and can_be_guilty else None
        if self._scope is None or self._includes(op.place):
            self._tags.follow_pass()
            jobs: Jobs = []
            self._before_writing[op.place] = self._parents(op, rule, jobs), call
            if jobs:
                self._scanner.start(jobs, self._tags.moment.samples)

    @hookimpl
    def on_op(self, op: Op) -> None:
        schema, place = op.schema, op.place
        rule = self._rules.get(schema) or self._make_rule(op)
        is_usual = rule.is_usual and type(op.result) is Tensor and not self._ledger.keeps_calls
        if is_usual and (output := _readable(op.result)) is not None:
            self._record_usual(op, rule, output)
            return
        early = self._before_writing.pop(place, None) if schema.writes else None
        if schema.collective:
            self._tag_unscanned(op, rule, REMOTE, [*op.inputs, *op.outputs])
        elif schema.uninitialised:
            self._tag_unscanned(op, rule, UNSET, op.outputs)
        elif self._scope is not None and not self._includes(place):
            self._tag_unscanned(op, rule, UNCHECKED, op.outputs)
        elif outputs := _readable_of(op.outputs):
            self._record(op, rule, outputs, early)
        elif type(op.result) is float and not math.isfinite(op.result):
            self._tags.follow_pass()
            self._tags.numbers[unusual_scalars((op.result,))[0]] = [
                *filter(None, map(self._tags.peek, op.inputs))
            ]

    def _record_usual(self, op: Op, rule: OpRule, output: Tensor) -> None:
        """`_record` for an op that makes one new tensor, as most do, in half the time."""
        written, large = unusual_scalars(op.args) if rule.reads_scalars else (0, False)
        if written:
            return self._record(op, rule, [(0, output)], None)
        tags, ledger = self._tags, self._ledger
        tags.follow_pass()
        jobs: Jobs = []
        parents = self._parents(op, rule, jobs)[0]
        if rule.moves and is_safe(op, rule, output, large):
            value = self._move(op, rule, parents, output, jobs)
        elif not rule.is_plain and is_tame(op, rule, parents):
            value = tags.unscanned(op.place, rule, parents, output)
            value.sort = COMPUTED
        else:
            value = Value(op.place, rule, parents, tags.moment, ledger.generation, output)
            if rule.moves and not (rule.casts and narrows(op, output, 0)):
                value.sort = MOVED
            tags.scan(output, value, jobs)
        setattr(output.untyped_storage(), tags.name, value)
        if jobs:
            self._scanner.start(jobs, tags.moment.samples, tags.any_output)
        if len(ledger.open) > MAX_OPEN_VALUES:
            self._make_room()

    def _record(
        self,
        op: Op,
        rule: OpRule,
        outputs: list[tuple[int, Tensor]],
        early: tuple[list[list[Value]], OpCall | None] | None,
    ) -> None:
        tags, ledger, schema, place = self._tags, self._ledger, op.schema, op.place
        tags.follow_pass()
        jobs: Jobs = []
        groups, call = early or (self._parents(op, rule, jobs), None)
        if ledger.keeps_calls and not schema.writes:
            call = ledger.hold_call(op)
        written, large = unusual_scalars(op.args) if rule.reads_scalars else (0, False)
        updates = place.phase == "optimizer" and bool(schema.writes)
        may_spare = not (rule.is_plain or written or updates)
        count = len(groups)
        for at, output in outputs:
            parents = groups[at % count]
            if schema.results is not None and at >= schema.results:
                value = tags.unscanned(place, rule, [], output)  # working memory, with garbage
            elif rule.is_fused_update and 0 < at // count < 3 and output.is_cuda:
                if at // count == 1:
                    continue
                value = tags.unscanned(place, rule, parents, output)  # it shows in the parameter
            elif may_spare and rule.moves and is_safe(op, rule, output, large):
                value = self._move(op, rule, parents, output, jobs)
            elif may_spare and is_tame(op, rule, parents):
                value = tags.unscanned(place, rule, parents, output)
                value.sort = COMPUTED
            else:
                value = Value(place, rule, parents, tags.moment, ledger.generation, output)
                if rule.moves and not (rule.casts and narrows(op, output, at % count)):
                    value.sort = MOVED
                if written:
                    value.written, value.suspect = written, True
                    value.parents = [*parents, *tags.numbers.get(written, ())]
                if rule.has_pole:
                    self._note_pole(op, value, at % count, jobs)
                if call is not None:
                    value.call = call
                tags.scan(output, value, jobs)
                if updates and value.tally is not None:
                    self._updated_weights.on_host = True
            storage = output.untyped_storage()
            if schema.writes or (at and hasattr(storage, tags.name)):  # outputs may share memory
                tags.overwrite(output, value, place, updates)
            else:
                setattr(storage, tags.name, value)
        if jobs:
            alarm = self._updated_weights if updates else tags.any_output
            self._scanner.start(jobs, tags.moment.samples, alarm)
        if len(ledger.open) > (HELD_VALUES if ledger.keeps_calls else MAX_OPEN_VALUES):
            self._make_room()

    def _make_room(self) -> None:
        self._before_writing.clear()  # What is still here belongs to ops that raised.
        self._ledger.settle(wait=self._ledger.keeps_calls)

    def _move(
        self, op: Op, rule: OpRule, parents: list[Value], output: Tensor, jobs: Jobs
    ) -> Value:
        """The value of a copy, which is scanned only if its sources may be non-finite."""
        # A copy from the GPU may not have reached the host yet, so it cannot be scanned.
        arriving = rule.casts and output.is_cpu and not source_of(op, 0).is_cpu
        for parent in parents:
            if parent.suspect and not arriving:
                break
        else:
            if len(parents) == 1:
                return parents[0]
            if parents or not (rule.casts and is_float(source_of(op, 0))) or arriving:
                return self._tags.unscanned(op.place, rule, parents, output)
        value = Value(op.place, rule, parents, self._tags.moment, self._ledger.generation, output)
        value.sort = MOVED if parents else OUTSIDE  # a batch is looked at once it is on the GPU
        self._tags.scan(output, value, jobs)
        return value

    def _parents(self, op: Op, rule: OpRule, jobs: Jobs) -> list[list[Value]]:
        """The values that the op reads: a list for each position of a foreach op, or else one."""
        place, read, tag, generation = (
            op.place,
            self._tags.read,
            self._tags.name,
            self._ledger.generation,
        )
        shared: list[Value] = []
        lists = []
        for argument in op.reads():
            if isinstance(argument, Tensor):
                try:  # most tensors come straight from another op, and this is the hottest loop
                    value = getattr(argument.untyped_storage(), tag, None)
                except RuntimeError:
                    value = None
                if (
                    value is None
                    or value.valid_until < generation
                    or value.partly_known
                    or value.suspect
                ):
                    is_upload = rule.casts and self._is_upload(argument, op.outputs[0])
                    value = None if is_upload else read(argument, place, jobs)
                if value is not None:
                    shared.append(value)
            elif argument and type(argument) in (list, tuple):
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
        return self._tags.peek(source) is None

    def _tag_unscanned(self, op: Op, rule: OpRule, sort: str, tensors: list[Tensor]) -> None:
        self._tags.follow_pass()
        parents = [] if sort is UNSET else list(filter(None, map(self._tags.peek, op.inputs)))
        for tensor in map(_readable, tensors):
            if tensor is not None:
                value = self._tags.unscanned(op.place, rule, parents, tensor)
                value.sort, value.partly_known = sort, True
                if sort is REMOTE:
                    self._tags.sent = [*self._tags.sent[-MAX_IN_FLIGHT:], value]
                if sort is UNSET and not op.schema.writes:
                    setattr(tensor.untyped_storage(), self._tags.name, value)
                else:
                    self._tags.overwrite(tensor, value, op.place, lasting=False)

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
        known = self._tags.peek(divisor)
        value.divisor = next(
            (p for p in value.parents if p is known or (p.place is None and known in p.parents)),
            None,
        )
        probed = op.place.phase != "optimizer" and value.dtype is torch.float16
        if probed and not op.schema.writes and (stored := _readable(divisor)) is not None:
            quotient = torch.zeros((), dtype=stored.dtype, device="cpu") / stored
            value.probe = self._tags.unscanned(None, self._tags.found_rule, [], quotient)
            if quotient.is_cuda:
                jobs.append((quotient, value.probe))
            else:
                value.probe.tally = _on_host(quotient)

    def _includes(self, place: Place) -> bool:
        assert self._scope is not None
        return self._scope.includes(place.name, place.module, place.phase)

    def _make_rule(self, op: Op) -> OpRule:
        schema = op.schema
        rule = OpRule(op.name, schema.pointwise)
        special = schema.writes or schema.collective or schema.uninitialised or schema.per_tensor
        rule.is_usual = not (special or rule.has_pole or self._scope)
        return self._rules.setdefault(schema, rule)


def _readable_of(tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
    if len(tensors) == 1:
        tensor = _readable(tensors[0])
        return [] if tensor is None else [(0, tensor)]
    return [(at, t) for at, t in enumerate(map(_readable, tensors)) if t is not None]
