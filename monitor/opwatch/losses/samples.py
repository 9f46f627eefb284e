"""Each sample's loss in one pass, worked out on the host from the terms of the loss."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from opwatch.batches.axes import Fit
from opwatch.batches.samples import Sample
from opwatch.losses.owners import Owned, Owners
from opwatch.losses.terms import Term, Weighted

_IGNORED = -100  # the label of a token that does not count


class _Sums(NamedTuple):
    weighted: Weighted
    owned: Owned
    values: NDArray[Any]
    counts: NDArray[Any]
    #: Of the two above, for each sample.
    total: NDArray[Any]
    counted: NDArray[Any]


class SampleLosses:
    """Arrays and lists with an entry for each sample, or for each document if they are packed."""

    def __init__(
        self, owners: Owners, loss: NDArray[Any], main: _Sums, tokens: _Sums | None, mix: float
    ) -> None:
        self._owners, self._tokens = owners, tokens
        count = (tokens or main).counted
        self._kept: list[int] = np.flatnonzero(count > 0).tolist()
        #: The mean over its counted tokens or elements, and how many those are.
        self.loss: NDArray[np.float64] = loss[self._kept]
        self.count: NDArray[np.int64] = count[self._kept].astype(np.int64)
        names = owners.names
        #: What names it, as in a `Sample`.
        self.rows = [names.rows[at] for at in self._kept]
        self.ids = [names.ids[at] for at in self._kept]
        self.dataset_indices = [names.indices[at] for at in self._kept]
        self.spans = [names.spans[at] for at in self._kept]
        #: It comes from a classifier's loss function, such as cross-entropy.
        self.is_categorical = main.weighted.term.is_categorical
        heaviest = main.weighted.term.heaviest
        #: The largest weight that its loss function gives to a class, and at least 1.
        self.class_weight = 1.0 if heaviest is None else max(float(heaviest), 1.0)
        #: The factors of the loss's other terms, summed and relative to that of its main term.
        self.mix = mix

    def by_row(self) -> torch.Tensor:
        """A value for each row of the batch. That of a row in which nothing counts is 0."""
        size = 1 + max(row or 0 for row in self._owners.names.rows)
        rows = [row or 0 for row in self.rows]
        total, count = (np.bincount(rows, e, size) for e in (self.loss * self.count, self.count))
        return torch.from_numpy(total / np.maximum(count, 1)).float()

    def sample(self, at: int) -> Sample:
        """It has its content and text only if the losses were asked for as `exact`."""
        row, rows = self.rows[at], self._owners.rows
        if rows is None or row is None:
            return Sample(row, self.ids[at], self.dataset_indices[at])
        bounds = self._owners.names.bounds[self._kept[at]]
        found = (s for s, start, _ in rows.documents(row) if bounds is None or start == bounds[0])
        return next(found)._replace(text=rows.text(row, bounds))

    def worst_tokens(self, at: int, most: int) -> list[tuple[int, float, str | None]]:
        """For each: its place in the row, its loss, and the text from there to the next token."""
        tokens, row, rows = self._tokens, self.rows[at], self._owners.rows
        if tokens is None or tokens.owned.positions is None:
            return []
        own = (tokens.owned.owners == self._kept[at]) & (tokens.counts > 0)
        places = tokens.owned.positions[own]
        counts = np.bincount(places, tokens.counts[own])
        sign = math.copysign(1, tokens.weighted.factor)
        losses = sign * np.bincount(places, tokens.values[own]) / np.maximum(counts, 1)
        worst = [place for place in np.argsort(-losses).tolist() if counts[place]][:most]
        is_known = rows is not None and row is not None and not rows.origin.prompts
        texts = [rows.text(row, (p, p + 2)) if is_known else None for p in worst]  # type: ignore[union-attr, arg-type]
        return [(p, float(losses[p]), text) for p, text in zip(worst, texts, strict=True)]


def sample_losses(
    terms: Sequence[Weighted], owners: Owners, labels: torch.Tensor | None
) -> SampleLosses | None:
    """The tensors are on the host. None unless some term has an axis of samples."""
    fitting = [each for weighted in terms if (each := _sums(weighted, owners, labels)) is not None]
    # A loss that is computed in chunks has no term with all of a sample's tokens.
    chunks = Counter(w.term.op for w in terms if not w.term.is_mean and w.term.counted is not None)
    fitting = [
        each
        for each in fitting
        if each.owned.fit is Fit.ROWS_AND_TOKENS
        or (chunks[each.weighted.term.op] < 2 and (each.owned.fit is Fit.ROWS or len(terms) == 1))
    ]
    if not fitting:
        return None
    main = max(fitting, key=lambda each: (each.owned.fit, not each.weighted.term.is_hand_written))
    with np.errstate(all="ignore"):
        if len(fitting) == 1:
            loss = math.copysign(1, main.weighted.factor) * main.total / main.counted
        else:
            loss = sum(map(_share, fitting), np.zeros(len(main.counted))) / main.counted
            if main.weighted.term.is_mean or main.weighted.is_divided:
                loss *= main.counted.sum()
    tokens = main if main.owned.positions is not None and _is_by_token(main) else None
    if tokens is None and main.weighted.tokens is not None:
        inner = _sums(Weighted(main.weighted.tokens), owners, None)
        tokens = inner if inner is not None and inner.owned.fit is Fit.ROWS_AND_TOKENS else None
    others = sum(abs(each.factor) for each in terms if each is not main.weighted)
    losses = SampleLosses(owners, loss, main, tokens, others / (abs(main.weighted.factor) or 1))
    return losses if len(losses.loss) else None


def _is_by_token(sums: _Sums) -> bool:
    """The second axis of an image has channels."""
    return len(sums.weighted.term.shape) < 4


def _share(sums: _Sums) -> NDArray[Any]:
    """What each sample adds to the loss through this term."""
    term = sums.weighted.term
    elements = math.prod(term.shape) if term.counted is None else sums.counts.sum()
    share: NDArray[Any] = sums.weighted.factor * sums.total / (elements if term.is_mean else 1)
    return share


def _sums(weighted: Weighted, owners: Owners, labels: torch.Tensor | None) -> _Sums | None:
    term = weighted.term
    values = term.values.double().numpy()
    if (owned := owners.of(term.shape, values.shape)) is None:
        return None
    counts = _counts(weighted, values, owned, labels)
    size, flat = len(owners.names.rows), owned.owners.ravel()
    total, count = (np.bincount(flat, e.ravel(), size + 1)[:size] for e in (values, counts))
    return _Sums(weighted, owned, values, counts, total, count)


def _counts(
    weighted: Weighted, values: NDArray[Any], owned: Owned, labels: torch.Tensor | None
) -> NDArray[Any]:
    term = weighted.term
    if term.counted is not None:
        return term.counted.numpy()
    each = math.prod(term.shape) // max(values.size, 1)
    if not term.is_hand_written or owned.fit is not Fit.ROWS_AND_TOKENS:
        return np.full(values.shape, each)
    # A hand-written mask leaves zeros. So does a token that is certain, unless a mask tells.
    masks = [] if weighted.tokens is None else [weighted.tokens.counted]
    if labels is not None and labels.dim() == 2:
        shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)
        masks += [part != _IGNORED for part in (labels[:, 1:], labels, shifted)]
    used = values != 0
    for mask in (m.numpy() for m in masks if m is not None and m.numel() == values.size):
        mask = mask.reshape(values.shape)
        if not (used & ~mask).any() and (mask.all() <= used.all()):
            return mask * each  # type: ignore[no-any-return]
    return used * each  # type: ignore[no-any-return]


def on_host(weighted: Weighted, copy: Any) -> Weighted:
    def moved(term: Term) -> Term:
        parts = {name: getattr(term, name) for name in ("values", "counted", "heaviest")}
        return replace(term, **{name: copy(t) for name, t in parts.items() if t is not None})

    tokens = None if weighted.tokens is None else moved(weighted.tokens)
    return replace(weighted, term=moved(weighted.term), tokens=tokens)
