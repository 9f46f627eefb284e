"""Puts each op on the tape, and starts the scans of its outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import hookimpl
from opwatch.plugin import Alarm, Context, Op, OpCall, Place, Scanner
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
from opwatch_plugins.nan_check.tape import NO_TAG, SCANNED, Details, Tag
from opwatch_plugins.nan_check.values import COMPUTED, MOVED, OUTSIDE, REMOTE, UNCHECKED, UNSET

MAX_OPEN_ROWS = 1024  # rows that lived longer would set off full garbage collections
_PLAIN, _LISTS = frozenset((Tensor, nn.Parameter)), frozenset((list, tuple))
_NO_TENSORS = frozenset((type(None), int, float, bool))
_readable, _on_host = Scanner.readable, Scanner.on_host


class Tracer:
    """Its hooks run for every op, so they decide only what cannot wait: which tensors to scan."""

    def __init__(
        self, context: Context, scope: Scope, tags: Tags, ledger: Ledger, updated_weights: Alarm
    ) -> None:
        self._context, self._tags, self._ledger = context, tags, ledger
        self._scanner = ledger.scanner
        self._scope = scope if scope.is_narrowed else None
        self._updated_weights = updated_weights
        self._rules: dict[object, OpRule] = {}
        self._before_writing: dict[Place, tuple[list[list[Tag]], OpCall | None]] = {}

    @hookimpl
    def before_write(self, op: Op) -> None:
        """What an op overwrites has to be looked at before it runs, unless its tag says enough."""
        ledger, name = self._ledger, self._tags.name
        if keeps_calls := ledger.keeps_calls:
            ledger.release(op.outputs)
        else:
            try:
                for tensor in op.outputs:
                    tag = getattr(tensor.untyped_storage(), name, NO_TAG)
                    if tag.clear_until < ledger.generation and is_float(tensor):
                        break
                else:
                    return
            except RuntimeError:  # It has no storage of its own.
                pass
        schema = op.schema
        if schema.collective or schema.uninitialised or not any(map(is_float, op.outputs)):
            return
        rule = self._rules.get(schema) or self._make_rule(op)
        can_be_guilty = rule.casts or not rule.moves
        call = ledger.copy_call(op) if keeps_calls and can_be_guilty else None
        if self._scope is None or self._includes(op.place):
            self._tags.follow_pass()
            jobs: Jobs = []
            self._before_writing[op.place] = self._parents(op, rule, jobs), call
            if jobs:
                self._scanner.start(jobs, self._tags.moment.samples)

    @hookimpl
    def on_op(self, op: Op) -> None:
        tags, ledger = self._tags, self._ledger
        rule = self._rules.get(op.schema) or self._make_rule(op)
        if self._context.current_pass.number != tags.steady_pass:
            tags.follow_pass()
        if not rule.only_returns or type(op.result) is not Tensor or ledger.keeps_calls:
            self._record_outputs(op, rule)
        elif (output := _readable(op.result)) is not None:  # Most ops make one new tensor.
            jobs: Jobs = []
            [parents] = self._parents(op, rule, jobs)
            if rule.reads_scalars:
                tag = self._by_arguments(op, rule, output, 0, parents, jobs, SCANNED, True)
            else:
                tag = tags.scan(output, parents, COMPUTED, op.place, rule, jobs)
            setattr(output.untyped_storage(), tags.name, tag)
            if jobs:
                self._scanner.start(jobs, tags.moment.samples, tags.any_output)
        if len(ledger.tape) > (ledger.held_rows if ledger.keeps_calls else MAX_OPEN_ROWS):
            self._before_writing.clear()  # What is still here belongs to ops that raised.
            ledger.settle(wait=ledger.keeps_calls)

    def _record_outputs(self, op: Op, rule: OpRule) -> None:
        schema, place, tags, ledger = op.schema, op.place, self._tags, self._ledger
        early = self._before_writing.pop(place, None) if self._before_writing else None
        if rule.may_be_unknown and self._tag_unknown(op, rule):
            return
        if not any(map(is_float, op.outputs)):
            if type(op.result) is float and not math.isfinite(op.result):
                kind, _ = unusual_scalars((op.result,))
                tags.numbers[kind] = [*filter(None, map(tags.peek, op.inputs))]
            return

        jobs: Jobs = []
        writes = bool(schema.writes)
        updates = writes and place.phase == "optimizer"
        groups, call = early or (self._parents(op, rule, jobs), None)
        if updates and jobs:  # What an update only reads is no updated weight.
            self._scanner.start(jobs, tags.moment.samples)
            jobs = []
        if ledger.keeps_calls and not writes:
            call = ledger.hold_call(op)
        details = SCANNED if call is None else Details(call=call)
        count, name, tag = len(groups), tags.name, None
        # The positions of outputs whose faults show elsewhere, and so need no scan.
        echoes, gradients = rule.statistics, range(0)
        if rule.is_fused_update and op.outputs[0].is_cuda:
            echoes, gradients = range(count, 3 * count), range(count, 2 * count)
        for at, given in enumerate(op.outputs):
            if at in gradients or (output := _readable(given)) is None:
                continue
            parents = groups[at % count]
            if at in echoes and gradients:
                tag = tags.unscanned(output, parents, MOVED, place, rule)  # a momentum
            elif at in echoes and tag is not None:
                setattr(output.untyped_storage(), name, tag)
                continue
            elif schema.results is not None and at >= schema.results:
                tag = tags.unscanned(output, [], MOVED, place, rule)  # working memory, with garbage
            elif rule.reads_scalars:
                position, spare = at % count, not updates
                tag = self._by_arguments(op, rule, output, position, parents, jobs, details, spare)
            else:
                tag = tags.scan(output, parents, COMPUTED, place, rule, jobs, details)
            if updates and tag.tally is not None:
                self._updated_weights.on_host = True
            if writes or (at and hasattr(output.untyped_storage(), name)):
                tags.overwrite(output, tag, place, rule, updates)  # Outputs may share memory.
            else:
                setattr(output.untyped_storage(), name, tag)
        if jobs:
            alarm = self._updated_weights if updates else tags.any_output
            self._scanner.start(jobs, tags.moment.samples, alarm)

    def _parents(self, op: Op, rule: OpRule, jobs: Jobs) -> list[list[Tag]]:
        """The tags that the op reads: a list for each position of a foreach op, or else one."""
        name, generation = self._tags.name, self._ledger.generation
        shared: list[Tag] = []
        lists = []
        for argument in op.reads():
            if type(argument) in _PLAIN:
                try:  # Most tensors come straight from another op, and this is the hottest loop.
                    tag = getattr(argument.untyped_storage(), name, NO_TAG)
                except RuntimeError:
                    tag = NO_TAG
                if tag.clear_until >= generation:
                    shared.append(tag)
                    continue
            elif type(argument) in _NO_TENSORS:
                continue
            elif type(argument) in _LISTS:
                if argument:
                    lists.append(self._read_list(argument, op.place, jobs))
                continue
            is_upload = rule.casts and self._is_upload(argument, op.outputs[0])
            if not is_upload and (found := self._tags.read(argument, op.place, jobs)):
                shared.append(found)
        if not lists:
            return [shared]
        if not op.schema.per_tensor:
            return [shared + [tag for tags in lists for tag in tags if tag]]
        return [[*filter(None, row), *shared] for row in zip(*lists, strict=False)]

    def _read_list(self, tensors: Sequence[Any], place: Place, jobs: Jobs) -> list[Tag | None]:
        name, read, generation = self._tags.name, self._tags.read, self._ledger.generation
        try:
            known = [getattr(tensor.untyped_storage(), name, NO_TAG) for tensor in tensors]
        except (AttributeError, RuntimeError):  # Some are no tensors, or have no storage.
            known = [NO_TAG] * len(tensors)
        return [
            tag if tag.clear_until >= generation else read(tensor, place, jobs)
            for tag, tensor in zip(known, tensors, strict=True)
        ]

    def _is_upload(self, source: object, target: Tensor) -> bool:
        """Whether data that no op made goes to the GPU, where a scan costs less."""
        if not (isinstance(source, Tensor) and source.is_cpu and target.is_cuda):
            return False
        return not can_overflow(source.dtype, target.dtype) and self._tags.peek(source) is None

    def _by_arguments(
        self,
        op: Op,
        rule: OpRule,
        output: Tensor,
        at: int,
        parents: list[Tag],
        jobs: Jobs,
        details: Details,
        may_spare: bool,
    ) -> Tag:
        """The tag of an output of which the op's arguments may tell more, or even enough."""
        tags, sort = self._tags, COMPUTED
        written, large = unusual_scalars(op.args) if float in map(type, op.args) else (0, False)
        if rule.moves:
            if may_spare and not written and is_safe(op, rule, output, large):
                return self._move(op, rule, output, parents, jobs)
            if not (rule.casts and narrows(op, output, at)):
                sort = MOVED
        elif rule.may_be_tame and may_spare and not written and is_tame(op, rule, parents, output):
            return tags.unscanned(output, parents, COMPUTED, op.place, rule)
        if rule.has_pole:
            details = self._with_pole(op, rule, output, at, parents, jobs, details)
        if not written:
            return tags.scan(output, parents, sort, op.place, rule, jobs, details)
        parents = [*parents, *tags.numbers.get(written, ())]
        details = details._replace(written=written)
        tag = tags.scan(output, parents, sort, op.place, rule, jobs, details)
        tag.mark_suspect()
        return tag

    def _move(self, op: Op, rule: OpRule, output: Tensor, parents: list[Tag], jobs: Jobs) -> Tag:
        """The tag of a copy, which is scanned only if its sources may be non-finite."""
        tags = self._tags
        # A copy from the GPU may not have reached the host yet, so it cannot be scanned.
        arriving = rule.casts and output.is_cpu and not source_of(op, 0).is_cpu
        for parent in parents:
            if parent.suspect and not arriving:
                return tags.scan(output, parents, MOVED, op.place, rule, jobs)
        if len(parents) == 1:
            return parents[0]
        if parents or arriving or not (rule.casts and is_float(source_of(op, 0))):
            return tags.unscanned(output, parents, MOVED, op.place, rule)
        return tags.scan(output, [], OUTSIDE, op.place, rule, jobs)  # a batch, now on the GPU

    def _with_pole(
        self,
        op: Op,
        rule: OpRule,
        output: Tensor,
        at: int,
        parents: list[Tag],
        jobs: Jobs,
        details: Details,
    ) -> Details:
        arguments, divisor, probe = op.reads(), None, None
        exponent = arguments[1] if rule.base == "pow" else -1
        pole = isinstance(exponent, int | float) and exponent < 0
        if pole and rule.divisor is not None:
            given = arguments[rule.divisor]
            given = given[at] if type(given) in _LISTS else given
            if not isinstance(given, Tensor):
                pole = given == 0
            elif (stored := _readable(given)) is not None:
                divisor = self._parent_for(stored, parents)
                probed = op.place.phase != "optimizer" and output.dtype is torch.float16
                probe = self._probe(stored, jobs) if probed and not op.schema.writes else None
        return Details(pole=pole, divisor=divisor, probe=probe, call=details.call)

    def _parent_for(self, tensor: Tensor, parents: list[Tag]) -> Tag | None:
        """The parent that is the tensor's tag, or else the scan of a part of what that tags."""
        known = self._tags.peek(tensor)
        if known is None or known in parents:
            return known
        return next((each for each in parents if each.part_of and each.part_of() is known), None)

    def _probe(self, divisor: Tensor, jobs: Jobs) -> Tag:
        """Zero over the divisor, which is NaN where that is zero."""
        quotient, tag = torch.zeros((), dtype=divisor.dtype, device="cpu") / divisor, Tag()
        if quotient.is_cuda:
            jobs.append((quotient, tag))
        else:
            tag.tally = _on_host(quotient)
        return tag

    def _tag_unknown(self, op: Op, rule: OpRule) -> bool:
        """Tag what the op wrote as unknown, if it must not be scanned, and say whether it did."""
        schema, place, tags, tensors = op.schema, op.place, self._tags, op.outputs
        if schema.collective:
            sort, tensors = REMOTE, [*op.inputs, *tensors]
        elif schema.uninitialised:
            sort = UNSET
        elif self._includes(place):
            return False
        else:
            sort = UNCHECKED
        parents = [] if sort is UNSET else [*filter(None, map(tags.peek, op.inputs))]
        for tensor in map(_readable, tensors):
            if tensor is not None:
                tag = tags.unscanned(tensor, parents, sort, place, rule)
                tag.mark_unknown(sort)
                if sort is REMOTE:
                    tags.sent = [*tags.sent[-MAX_IN_FLIGHT:], tag]
                if sort is UNSET and not schema.writes:
                    setattr(tensor.untyped_storage(), tags.name, tag)
                else:
                    tags.overwrite(tensor, tag, place, rule, lasting=False)
        return True

    def _includes(self, place: Place) -> bool:
        assert self._scope is not None
        return self._scope.includes(place.name, place.module, place.phase)

    def _make_rule(self, op: Op) -> OpRule:
        schema = op.schema
        rule = OpRule(op.name, schema.pointwise)
        rule.may_be_unknown = bool(schema.collective or schema.uninitialised or self._scope)
        rule.only_returns = not (rule.may_be_unknown or schema.writes or schema.per_tensor)
        return self._rules.setdefault(schema, rule)
