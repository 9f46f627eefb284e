"""Puts what is known of a bad step into a finding."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opwatch.plugin import Context, Finding, Pass, Place, Sample, Scanner, Tally
from opwatch_plugins.nan_check.causes import cause_of, dtype_name
from opwatch_plugins.nan_check.damage import Damage, DamageCheck
from opwatch_plugins.nan_check.rows import samples_in, samples_on_path
from opwatch_plugins.nan_check.values import NAN, NEGINF, Grade, Origin, Trace

MAX_LISTED_TENSORS = 20
MAX_LISTED_SAMPLES = 1024
MAX_LISTED_SPANS = 8
_GIVEN = "the value was there before the model read it"
_CONSTANT = "the code spells the value out here, or takes it from Python or NumPy"
_VALUES = (math.nan, math.inf, -math.inf)


class BadInput(NamedTuple):
    """A non-finite tensor that the model was given."""

    label: str
    tensor: Tensor
    tally: Tally
    of_pass: Pass | None
    key: str | None = None

    def samples(self) -> list[Sample]:
        if self.of_pass is None or self.tensor.is_nested or self.tensor.is_sparse:
            return []
        return samples_in(self.of_pass, self.tensor.shape, self.tally, self.key)


class Describer:
    def __init__(self, context: Context, check: DamageCheck) -> None:
        self._context, self._check = context, check

    def traced(
        self, trace: Trace, damage: Sequence[Damage], passes: Sequence[Pass], step: int | None
    ) -> tuple[Finding, Pass | None]:
        """`damage` starts with the tensor that `trace` led to, if it led to any."""
        origin, place = trace.origin, trace.origin.place
        of_pass = next((p for p in passes if p.number == origin.moment.pass_number), None)
        fields = _tensor_fields(origin.dtype, origin.shape, origin.tally)
        fields |= {"cause": cause_of(origin), "kind": _kind(origin.kind)}
        guilty = samples_on_path(of_pass, trace) if of_pass else []
        if place is None or (origin.is_input and (damage or not origin.is_written)):
            fields |= {"phase": "input", "source": place and place.source, "cause": _GIVEN}
            if (found := self._find_input(origin, damage, passes, of_pass)) is not None:
                fields |= _input_fields(found)
                on_path = guilty if found.of_pass is of_pass else []
                of_pass, guilty = found.of_pass, _narrowed(found.samples(), on_path)
            elif place is not None and _is_constant(origin, damage):
                fields |= _place_fields(place) | {"cause": _CONSTANT}
                if origin.moment.before_model:
                    fields |= {"phase": "backward", "tensor": damage[0].to.name}
            elif origin.place is not None and not origin.is_written:
                fields["note"] = f"it was first read by {origin.place.name}"
        else:
            fields |= _place_fields(place) | _named_tensor(place, damage)
            if trace.grade < Grade.FAMILIAR and damage:
                fields["note"] = "the infinity looked like a mask, but nothing masked it out"
        step = self._context.step if step is None else step
        if fields["phase"] == "optimizer":
            step, of_pass = origin.moment.step, None
        elif origin.moment.step < step and fields["phase"] != "input":
            fields["note"] = f"it was born in step {origin.moment.step}"
        finding = Finding(
            step=step,
            rank=self._context.rank,
            path=[_hop(each) for each in trace.path],
            damage=_labels(damage),
            **fields,
            **(_samples(of_pass, guilty, passes) if of_pass else {}),
        )
        return finding, of_pass

    def untraced(
        self, damage: Sequence[Damage], passes: Sequence[Pass]
    ) -> tuple[Finding, Pass | None]:
        """No op is known, so the first bad tensor has to stand for the birth."""
        first, tally = damage[0]
        fields = _guarded_fields(damage[0])
        fields["phase"] = "backward" if first.role == "param_grad" else "forward"
        of_pass = first.of_pass or (passes[0] if len(passes) == 1 else None)
        has_rows = of_pass is not None and first.role in ("loss", "output")
        guilty = samples_in(of_pass, fields["shape"], tally) if of_pass and has_rows else []
        inputs = [each for p in ([of_pass] if of_pass else passes) for each in self._given(p)]
        if found := next((each for each in inputs if not _may_be_mask(each.tally)), None):
            fields |= _input_fields(found) | {"phase": "input", "kind": _worst(found.tally)}
            fields["cause"] = "the batch holds the value, unless the model masks that out"
            of_pass, guilty = found.of_pass, found.samples()
        samples = _samples(of_pass, guilty, passes) if of_pass else _all_samples(passes)
        context = self._context
        finding = Finding(
            step=context.step, rank=context.rank, damage=_labels(damage), **fields, **samples
        )
        return finding, of_pass

    def ruined(self, damage: Sequence[Damage], updated_in: int | None) -> Finding:
        """Parameters or optimizer state are bad, after the update of a step or before any."""
        overflowed = (d for d in damage if d.to.role == "state" and not d.tally.counts[NAN])
        first = next(overflowed, damage[0])  # a NaN in the parameter comes of that
        fields = _guarded_fields(first)
        if updated_in is None:
            fields |= {"phase": "input", "cause": _GIVEN}
        else:
            what = "parameter" if first.to.role == "param" else "optimizer's state"
            cause = f"an update with finite gradients left the value in the {what}"
            fields |= {"phase": "optimizer", "cause": cause}
            if damage[0].to.role == "state":  # and no parameter is bad yet
                fields["note"] = "state is not checked at every step, so an earlier one may be it"
        step = self._context.step if updated_in is None else updated_in
        return Finding(step=step, rank=self._context.rank, damage=_labels(damage), **fields)

    def _find_input(
        self, origin: Origin, damage: Sequence[Damage], passes: Sequence[Pass], of_pass: Pass | None
    ) -> BadInput | None:
        if damage and damage[0].is_lasting:
            return BadInput(damage[0].to.label, damage[0].to.tensor, damage[0].tally, None)
        given = [each for p in ([of_pass] if of_pass else passes) for each in self._given(p)]
        own = [*self._check.parameters(), *self._check.buffers()]
        tallies = self._check.count([each.tensor for each in own])
        held = [
            BadInput(g.label, g.tensor, t, None) for g, t in zip(own, tallies, strict=True) if t
        ]
        options = [each for each in (*given, *held) if each.tally.counts[origin.kind]]
        same = (
            each
            for each in options
            if each.tally.counts == origin.tally.counts
            and each.tensor.numel() == origin.shape.numel()
        )
        # An op may have read only a part, or have written the value before the batch was cut.
        return next(same, options[0] if len(options) == 1 else None)

    def _given(self, of_pass: Pass) -> Iterator[BadInput]:
        prefix = "batch:" if of_pass.batch is not None and of_pass.batch.fields else "input:.#"
        tensors = {key: each for key, each in of_pass.fields.items() if torch.is_tensor(each)}
        tallies = self._check.count(list(tensors.values()), of_pass.size or 0)
        for (key, tensor), tally in zip(tensors.items(), tallies, strict=True):
            if tally is not None:
                yield BadInput(f"{prefix}{key}".rstrip(":"), tensor, tally, of_pass, key)


def owner_of(label: str) -> str | None:
    """The module of a parameter, its gradient or state, or a buffer."""
    role, _, name = label.partition(":")
    depth = {"param": 1, "param_grad": 1, "buffer": 1, "state": 2}.get(role)
    return None if depth is None else ".".join(name.split(".")[:-depth]) or None


def _is_constant(origin: Origin, damage: Sequence[Damage]) -> bool:
    """`x[0] = nan` makes its number a tensor with no op. Before the model, that is input."""
    into_gradient = bool(damage) and all(each.to.role == "param_grad" for each in damage)
    return not origin.shape and (into_gradient or not origin.moment.before_model)


def _name(label: str) -> str:
    role, _, name = label.partition(":")
    if role == "state":
        return name.rpartition(".")[0]
    return name if role in ("param", "param_grad", "buffer") else label


def _kind(kind: int) -> str:
    return "nan" if kind == NAN else "inf"


def _worst(tally: Tally) -> str:
    return "nan" if tally.counts[NAN] else "inf"


def _may_be_mask(tally: Tally) -> bool:
    return tally.kinds == 1 << NEGINF


def _labels(damage: Sequence[Damage]) -> list[str]:
    return list(dict.fromkeys(each.to.label for each in damage))[:MAX_LISTED_TENSORS]


def _hop(place: Place) -> dict[str, str | None]:
    return {"op": place.name, "phase": place.phase, "module": place.module, "source": place.source}


def _place_fields(place: Place) -> dict[str, Any]:
    forward = place.forward and place.forward.name
    return _hop(place) | {"library_source": place.library_source, "forward_op": forward}


def _named_tensor(place: Place, damage: Sequence[Damage]) -> dict[str, Any]:
    """The parameter or buffer that the guilty op was working out."""
    labels = [each.to.label for each in damage if each.to.name is not None]
    if place.phase == "optimizer" and labels:
        return {"tensor": _name(labels[0]), "module": owner_of(labels[0])}
    role = "param_grad:" if place.phase == "backward" else "buffer:"
    if place.phase == "forward" and damage and damage[0].to.role != "buffer":
        return {}
    own = (x for x in labels if x.startswith(role) and owner_of(x) == place.module)
    return {"tensor": next(map(_name, own), None)}


def _tensor_fields(dtype: torch.dtype, shape: Sequence[int], tally: Tally) -> dict[str, Any]:
    return {
        "dtype": dtype_name(dtype),
        "shape": list(shape),
        "counts": dict(zip(("nan", "posinf", "neginf"), tally.counts, strict=True)),
        "indices": [_unravel(index, shape) for index, _ in tally.first],
        "values": [_VALUES[kind] for _, kind in tally.first],
    }


def _stored_fields(label: str, tensor: Tensor, tally: Tally) -> dict[str, Any]:
    stored = Scanner.readable(tensor)
    assert stored is not None
    names = {"tensor": _name(label), "module": owner_of(label)}
    return _tensor_fields(stored.dtype, stored.shape, tally) | names


def _guarded_fields(damage: Damage) -> dict[str, Any]:
    fields = _stored_fields(damage.to.label, damage.to.tensor, damage.tally)
    if not damage.is_lasting:
        fields["module"] = None  # the value may have been born anywhere
    return fields | {"kind": _worst(damage.tally)}


def _input_fields(found: BadInput) -> dict[str, Any]:
    return _stored_fields(found.label, found.tensor, found.tally)


def _unravel(index: int, shape: Sequence[int]) -> list[int]:
    return [index // math.prod(shape[at + 1 :]) % size for at, size in enumerate(shape)]


def _narrowed(in_input: list[Sample], on_path: list[Sample]) -> list[Sample]:
    """The model may mask some of an input's bad values, such as missing labels."""
    rows = {each.row for each in on_path}
    return [each for each in in_input if each.row in rows] or in_input or on_path


