"""Finds the drawn samples in their batch, since a collator may sort, stack, drop or join them."""

from __future__ import annotations

import copy
import gc
import io
import socket
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from opwatch.batches.draws import Draw
from opwatch.batches.evidence import equal_rows, is_plain, row_bytes
from opwatch.tensors.containers import children, dotted, is_list

_TIMEOUT_S = 30
_MAX_SEARCHED = 512  # samples, each of which is looked for in each row
_HOPS, _MAX_ITEMS, _MAX_HELD = 4, 256, 10_000  # of the search for what a fork would share
_VALUES_A_ROW = 4096  # of an image, say

Leaves = Mapping[str, Tensor]


class Collation(NamedTuple):
    #: For each row of the batch, its sample's place in the draw, if that is known.
    samples: Sequence[int | None]
    #: The fields that have the rows along their second axis.
    sequence_first: frozenset[str] = frozenset()
    #: Where the samples divide, if they lie end to end: along the one row, or the first axis.
    bounds: Sequence[int] | None = None

    @property
    def is_complete(self) -> bool:
        return None not in self.samples


def keeps_order(collate: Callable[..., Any]) -> bool:
    return collate is default_collate or type(collate).__module__.startswith("torch_geometric.")


def collation_of(draw: Draw, fields: Leaves, probes: bool = True) -> Collation | None:
    """`fields` are on the host. If it `probes`, it may start a loader's worker, which is slow."""
    count = len(draw.indices)
    if not draw.loader.collates or keeps_order(draw.loader.collate):
        return Collation(range(count))
    found = None if draw.samples is None else _locate(fields, list(map(_leaves, draw.samples)))
    if not probes or (found is not None and found.is_complete):
        return found
    return _probe_in_worker(draw, fields) or found


def _probe_in_worker(draw: Draw, fields: Leaves) -> Collation | None:
    """In a process of its own, so that the state of the data set and the collator stays as it is.

    A data set that has no workers is not read there: it might share the position of an open file.
    """
    setup = draw.loader
    if draw.samples is None and (not setup.has_workers or _reaches_outside(setup.dataset)):
        return None
    if _reaches_outside(setup.collate):
        return None
    source, keys = setup.dataset, draw.indices
    if draw.samples is not None:
        source, keys = draw.samples, list(range(len(draw.samples)))
    # The user's code runs here, in a way that it may not expect.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        [found] = DataLoader(
            source,
            batch_sampler=[keys],
            collate_fn=CollatorTrial(setup.collate, fields),
            num_workers=1,
            timeout=_TIMEOUT_S,
            worker_init_fn=setup.worker_init,
            multiprocessing_context=setup.start_method if setup.has_workers else "fork",
            generator=torch.Generator(),
        )
        return found  # type: ignore[no-any-return]
    return None


def _reaches_outside(user: object) -> bool:
    """Whether it holds something that another process would change for this one too."""
    level = [user]
    for _ in range(_HOPS):
        level = list(islice((part for each in level for part in _held_by(each)), _MAX_HELD))
        if any(map(_is_shared, level)):
            return True
    return False


def _held_by(holder: object) -> list[Any]:
    if isinstance(holder, FunctionType):  # and not its module's globals
        return list(holder.__closure__ or ())
    is_long = type(holder) in (list, tuple, dict, set) and len(holder) > _MAX_ITEMS  # type: ignore[arg-type]
    return [] if is_long or isinstance(holder, type | ModuleType) else gc.get_referents(holder)


def _is_shared(held: object) -> bool:
    kind = type(held)
    is_handle = issubclass(kind, io.IOBase | socket.socket)
    return is_handle or str(kind.__module__).startswith("multiprocessing.")


@dataclass
class CollatorTrial:
    """Stands in for a collator, and tries it on the samples to see where it puts them."""

    collate: Callable[[Any], Any]
    fields: Leaves

    def __call__(self, samples: list[Any]) -> Collation | None:
        found = _locate(self.fields, list(map(_leaves, samples)))
        if found is not None and found.is_complete:
            return found
        if self._lists_in_order(samples) and self._lists_in_order(samples[::-1]):
            return Collation(range(len(samples)))
        alone = [self._collated([sample]) for sample in samples]
        found = _locate(self.fields, alone, collated=True) or found
        if found is not None and found.is_complete:
            return found
        # Samples that are augmented at random cannot be found again. But a collator that puts
        # them in the same places in either order goes by their order alone.
        again = self._collated(samples)
        forward = _locate(again, alone, collated=True)
        backward = _locate(self._collated(samples[::-1]), alone[::-1], collated=True)
        if forward is None or forward != backward or not forward.is_complete or forward.bounds:
            return found
        sizes = (each.shape[key in forward.sequence_first] for key, each in self.fields.items())
        return forward if len(forward.samples) in sizes else found

    def _lists_in_order(self, samples: list[Any]) -> bool:
        """Whether the batch is, or has, a list of the samples themselves or of a part of each."""
        given = copy.deepcopy(samples)
        parts = [[each, *(children(each) or {}).values()] for each in given]
        owners = Counter(key for each in parts for key in set(map(id, each)))
        own = [{id(part) for part in each if owners[id(part)] == 1} for each in parts]
        made = self.collate(given)
        return any(
            is_list(items)
            and len(items) == len(own)
            and all(id(item) in ids for item, ids in zip(items, own, strict=True))
            for items in (made, *(children(made) or {}).values())
        )

    def _collated(self, samples: list[Any]) -> Leaves:
        return _leaves(self.collate(copy.deepcopy(samples)))


