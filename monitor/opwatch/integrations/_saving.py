"""The monitor's state in a form that cannot spoil a trainer's checkpoint."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch

from opwatch.monitor import Monitor
from opwatch.tensors.tree import map_tensors

State = dict[str, Any]


def saved_state(monitor: Monitor) -> State:
    """On the host, so that any rank and any machine can load it.

    Trainers load with `weights_only`, under which one foreign object makes a whole file unreadable.
    """
    state = monitor.state_dict()
    plugins, state["plugins"] = state["plugins"], {}
    for key, given in plugins.items():
        own = map_tensors(_without_numpy_scalars(given), lambda _, tensor: tensor.cpu())
        if obstacle := _obstacle(own):
            monitor._runtime.warn_once(
                "state_not_saved",
                f"the state of {key} is left out of checkpoints, which could not be loaded with it "
                f"({obstacle}). Have its state_dict return only tensors and plain values",
            )
        else:
            state["plugins"][key] = own
    return state


def _without_numpy_scalars(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return dict(map(_without_numpy_scalars, value.items()))
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value


def _obstacle(state: Any) -> str:
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file)))
    except Exception as error:  # pickling runs the objects' own code
        return f"{type(error).__name__}: {error}"
