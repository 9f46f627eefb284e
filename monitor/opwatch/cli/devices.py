"""`opwatch devices`."""

import json
import sys
from typing import Annotated, Any

import typer


def devices(
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list instead.")] = False,
) -> None:
    """Show each GPU that PyTorch can see."""
    from opwatch.gpu import facts

    described = facts.describe_devices()
    if as_json:
        print(json.dumps(described, indent=2))
    elif described:
        print("\n\n".join(map(render_device, described)))
    if not described:
        print(f"No GPU is visible: {facts.why_no_gpu()}.", file=sys.stderr if as_json else None)


def render_device(device: dict[str, Any]) -> str:
    free, total = (
        "unknown" if device[key] is None else f"{device[key] / 2**30:.1f} GiB"
        for key in ("free_memory", "total_memory")
    )
    rows = {
        "compute capability": device["compute_capability"],
        "multiprocessors": (
            f"{device['multiprocessors']}, with {device['threads_per_multiprocessor']} threads each"
        ),
        "tensor cores": "yes" if device["tensor_cores"] else "no",
        "CUDA": f"driver {device['driver_version']}, runtime {device['runtime_version']}",
        "memory": f"{free} free of {total}",
    }
    lines = [f"  {label:<20}{value}" for label, value in rows.items()]
    return "\n".join([f"GPU {device['index']}: {device['name']}", *lines])