def _samples(of_pass: Pass, guilty: list[Sample], passes: Sequence[Pass]) -> dict[str, Any]:
    named = guilty or of_pass.samples()
    fields = _names(named) | {"batch": list(passes).index(of_pass)}
    shown = [each for each in guilty if each.span or each.text][:MAX_LISTED_SPANS]
    return fields | {"whole_batch": not guilty and len(named) > 1, "spans": list(map(_span, shown))}


def _all_samples(passes: Sequence[Pass]) -> dict[str, Any]:
    """Rows are numbered through all the step's batches."""
    named: list[Sample] = []
    for each in {id(each.batch or each): each for each in passes}.values():
        before = len({sample.row for sample in named} - {None})
        named += [s if s.row is None else s._replace(row=s.row + before) for s in each.samples()]
    return _names(named) | {"whole_batch": bool(named), "contents": []}


def _names(samples: Sequence[Sample]) -> dict[str, Any]:
    distinct = {(s.row, s.id, s.dataset_index): s for s in samples}.values()
    with_ids = [each for each in distinct if each.id is not None]
    by_name = {s.id: s for s in with_ids} or {s.row: s for s in distinct if s.row is not None}
    names = list(by_name)[:MAX_LISTED_SAMPLES]
    contents = [by_name[name].content for name in names]
    datasets = {each.dataset for each in distinct} - {None}
    indices = [each.dataset_index for each in distinct if each.dataset_index is not None]
    # Some rows of a collator of the user's may have no index, and the others are not the answer.
    has_all = len(indices) == len(distinct) or any(each.row is None for each in distinct)
    is_indexed = has_all and len(datasets) == 1
    return {
        "samples": names,
        "named_by": None if not names else "id" if with_ids else "row",
        "contents": [] if None in contents else contents,
        "dataset_indices": list(dict.fromkeys(indices))[:MAX_LISTED_SAMPLES] if is_indexed else [],
        "dataset": datasets.pop() if is_indexed else None,
    }


def _span(sample: Sample) -> dict[str, Any]:
    start, stop = sample.span or (None, None)
    where = {"row": sample.row, "dataset_index": sample.dataset_index}
    return where | {"start": start, "stop": stop, "text": sample.text}