def _leaves(value: Any, key: str = "") -> dict[str, Tensor]:
    """The numbers in a sample, as tensors."""
    is_row = is_list(value) and len(value) and isinstance(value[0], int | float)
    if is_row or isinstance(value, Tensor | np.ndarray | np.number | int | float):
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
            tensor = torch.atleast_1d(tensor.detach().cpu())
            return {key: tensor} if is_plain(tensor) else {}
    items = (children(value) or {}).items()
    return {k: v for name, item in items for k, v in _leaves(item, dotted(key, name)).items()}


def _locate(fields: Leaves, samples: Sequence[Leaves], collated: bool = False) -> Collation | None:
    """Every field that shows the samples narrows down whose each row can be."""
    options: dict[int, list[set[int]]] = {}  # by the number of rows
    second = defaultdict[int, set[str]](set)
    joined = None
    for key, field, parts in _pairs(fields, samples, collated):
        joined = joined or _joined(field, parts)
        found = [_holders(field, parts, axis, collated) for axis in range(min(field.dim(), 2))]
        for axis, holders in enumerate(found):
            if holders is not None:
                before = options.get(rows := len(holders), holders)
                options[rows] = [a & b for a, b in zip(before, holders, strict=True)]
                second[rows] |= {key} if axis else set()
                break
    count = len(samples)
    if joined is not None and (len(joined.samples) == 1 or options.keys() <= {count}):
        return joined
    if not options:
        return None
    rows = count if count in options else next(iter(options))
    return Collation(_settle(options[rows], rows == count), frozenset(second[rows]))


def _pairs(
    fields: Leaves, samples: Sequence[Leaves], collated: bool
) -> Iterator[tuple[str, Tensor, list[Tensor]]]:
    """Each field, with each part of the samples that it may be made of."""
    shared = [name for name in samples[0] if all(name in each for each in samples)]
    for key, field in fields.items():
        for name in [key] if key in shared else [] if collated else shared:
            parts = [each[name] for each in samples]
            if field.is_floating_point() or not parts[0].is_floating_point():
                yield key, field, [part.to(field.dtype) for part in parts]


def _joined(field: Tensor, parts: list[Tensor]) -> Collation | None:
    """For a field in which samples of any length lie end to end, in their order."""
    is_one_row = len(field) == 1 < len(parts) and field.dim() > 1
    flat = field[0] if is_one_row else field
    each = flat[0].numel()
    ends = list(accumulate((part.numel() for part in parts), initial=0))
    if len(flat) == len(parts) or ends[-1] > flat.numel() or any(end % each for end in ends):
        return None
    if not is_one_row and ends[-1] != flat.numel():
        return None
    whole = torch.cat([part.flatten() for part in parts])
    if row_bytes(flat.flatten()[None, : ends[-1]]) != row_bytes(whole[None]):
        return None
    if not is_one_row and len({part.numel() for part in parts}) == 1 and whole.min() == whole.max():
        return None  # a constant shows nothing
    rows: Sequence[int] = [0] if is_one_row else range(len(parts))
    return Collation(rows, bounds=[end // each for end in ends])


def _holders(
    field: Tensor, parts: list[Tensor], axis: int, collated: bool
) -> list[set[int]] | None:
    """For each row, the samples that it holds. None if some row holds none."""
    rows = field.movedim(axis, 0)
    rows = rows.reshape(len(rows), -1)
    if collated and any(part.dim() != field.dim() for part in parts):
        return None
    pieces = [
        (at, piece.flatten())
        for at, part in enumerate(parts)
        for piece in (part.unbind(axis) if collated else [part])
    ]
    width = rows.shape[1]
    if all(len(piece) == width for _, piece in pieces):
        equal = equal_rows(rows, torch.stack([piece for _, piece in pieces]))
        holders = [{pieces[at][0] for at in each} for each in equal]
    elif width == 1 or len(pieces) > _MAX_SEARCHED or all(len(p) == 1 for _, p in pieces):
        return None
    else:  # padded, cut short, or put after a prompt
        width = min(width, _VALUES_A_ROW) if field.dim() > 2 else width
        wanted = [(at, row_bytes(piece[None, :width])[0]) for at, piece in pieces]
        holders = [{at for at, text in wanted if text in row} for row in row_bytes(rows[:, :width])]
    shows_all = len(rows) < len(parts) or len(set().union(*holders)) == len(parts)
    if len(rows) < len(parts) and any(len(each) > 1 for each in holders):
        return None  # rows that pack several samples, unlike those left when some are dropped
    return holders if all(holders) and shows_all else None


def _settle(options: list[set[int]], one_each: bool) -> list[int | None]:
    """A short sample may also be found in a longer one's row, but it has a row of its own."""
    while one_each:
        taken = {min(each) for each in options if len(each) == 1}
        left = [each if len(each) == 1 else each - taken for each in options]
        one_each, options = left != options, left
    return [min(each) if len(each) == 1 else None for each in options]
