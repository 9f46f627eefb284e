"""Holds the tape until its scans are back, and follows the flow only if one found something."""

from __future__ import annotations

import threading
from collections import deque
from weakref import WeakSet

from torch import Tensor

from opwatch.plugin import (
    Context,
    Op,
    OpCall,
    ReadoutQueue,
    Scanner,
    ScanResults,
    map_tensors,
    tensors_in,
)
from opwatch_plugins.nan_check.flow import Flow, likeliest
from opwatch_plugins.nan_check.tape import Row, Tag, matters, value_of
from opwatch_plugins.nan_check.values import COMPUTED, MOVED, REMOTE, Grade, Origin, Trace, Value

SUSPECT_GENERATIONS = 100
MAX_WAITING = 64
HELD_ROWS = 32
_FAR = 1 << 40


class Ledger:
    """Rows are settled in the order in which they were made, so parents come before children.

    A row is on the `tape` until its scan is collected, and then waits until the result is back.
    """

    def __init__(self, context: Context, strict: bool, max_call_bytes: int) -> None:
        self.scanner = Scanner(context.slots)
        self.flow = Flow()
        self.tape: list[Row] = []
        #: A tag is valid until the generation, usually a step, ends. A weight's tag is valid up
        #: to `last_generation`, which only `restart` passes.
        self.generation, self.last_generation = 0, _FAR
        #: No GPU result is in yet, so any value may be non-finite.
        self.careful = True
        #: In a rerun, births keep their op's inputs for the bundle.
        self.keeps_calls = False
        #: How many ops' inputs are then held until it is known who needs them.
        self.held_rows = HELD_ROWS
        #: The tags of what may be non-finite. While there are none, the tape is dropped unread.
        self.tainted = WeakSet[Tag]()
        #: Under `strict`, the first op output that each origin's value reached, by its order.
        self.outputs: dict[int, Trace] = {}
        #: Overflows that a division made finite, each with the division.
        self.hidden: list[tuple[Trace, Value]] = []
        #: The latest non-finite values that look accidental and went into a collective.
        self.sent: deque[Trace] = deque(maxlen=64)
        self._lock = threading.Lock()  # backward runs on a thread for each device
        self._context, self._strict = context, strict
        self._max_call_bytes = self._call_room = max_call_bytes
        self._waiting = ReadoutQueue[tuple[list[Row], ScanResults]](MAX_WAITING)
        self._held: set[int] = set()  # the memory that the calls of unsettled rows refer to
        self._copied_bytes = 0

    def restart(self, keep_calls: bool = False) -> None:
        """Make every tag invalid, since tensors have changed without ops on the bus."""
        self.generation, self.last_generation = (
            self.last_generation + 1,
            self.last_generation + _FAR,
        )
        self.careful, self.keeps_calls = True, keep_calls and self._max_call_bytes > 0
        if self.keeps_calls:  # A gathered weight is freed as soon as its module has run.
            weights = self._context.named_parameters().values()
            is_sharded = self._context.engine or any(hasattr(p, "full_tensor") for p in weights)
            self.held_rows = 0 if is_sharded else HELD_ROWS
        self._call_room = 2 * self._max_call_bytes

    def close(self) -> None:
        """Start reading the scans so far. Never waits."""
        if self.tape:
            rows, self.tape = self.tape, []
            results = self.scanner.collect()
            self._waiting.put((rows, results), results)

    def settle(self, wait: bool) -> None:
        """Follow the flow as far as results are in, or else to the end."""
        with self._lock:
            self.close()
            for rows, results in self._waiting.take(wait):
                for tag, tally in results.wait():
                    tag.tally = tally
                    self.tainted.add(tag)
                if self.tainted:
                    self._follow(rows)
            if not self._waiting:
                self._held, self._copied_bytes = set(), 0

    def hold_call(self, op: Op) -> OpCall:
        """The op's arguments, which stay as they are until its values are settled."""
        self._held.update(map(_memory_of, op.inputs))
        return OpCall(op.name, op.schema.overload, op.args, op.kwargs)

    def copy_call(self, op: Op) -> OpCall:
        """The same, with a copy of those that the op is about to overwrite."""
        call, inputs = OpCall(op.name, op.schema.overload, op.args, op.kwargs), op.inputs
        if _bytes(inputs) > self._max_call_bytes:
            return call  # `_keep` will refuse it for its size.
        written = {id(tensor) for tensor in op.outputs}
        self._held.update(_memory_of(tensor) for tensor in inputs if id(tensor) not in written)
        self._copied_bytes += _bytes(op.outputs)
        return _copied(call, written)

    def release(self, tensors: list[Tensor]) -> None:
        """Settle first if a call still needs what `tensors` hold, or copies have piled up."""
        piled_up = self._copied_bytes > self._max_call_bytes
        if piled_up or not self._held.isdisjoint(map(_memory_of, tensors)):
            self.settle(wait=True)

    def _follow(self, rows: list[Row]) -> None:
        for row in filter(matters, rows):
            tag, value, scanned = row[0], value_of(row), row[-1].scanned
            if value.tally is not None:
                self._explain(tag, value)
            elif not scanned:
                self.flow.pass_on(value)
                if value.sort is REMOTE and (trace := likeliest(value.traces)):
                    self._note_sent(trace)
            if value.divisor is not None:
                self._check_divisor(value)
            value.parents, value.call = [], None
            if value.traces:
                tag.value = value
                self.tainted.add(tag)
        self.flow.forget_repeats()

    def _explain(self, tag: Tag, value: Value) -> None:
        assert value.tally is not None
        births = self.flow.births
        before = len(births)
        self.flow.explain(value, value.tally)
        value.rule.suspect_until = self.generation + SUSPECT_GENERATIONS
        if tag.valid_until > self.generation:
            tag.mark_suspect()
            value.suspect = True
        if value.call is not None and (new := births[before:]):
            call = self._keep(value.call)
            for origin in new:
                origin.call = call
        is_output = value.sort in (COMPUTED, MOVED) and value.place is not None
        if self._strict and is_output and (trace := likeliest(value.traces)):
            self.outputs.setdefault(trace.origin.order, trace)

    def _note_sent(self, trace: Trace) -> None:
        is_new = not self.sent or self.sent[-1].origin is not trace.origin
        if is_new and trace.grade >= Grade.FAMILIAR and trace.origin.sort is not REMOTE:
            self.sent.append(trace)

    def _check_divisor(self, value: Value) -> None:
        assert value.divisor is not None
        trace, value.divisor = likeliest(value.divisor.traces[1:]), None
        if trace and trace.grade >= Grade.FAMILIAR and _is_overflow(trace.origin):
            self.hidden.append((trace, value))

    def _keep(self, call: OpCall) -> OpCall | str:
        tensors = [tensor for _, tensor in tensors_in((call.args, call.kwargs))]
        size = _bytes(tensors)
        if size > min(self._max_call_bytes, self._call_room):
            return f"its {size / 2**20:,.1f} MiB would pass the size cap"
        self._call_room -= size
        return _copied(call, set(map(id, tensors)), to_host=True)


def _is_overflow(origin: Origin) -> bool:
    return (
        origin.sort is COMPUTED
        and origin.pole is False
        and not (origin.turned or origin.is_written)
    )


def _memory_of(tensor: Tensor) -> int:
    stored = Scanner.readable(tensor)
    try:
        return (tensor if stored is None else stored).untyped_storage().data_ptr()
    except RuntimeError:  # it has no storage of its own
        return 0


def _bytes(tensors: list[Tensor]) -> int:
    stored = [t if (values := Scanner.readable(t)) is None else values for t in tensors]
    return sum(tensor.numel() * tensor.element_size() for tensor in stored)


def _copied(call: OpCall, chosen: set[int], to_host: bool = False) -> OpCall:
    def copy(_: str, tensor: Tensor) -> Tensor:
        if id(tensor) not in chosen or tensor.is_meta:
            return tensor
        return tensor.detach().cpu() if to_host and tensor.is_cuda else tensor.detach().clone()

    args, kwargs = map_tensors((call.args, call.kwargs), copy, copy=True)
    return OpCall(call.name, call.overload, args, kwargs)
