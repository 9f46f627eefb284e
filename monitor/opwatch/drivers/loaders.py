"""Notes the indices that each DataLoader draws, and changes neither its sampler nor its batches."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from opwatch import _torch, patching
from opwatch.batches.collation import CollatorTrial, keeps_order
from opwatch.batches.draws import Draw, RecentDraws, plain_tensors
from opwatch.tensors.containers import is_array

_PENDING = "_opwatch_indices"


def note_indices() -> patching.Undo:
    """Workers are sent their indices early, so a trainer's callback starts this by itself."""
    original = getattr(_torch.LoaderIterator, _torch.NEXT_INDEX)

    def next_index(iterator: Any) -> Any:
        index = original(iterator)
        sampler_pass, task = _torch.next_task(iterator)
        if vars(iterator).get(_PENDING, (None,))[0] is not sampler_pass:
            setattr(iterator, _PENDING, (sampler_pass, {}))
        getattr(iterator, _PENDING)[1][task] = _as_indices(index)
        return index

    return patching.replace(_torch.LoaderIterator, _torch.NEXT_INDEX, next_index)


def note_draws() -> patching.Undo:
    original = _torch.LoaderIterator.__next__

    def next_batch(iterator: Any) -> Any:
        setup = _torch.loader_setup(iterator)
        listeners = [e for e in RecentDraws.listeners() if setup and e.wants(setup.dataset)]
        before, kept = _torch.open_tasks(iterator), list[list[Any]]()
        if setup is None or not listeners or isinstance(setup.collate, CollatorTrial):
            data, listeners = original(iterator), []
        elif setup.has_workers or not setup.collates or keeps_order(setup.collate):
            data = original(iterator)
        else:
            with _torch.collating_with(iterator, _keeping(setup.collate, kept)):
                data = original(iterator)
        indices = _delivered(iterator, before)
        if setup is not None and indices and listeners:
            samples = kept[0] if kept and len(kept[0]) == len(indices) else None
            draw = Draw(setup, indices, samples, plain_tensors(data))
            for each in listeners:
                each.add(draw, data)
        return data

    return patching.replace(_torch.LoaderIterator, "__next__", next_batch)


def _delivered(iterator: Any, before: set[int] | None) -> list[int] | None:
    """Workers may finish out of order, so the batch is that of the task that has just closed."""
    sampler_pass, pending = vars(iterator).get(_PENDING, (None, {}))
    closed = {0} if before is None else before - (_torch.open_tasks(iterator) or set())
    found = [pending.pop(task, None) for task in closed]
    return found[0] if len(found) == 1 and sampler_pass is _torch.next_task(iterator)[0] else None


def _keeping(collate: Callable[[Any], Any], kept: list[list[Any]]) -> Callable[[Any], Any]:
    def keep(samples: Any) -> Any:
        if type(samples) is list:  # A collator may sort the list, and pop keys from its samples.
            kept.append([each.copy() if type(each) is dict else each for each in samples])
        return collate(samples)

    return keep


def _as_indices(index: Any) -> list[int] | None:
    """A copy, since a sampler may reuse its list. None for keys that are not whole numbers."""
    if is_array(index):
        if not getattr(index, "is_cpu", True):
            return None
        index = index.tolist()
    with suppress(TypeError):
        if not isinstance(index, list | tuple | range):
            return [operator.index(index)]
        if all(getattr(each, "is_cpu", True) for each in index[:1]):
            return list(map(operator.index, index))
    return None
