"""Makes recorded calls again, each on the results of those before it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from opwatch import _torch
from opwatch.bus.dispatch import Bus
from opwatch.discovery.models import to_call_again
from opwatch.steps.recording import BackwardCall, Entry, RootCall, Source
from opwatch.tensors.tree import tensors_in

Made = tuple[Entry, str]
_MISSING = object()


class Playback:
    """It never writes to a tensor of the loop's, and keeps a result only while it is needed.

    `weights` has the run's parameters by id, each with what to use in its place. Those in `stale`
    have been updated since, so no call that reads them is made. Results in `wanted` are kept.
    """

    def __init__(
        self,
        bus: Bus,
        entries: Iterable[Entry],
        weights: Mapping[int, Tensor],
        wanted: Collection[Made],
    ) -> None:
        self.stale: Collection[int] = ()
        #: Some gradient stopped at a tensor whose graph was not recorded.
        self.was_cut = False
        #: The loop's own results may now hold other ranks' gradients, so none of them is used.
        self.is_after_backward = False
        self._bus, self._weights, self._wanted = bus, weights, wanted
        self._results: dict[Entry, dict[str, Tensor]] = {}
        self._leaves: dict[int, Tensor] = {}
        self._loops_memory: set[int] = set()
        self._uses = Counter(source.entry for entry in entries for source in _sources(entry))

    def weight(self, parameter: Tensor) -> Tensor:
        return self._weights.get(id(parameter), parameter)

    def result(self, entry: Entry, key: str) -> Tensor | None:
        return self._results.get(entry, {}).get(key)

    def call(self, entry: Entry) -> Any:
        """Its result, or None if it lacks an argument."""
        tensors = self._arguments(entry)
        result = _MISSING if tensors is None else self._call(entry, tensors)
        self._done_with(entry)
        if result is _MISSING:
            return None
        results = dict(tensors_in(result))
        if not isinstance(entry, RootCall):  # a custom function's are known by their position
            parts = result if isinstance(result, tuple) else (result,)
            results |= {f"#{at}": part for at, part in enumerate(parts) if torch.is_tensor(part)}
        self._results[entry] = results
        self._release(entry)
        return result

    def backward(
        self, entry: BackwardCall, from_zero: bool, prepare: Callable[[list[Tensor]], None]
    ) -> list[Tensor] | None:
        """The scalar losses, or None if the loss could not be computed again."""
        tensors = self._arguments(entry)
        losses = [self._tensor(source) for source in entry.losses]
        remade = any(each.entry in self._results for each in entry.sources)
        if tensors is None or not remade:
            return None
        (roots, *args), kwargs = entry.filled(tensors)
        listed = [roots] if isinstance(roots, Tensor) else list(roots)
        if not all(isinstance(root, Tensor) and root.requires_grad for root in listed):
            return None
        prepare(listed)
        if from_zero:
            torch.autograd.backward(listed, [torch.zeros_like(each) for each in listed], True)
        else:
            torch.autograd.backward(listed, *args, **kwargs)
        self._done_with(entry)
        return [loss.detach() for loss in losses if loss is not None]

    def _call(self, entry: Entry, tensors: Sequence[Tensor]) -> Any:
        function: Callable[..., Any] | None = entry.function
        calls = self._bus.calls
        with ExitStack() as modes:
            if isinstance(entry, RootCall):
                module = entry.module()
                caches = _rewound_caches(entry)
                if module is None or caches is None or self._reads_stale(module):
                    return _MISSING
                if _torch.wrapped_by(module) and (devices := getattr(module, "device_ids", None)):
                    tensors = [tensor.to(devices[0]) for tensor in tensors]  # as DDP would
                module = to_call_again(module)
                _set_training(modes, module, entry.training)
                modes.enter_context(calls.from_site(entry.site, is_root=True))
                args, kwargs = entry.filled(tensors)
                function, kwargs = function or module, kwargs | caches
            else:
                if any(_memory_of(tensors[at]) in self._loops_memory for at in entry.writes):
                    return _MISSING
                modes.enter_context(calls.from_site(entry.site, is_root=False))
                args, kwargs = entry.filled(tensors)
            modes.enter_context(torch.set_grad_enabled(entry.grad_enabled))
            for kind in {"cpu", *entry.autocast, *_torch.autocast_dtypes()}:
                dtype = entry.autocast.get(kind)
                modes.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            if entry.random_before is not None:
                entry.random_before.restore()
            assert function is not None
            return calls.invoke(function, args, kwargs)

    def _arguments(self, entry: Entry) -> list[Tensor] | None:
        with self._bus.suspended():
            found = [self._tensor(source) for source in entry.sources]
        tensors = [tensor for tensor in found if tensor is not None]
        if len(tensors) < len(found) or not entry.has_arguments:
            return None
        self.was_cut |= entry.grad_enabled and any(source.is_cut for source in entry.sources)
        return tensors

    def _tensor(self, source: Source) -> Tensor | None:
        again = None if source.entry is None else self.result(source.entry, source.key)
        kept = None if self.is_after_backward and source.entry else source.intact
        # Something that was not recorded, such as NumPy or a collective, may have changed it.
        if again is not None and (kept is None or _is_close(again, kept)):
            return again
        if kept is None or id(kept) in self.stale:
            return None
        self._loops_memory.add(_memory_of(kept))
        if id(kept) in self._weights:
            return self._weights[id(kept)]
        if not (kept.requires_grad or source.is_cut):
            return kept
        if id(kept) not in self._leaves:  # so that its gradient is not added twice
            self._leaves[id(kept)] = kept.detach().requires_grad_()
        return self._leaves[id(kept)]

    def _reads_stale(self, module: nn.Module) -> bool:
        return bool(self.stale) and any(id(p) in self.stale for p in module.parameters())

    def _done_with(self, entry: Entry) -> None:
        for source in _sources(entry):
            self._uses[source.entry] -= 1
            if source.entry is not None:
                self._release(source.entry)

    def _release(self, entry: Entry) -> None:
        if self._uses[entry] <= 0 and entry in self._results:
            results = self._results[entry]
            self._results[entry] = {k: v for k, v in results.items() if (entry, k) in self._wanted}


def _sources(entry: Entry) -> Sequence[Source]:
    return [*entry.sources, *entry.losses] if isinstance(entry, BackwardCall) else entry.sources


def _rewound_caches(call: RootCall) -> dict[str, Any] | None:
    """Copies of the caches as they were before the call. None if one is gone."""
    copies = {}
    for name, (ref, length) in call.caches.items():
        if (cache := ref()) is None:
            return None
        copies[name] = copy.deepcopy(cache)
        if extra := copies[name].get_seq_length() - length:
            copies[name].crop(-extra)
    return copies


def _set_training(undo: ExitStack, module: nn.Module, training: bool) -> None:
    if module.training != training:
        for each in module.modules():
            undo.callback(setattr, each, "training", each.training)
        module.train(training)


def _memory_of(tensor: Tensor) -> int:
    stored = _torch.stored_values(tensor)
    return 0 if stored is None else stored.untyped_storage().data_ptr()


def _is_close(again: Tensor, kept: Tensor) -> bool:
    one, other = _torch.stored_values(again), _torch.stored_values(kept)
    if one is None or other is None or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not one.is_floating_point():
        return torch.equal(one, other.to(one.device))
    close = torch.isclose(one.float(), other.to(one.device).float(), 1e-2, 1e-4, equal_nan=True)
    return bool(close.all())
