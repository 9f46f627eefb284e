"""Records a step's model calls, and the few calls that the loop makes between them.

Those are seen through a function mode, which is on only outside models, backward and updates.
Recording never reads a tensor's values, so it never waits for a GPU.
"""

from __future__ import annotations

import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opwatch import _torch
from opwatch.batches.batch import Batch
from opwatch.bus.calls import Arguments, Calls
from opwatch.bus.source import Site, find_site
from opwatch.steps.passes import Pass
from opwatch.steps.recording import (
    MAX_CALLS,
    BackwardCall,
    ClipCall,
    Entry,
    Recording,
    RootCall,
    Source,
)
from opwatch.tensors.rng import RandomState
from opwatch.tensors.tree import tensors_in

_SMALL = 1 << 16  # elements; such a tensor is kept, in case the call that made it cannot be rerun
_CALLS_WITHOUT_GRAPH = 6  # in a row; more are a validation or a generation, and not a teacher's
_RETRY_EVERY = 100  # steps
_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy|gamma|dirichlet|"
    "dropout|gumbel|rrelu|attention|fractional"
)
_NEVER = {
    *("__deepcopy__", "__reduce_ex__", "__setstate__", "__repr__", "__format__", "backward"),
    *("_record_function_enter_new", "_record_function_exit._RecordFunction"),  # the profiler's
}
_HOOKS = {"register_hook", "retain_grad", "requires_grad_"}


class Stretch(Enum):
    """A part of the loop's own code, with the number of calls to follow in it."""

    BEFORE_MODEL = 768
    BEFORE_BACKWARD = 4096
    AFTER_BACKWARD = 256  # more come from going through every parameter, as unscaling does


