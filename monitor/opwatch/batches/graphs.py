"""torch_geometric's batches, which lay their graphs end to end."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opwatch.batches import values
from opwatch.tensors.containers import dotted, graph_prefix, is_graph


def count(data: Any) -> int | None:
    """None for anything but a batch of graphs."""
    return data.num_graphs if _slices(data) is not None else None


def bounds(data: Any, fields: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each field that has a row for each node or each edge, where the graphs divide it."""
    found = {}
    for name, cuts in (_slices(data) or {}).items():
        nested = cuts.items() if isinstance(cuts, Mapping) else [(None, cuts)]
        for inner, each in nested:
            key = name if inner is None else dotted(graph_prefix(name), inner)
            if key in fields and not isinstance(each, Mapping | list):
                ends = values.as_list(each)
                if "index" not in key and values.count(fields[key]) == ends[-1]:
                    found[key] = ends
    return found


def _slices(data: Any) -> Mapping[Any, Any] | None:
    return getattr(data, "_slice_dict", None) if is_graph(data) else None
