"""Starts copying a loss's terms to the host at its backward, and later reads them as samples'.

Establishing whose each row is takes milliseconds. Most loops keep the samples in the order in which
they were drawn, so once a loop has shown that, it is only checked now and then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opwatch import _torch, patching
from opwatch.batches.arrangement import Arrangement, Evidence
from opwatch.batches.batch import Batch
from opwatch.batches.inputs import Placement
from opwatch.batches.samples import PACKING_KEYS, Sample
from opwatch.bus.suspension import Suspension
from opwatch.gpu.readout import Readout, mark
from opwatch.losses import compiled
from opwatch.losses.eager import Found, Reductions
from opwatch.losses.owners import Owners
from opwatch.losses.samples import SampleLosses, on_host, sample_losses

TRIALS = 2  # passes in which a loop shows its order, at the price of a wait
CHECK_EVERY = 256  # passes
_PATIENCE = 8  # passes in a row without samples' losses, after which only those checks look
_PACKING = set(PACKING_KEYS) - {"attention_mask"}


class Order:
    """What the loop has shown of itself."""

    def __init__(self) -> None:
        self.trials = self.misses = 0
        #: Row r of the model's input is sample r of the batch; and its draw is known to fit that.
        self.keeps_rows = self.keeps_draw = True

    def compare(self, guess: SampleLosses | None, known: SampleLosses | None, probed: bool) -> None:
        if known is None:
            self.keeps_rows &= guess is None
        elif guess is None or (guess.rows, guess.ids) != (known.rows, known.ids):
            self.keeps_rows = False
        else:
            self.keeps_rows &= bool(np.allclose(guess.loss, known.loss, equal_nan=True))
            pairs = list(zip(guess.dataset_indices, known.dataset_indices, strict=True))
            self.keeps_rows &= all(a == b for a, b in pairs if None not in (a, b))
            self.keeps_draw &= not probed or all(a is None or b is not None for a, b in pairs)


class Measurement:
    """Of one pass. It holds no tensor of the loop's, and neither the pass nor its batch."""

    def __init__(
        self,
        found: list[Found],
        evidence: Evidence,
        batch: Batch | None,
        order: Order,
        number: int,
        fail: Callable[[Exception], None],
    ) -> None:
        self._order, self._fail, self._devices = order, fail, set[int]()
        self._terms = [on_host(each.weighted, self._copy) for each in found]
        #: The gradient that has reached each term's node, and under -1 the one above them all.
        self.gradients: dict[int, Readout] = {}
        self._given = _first_input(evidence)
        fields = evidence.fields(batch)
        names = {key.rpartition(".")[2] for key in fields}.union(
            *(c.inputs for c in evidence.calls)
        )
        self._may_guess = order.keeps_rows and self._given is not None and not names & _PACKING
        self._is_checked = not self._may_guess or not number % CHECK_EVERY
        origin = None if batch is None else batch.origin
        needs_values = origin is not None and bool(origin.draws) and not origin.certain
        self._evidence = None
        if self._is_checked or needs_values:
            self._evidence = evidence.copied(batch, self._copy, calls=self._is_checked)
        self._batch = None if batch is None else self._labels_of(batch)
        labels = fields.get("labels")
        is_masked = any(each.term.is_hand_written for each in self._terms)
        has_labels = is_masked and labels and labels.values is not None and not labels.is_float
        self._labels = self._copy(labels.values) if has_labels else None  # type: ignore[union-attr, arg-type]
        self._copied = list(map(mark, self._devices))
        self._read: dict[bool, SampleLosses | None] = {}

    def ready(self) -> bool:
        arrived = all(each.ready() for each in self.gradients.values())
        return arrived and all(each.query() for each in self._copied)

    def read(
        self, exact: bool, size: int, arranged: Callable[[], Arrangement]
    ) -> SampleLosses | None:
        if exact not in self._read:
            for each in self._copied:
                if not each.query():
                    each.synchronize()
            self._read[exact] = None
            try:
                self._read[exact] = (
                    self._of(Owners.established(arranged()))
                    if exact
                    else self._cheaply(size, arranged)
                )
            except Exception as error:
                self._fail(error)
        return self._read[exact]

    def _cheaply(self, size: int, arranged: Callable[[], Arrangement]) -> SampleLosses | None:
        order = self._order
        guess = self._of(self._guess()) if self._may_guess else None
        if is_trial := order.trials < TRIALS:
            order.trials += 1
            known = self.read(True, size, arranged)
        elif self._is_checked and self._evidence is not None:
            known = self._of(
                Owners.established(Arrangement(self._evidence, self._batch, size, False))
            )
        else:
            known = guess if order.keeps_rows else None
        if self._may_guess and (is_trial or self._is_checked):
            order.compare(guess, known, is_trial)
            known = guess if order.keeps_rows and order.keeps_draw else known
        order.misses = order.misses + 1 if known is None else 0
        return known

    def _guess(self) -> Owners | None:
        batch, given = self._batch, self._given
        assert given is not None
        if batch is None:
            return Owners.in_order(given, None, None)
        fields = {} if self._evidence is None else self._evidence.fields(None)
        draw = batch.origin.draw(
            [each.values for each in fields.values() if each.values is not None]
        )
        indices = draw.indices if draw is not None and self._order.keeps_draw else None
        if batch.ids is not None and len(batch.ids) != len(given.rows):
            return None
        fits = indices is not None and len(indices) == len(given.rows)
        return Owners.in_order(given, batch.ids, indices if fits else None)

    def _of(self, owners: Owners | None) -> SampleLosses | None:
        if owners is None:
            return None
        gradients = {at: float(each.wait()) for at, each in self.gradients.items()}
        outer = abs(gradients.get(-1, 1.0)) or 1.0
        terms = [
            replace(each, factor=each.factor * gradients.get(at, outer) / outer)
            for at, each in enumerate(self._terms)
        ]
        return sample_losses(terms, owners, self._labels)

    def _copy(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cuda:
            return tensor.detach().to("cpu", copy=True)
        self._devices.add(tensor.get_device())
        return tensor.detach().to("cpu", non_blocking=True)

    def _labels_of(self, whole: Batch) -> Batch:
        """A batch with nothing but what names its samples."""
        batch, layout = whole.with_data(None), whole.layout
        batch.size, batch.origin = whole.size, whole.origin
        ids = whole.fields.get(layout.sample_id or "") if layout.sample_id else None
        is_on_gpu = isinstance(ids, Tensor) and ids.is_cuda and not ids.is_nested
        if is_on_gpu and not layout.ragged:
            batch.fields = {layout.sample_id or "": self._copy(ids)}  # type: ignore[arg-type]
        else:
            batch.fields, batch.ids = {}, whole.ids
        batch.contents = None
        batch.row_bounds = whole.row_bounds if self._is_checked and not layout.ragged else {}
        return batch


def _first_input(evidence: Evidence) -> Placement | None:
    call = next((each for each in evidence.calls if each.builds_graph), None)
    return None if call is None else Placement.of(call.first, 0, range(call.first.shape[0]), 0)


@cache
def _compile_anew() -> None:
    """What was compiled before the first monitor came returns no terms."""
    _torch.forget_compiled_code()


class Measurer:
    """An error in here costs the samples' losses and one warning, and never the run."""

    def __init__(self, suspended: Suspension, warn: Callable[[str, str], None]) -> None:
        self._suspended, self._warn = suspended, warn
        self._reductions, self._order = Reductions(self._guarded), Order()
        self._undo: patching.Undo | None = None
        self._passes, self._has_failed = 0, False

    def switch(self, on: bool) -> None:
        """Between steps."""
        if on and not self._has_failed:
            if self._undo is None:
                self._undo = patching.replace(*_torch.around_backend(compiled.with_terms))
                _compile_anew()
            self._reductions.start()
        elif self._undo is not None:
            self._undo()
            self._undo = None
            self._reductions.stop()

    def step_over(self) -> None:
        self._reductions.step_over()

    def measure(
        self, roots: Sequence[Tensor], evidence: Evidence, batch: Batch | None
    ) -> Measurement | None:
        """Before the backward from `roots`."""
        self._passes += 1
        is_hopeless = self._order.misses >= _PATIENCE and self._passes % CHECK_EVERY
        if self._undo is None or is_hopeless:
            return None
        with self._guarding():
            found, top = self._reductions.terms_of(roots)
            found = [each for each in found if all(each.weighted.term.shape)]  # an empty selection
            if not found:
                return None
            measurement = Measurement(found, evidence, batch, self._order, self._passes, self._fail)
            if len(found) > 1 or found[0].weighted.term.is_hand_written:
                edges = {at: (each.node, each.slot) for at, each in enumerate(found)}
                for at, (node, slot) in (
                    edges | {-1: top or edges[0]} if found[1:] else edges
                ).items():
                    node.register_prehook(partial(self._note, measurement.gradients, at, slot))
            return measurement
        return None

    @_torch.never_compiled
    def _note(self, into: dict[int, Readout], at: int, slot: int, gradients: Any) -> None:
        if at not in into and (gradient := gradients[slot]) is not None:
            with self._suspended(), self._guarding():
                into[at] = Readout.of(gradient.detach())

    def leave_out(
        self, roots: Sequence[Tensor], arrangement: Arrangement, samples: Sequence[Sample]
    ) -> bool:
        """Have the coming backward give these samples no gradient. False if that cannot be done."""
        owners = Owners.established(arrangement)
        names = zip(owners.names.rows, owners.names.spans, owners.names.indices, strict=True)
        chosen = [
            any(
                s.row == row and (s.span, s.dataset_index) in ((span, index), (None, index))
                for s in samples
            )
            for row, span, index in names
        ]
        is_kept, is_done = ~np.array([*chosen, False]), False
        for weighted, node, _ in self._reductions.terms_of(roots)[0] if any(chosen) else ():
            term = weighted.term
            if (owned := owners.of(term.shape, tuple(term.values.shape))) is not None:
                kept = torch.from_numpy(is_kept[owned.owners]).to(term.values.device)
                kept = kept.view(*kept.shape, *[1] * (len(term.shape) - kept.dim()))
                node.register_hook(partial(_masked, kept.expand(term.shape)))
                is_done = True
        return is_done

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        def guarded(*args: Any) -> None:
            try:
                function(*args)
            except Exception as error:
                self._fail(error)

        return guarded

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, torch.OutOfMemoryError):  # the loop may go on with a smaller batch
            self._has_failed = True
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._warn("sample_losses_stopped", f"samples' losses are no longer measured: {why}")


def _masked(kept: Tensor, gradients: Any, _: Any) -> tuple[Tensor | None, ...]:
    """A loss function's gradient has a further axis, of classes, in the second place."""

    def masked(gradient: Tensor) -> Tensor:
        if gradient.numel() == kept.numel():
            return gradient.where(kept.reshape(gradient.shape), 0)
        return gradient.where(kept.reshape(len(gradient), 1, *gradient.shape[2:]), 0)

    return tuple(None if each is None else masked(each) for each in gradients)