class Tape(TorchFunctionMode):
    """`open`, `close` and the recording of model calls happen inside a suspension.

    The mode goes on or off the thread's stack when that ends.
    """

    def __init__(self, calls: Calls, current: Callable[[], Pass]) -> None:
        super().__init__()
        #: Whether to follow the loop's own calls. Model calls are recorded all the same.
        self.enabled = False
        self._calls, self._current = calls, current
        self._stretch: Stretch | None = None
        self._calls_left = self._lifts = 0
        self._on_stack = self._in_call = self._saw_compiled = False
        # How often each stretch has been too long lately. Following it costs time and is no use.
        self._too_long: Counter[Stretch] = Counter()
        self._made: dict[int, tuple[weakref.ref[Tensor], Entry, str]] = {}
        self._functions: dict[int, Entry] = {}  # custom autograd functions, by their node's number
        self._has_trained = False  # in this run
        self._had_batch = False  # in this step
        self._has_new_batch = False  # for which no model has been called for training yet
        self._carried: Recording | None = None
        self._differentiated: Pass | None = None  # the step's last pass with a backward
        self._whole: RootCall | None = None  # the call that stands for those made inside it

    # Switching

    def open(self, stretch: Stretch) -> None:
        self.close()
        if self._whole is not None or not self.enabled or self._too_long[stretch] > 1:
            return
        is_full = len(self._current().recording.entries) > 2 * Stretch.BEFORE_BACKWARD.value
        if is_full or (self._saw_compiled and _torch.is_inside_compiled()):
            return
        self._stretch, self._calls_left = stretch, stretch.value

    def after_backward(self, of_pass: Pass) -> None:
        self.open(Stretch.AFTER_BACKWARD)
        self._differentiated = of_pass
        of_pass.gradients_read = None if self._stretch is None else False

    def batch_came(self, batch: Batch) -> None:
        if self._made:  # Its tensors are inputs, even if the loop was seen to make them.
            for tensor in batch.fields.values():
                self._made.pop(id(tensor), None)
        self._had_batch, self._has_new_batch = True, not self._current().call_count
        self.begin_pass()

    def begin_pass(self) -> None:
        """Unless a model has been called for it, nothing so far belongs to the coming pass."""
        current = self._current()
        if not current.call_count:
            current.recording.entries.clear()
            self.open(Stretch.BEFORE_MODEL)
            current.recording.from_start = self._stretch is not None

    def forget_set_up(self) -> None:
        """What a script does before its loop would keep a checkpoint alive through step 0."""
        current = self._current()
        if not (self._has_trained or current.call_count):
            current.recording.entries.clear()
            self._made = {}

    def close(self) -> None:
        if self._stretch is not None:
            self._too_long.pop(self._stretch, None)
        self._stretch = None

    def step_over(self, split: bool) -> None:
        """A step's end may show only when the loop has begun to prepare the next one's inputs."""
        current, self._differentiated = self._current(), None
        prepares = self._stretch is Stretch.BEFORE_MODEL and not current.call_count
        if self._had_batch and not self._has_new_batch:  # the next step starts with its batch
            prepares = False
        self._carried = current.recording if prepares else None
        if not split:
            kept = set(current.recording.entries) if prepares else ()
            self._made = {key: made for key, made in self._made.items() if made[1] in kept}
            self._functions = {}
            if not prepares:
                self.close()

    def next_step(self, enabled: bool, steps_ended: int) -> None:
        carried, self._carried, self.enabled = self._carried, None, enabled
        if steps_ended % _RETRY_EVERY == 0:
            self._too_long.clear()
        if carried is not None:
            self._current().recording = carried
        elif self._stretch is None and not self._had_batch:
            self.begin_pass()
        self._had_batch = self._has_new_batch

    def stop(self) -> None:
        self.enabled, self._made, self._functions = False, {}, {}
        self.close()
        self.lift()

    def yield_to_compiled(self) -> None:
        """Compiled code is about to run. It would be compiled anew under a function mode."""
        if self._on_stack and self._calls.on_training_thread():
            self._saw_compiled = True
            self._give_up()
            self.lift()

    def lift(self) -> None:
        if self._on_stack and not self._in_call:  # else PyTorch is about to put it back
            self._on_stack = False
            _torch.remove_function_mode(self)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For a call of the loop that is none to record, and that suspensions may come inside."""
        if _torch.current_node() is not None:
            yield
            return
        self.lift()
        self._lifts += 1
        try:
            yield
        finally:
            self._lifts -= 1
            self.lower()

    def lower(self) -> None:
        if self._stretch is not None and not (self._on_stack or self._in_call or self._lifts):
            self._on_stack = True
            _torch.add_function_mode(self)

    def _give_up(self) -> None:
        if self._differentiated is not None and not self._differentiated.gradients_read:
            self._differentiated.gradients_read = None
        if self._stretch is Stretch.BEFORE_MODEL:
            self._current().recording.from_start = False
        self._stretch = None

    # Model calls and backward

    def model_call(
        self,
        module: nn.Module,
        arguments: Arguments,
        evaluation: Pass | None,
        recording_pass: Pass,
        again: Callable[..., Any] | None = None,
    ) -> RootCall | None:
        """With `again`, it stands for the model calls inside it, and a rerun calls that."""
        recording = recording_pass.recording
        self._has_new_batch &= evaluation is not None
        self.close()
        if len(recording.calls) == MAX_CALLS and _torch.builds_graph():
            return None
        site = find_site(sys._getframe(1), None) if again is None else None
        source_of = partial(self._source_of, keep=True)
        call = RootCall(module, arguments, source_of, site, self._calls.models.generators(), again)
        call.evaluation, call.is_nested = evaluation, self._whole is not None
        if not call.grad_enabled:
            self._limit_calls_without_graph(recording_pass)
        if evaluation is None and len(recording.calls) < MAX_CALLS:
            recording.calls.append(call)
        if self.enabled and _torch.in_custom_function():  # a reentrant checkpoint
            self._note_custom_function()
        elif self._whole is None and not self._in_call:
            recording.entries.append(call)
        if again is not None:
            self._whole = call
        return call

    def model_returned(self, call: RootCall | None, output: Any, failed: bool) -> None:
        if call is not None:
            call.failed = failed
            call.returned()
            if call in self._current().recording.entries[-1:]:
                self._note_outputs(call, output, ())
            if call is self._whole:
                self._whole = None
        has_trained = self._current().recording.calls
        self.open(Stretch.BEFORE_BACKWARD if has_trained else Stretch.BEFORE_MODEL)

    def backward(self, arguments: Arguments, losses: Sequence[Tensor]) -> None:
        self._has_new_batch, self._has_trained = False, True
        self.close()
        call = BackwardCall(None, arguments, self._source_of, None)
        call.losses = [self._source_of(loss) for loss in losses if loss.numel() == 1]
        self._current().recording.entries.append(call)

    def clipped(
        self,
        function: Callable[..., Any],
        parameters: Sequence[Tensor],
        others: Arguments,
        result: Any,
        site: Site | None,
    ) -> None:
        """One entry stands for the several calls that PyTorch has made for each parameter."""
        if self._stretch is not None and not self._in_call:
            self._add(ClipCall(function, parameters, others, self._source_of, site), result, ())

    def maker_of(self, tensor: Tensor) -> tuple[Entry, str] | None:
        ref, entry, key = self._made.get(id(tensor), (None, None, ""))
        return (entry, key) if ref is not None and entry is not None and ref() is tensor else None

    def still_alive(self) -> set[tuple[Entry, str]]:
        return {(entry, key) for ref, entry, key in self._made.values() if ref() is not None}

    def _limit_calls_without_graph(self, of_pass: Pass) -> None:
        """So that a validation's inputs do not pile up. What they gave now comes from outside."""
        entries = of_pass.recording.entries
        calls = [each for each in entries if isinstance(each, RootCall)]
        without = [each for each in calls if not each.grad_enabled]
        if len(without) >= _CALLS_WITHOUT_GRAPH:
            gone = set(without if len(without) < len(calls) else entries)
            entries[:] = [each for each in entries if each not in gone]
            training = of_pass.recording.calls
            training[1:] = [each for each in training[1:] if each not in gone]
            self._made = {key: made for key, made in self._made.items() if made[1] not in gone}
            of_pass.recording.from_start = False

    # The loop's own calls

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._stretch is None:
            return func(*args, **kwargs)
        self._calls_left -= 1
        if self._calls_left < 0:
            self._too_long[self._stretch] += 1
            self._give_up()
            return func(*args, **kwargs)
        self._in_call = True
        try:
            return self._follow(func, args, kwargs)
        finally:
            self._in_call = False

    def _follow(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if _torch.in_custom_function():
            self._note_custom_function()
            return func(*args, **kwargs)
        if name in ("__get__", "size", "dim", "item", "__len__", "__bool__", "numel"):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor):  # such as `.T` or `.grad`
                if self._differentiated is not None and _is_loops_read(func, sys._getframe(2)):
                    self._differentiated.gradients_read = True
                self._add(self._entry(func, args, kwargs), result, args)
            return result
        sets = name == "__set__" and func.__self__.__name__
        is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
        if name in _NEVER or sets not in (False, "grad", "requires_grad") or is_collective:
            return func(*args, **kwargs)
        if _torch.transforms_are_active():
            return func(*args, **kwargs)

        try:
            given = [tensor for _, tensor in tensors_in((args, kwargs))]
            versions = list(map(_torch.tensor_version, given))
            entry = self._entry(func, args, kwargs)
            if _draws(name):
                own = [each for each in (*args, *kwargs.values()) if type(each) is torch.Generator]
                entry.random_before = RandomState.now(own)
        except Exception:  # Some tensors answer no questions, as a lazy module's weights do.
            entry = None
        if entry is None:
            self._give_up()
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            entry.failed = True
            self._current().recording.entries.append(entry)
            raise
        changes_first = name in _HOOKS or sets == "requires_grad"
        entry.writes = [
            at
            for at, tensor in enumerate(given)
            if _torch.tensor_version(tensor) != versions[at] or (changes_first and not at)
        ]
        is_of_weight = not self._has_trained and given and isinstance(given[0], nn.Parameter)
        if is_of_weight and (entry.writes or not entry.grad_enabled):
            return result  # A model is being built or moved, and may yet be discarded.
        if entry.writes or sets or any(True for _ in tensors_in(result)):
            self._add(entry, result, given)
        return result

    def _entry(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry:
        return Entry(func, (args, kwargs), self._source_of, find_site(sys._getframe(3), None))

    def _add(self, entry: Entry, result: Any, given: Sequence[Any]) -> None:
        self._current().recording.entries.append(entry)
        self._note_outputs(entry, result, given)

    def _note_outputs(self, entry: Entry, result: Any, given: Sequence[Any]) -> None:
        for key, tensor in tensors_in(result):
            if not (isinstance(tensor, nn.Parameter) or any(tensor is each for each in given)):
                self._made[id(tensor)] = weakref.ref(tensor), entry, key

    def _note_custom_function(self) -> None:
        """Its forward is no record of its backward, so the whole of it is one entry."""
        number = _torch.next_node_number() - 1
        if number not in self._functions and (call := _torch.custom_function_call()):
            function, args, kwargs, frame = call
            entry = Entry(function, (args, kwargs), self._source_of, find_site(frame, None))
            entry.random_before = RandomState.now()
            self._functions[number] = entry
            self._current().recording.entries.append(entry)

    def _source_of(self, tensor: Tensor, keep: bool = False) -> Source:
        node, version = tensor.grad_fn, _torch.tensor_version(tensor)
        if _torch.is_transformed(tensor):
            return Source(None, "", None, 0, is_cut=True)
        made = self.maker_of(tensor)
        if made is None and node is not None and _torch.is_custom_node(node):
            function = self._functions.get(_torch.node_number(node))
            made = None if function is None else (function, f"#{tensor.output_nr}")
        if node is None and made is None:
            return Source(None, "", tensor, version)
        is_small = not tensor.is_nested and tensor.numel() <= _SMALL
        if made is not None:
            return Source(*made, tensor if node is None and (keep or is_small) else None, version)
        with _torch.no_dispatch():
            return Source(None, "", tensor.detach() if is_small else None, version, is_cut=True)


def _is_loops_read(func: Any, caller: FrameType) -> bool:
    """Whether it is a `.grad`, other than in PyTorch's own clipping and unscaling."""
    while caller.f_back is not None and caller.f_code.co_name == "__torch_function__":
        caller = caller.f_back  # another mode, such as that of `with torch.device(...)`
    is_pytorchs = caller.f_globals.get("__name__", "").startswith("torch.")
    return getattr(getattr(func, "__self__", None), "__name__", "") == "grad" and not is_pytorchs


@cache
def _draws(name: str) -> bool:
    return _DRAWS.search(name) is not None
