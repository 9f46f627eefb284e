"""Runs a plugin against a small model, for the plugin's own tests."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from opwatch.bus.op import Op
from opwatch.config import RunConfig, load_config
from opwatch.config.models import PluginEntry
from opwatch.errors import ConfigError
from opwatch.events.folder import events_path
from opwatch.hosting.registry import HOOKS, checked, options_model
from opwatch.monitor import Monitor

__all__ = ["Call", "Result", "run_plugin"]

_KEY = "plugin"


@dataclass(frozen=True)
class Call:
    """One call of a hook."""

    #: Its name, the step's index, and its arguments, with an `op` given as its `Place`.
    hook: str
    step: int
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What `run_plugin` returns."""

    #: The instance that ran.
    plugin: Any
    #: A `Call` for each call of one of its hooks.
    calls: list[Call]
    #: The events that it logged, as dicts.
    events: list[dict[str, Any]]


def run_plugin(
    plugin_class: type,
    options: Mapping[str, Any] | BaseModel | None = None,
    *,
    model: nn.Module | None = None,
    batches: Iterable[Any] | None = None,
    loss: Callable[[nn.Module, Any], Tensor] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Train `model` with SGD under the plugin, whose key is `plugin`, one step for each batch.

    `options` is a dict, or an instance of the plugin's `Config`. The default model is
    `Sequential(Linear(8, 16), ReLU(), Linear(16, 1))`, and the default batches are three random
    tensors of shape [4, 8], with its device and dtype. Both are the same every time. `loss(model,
    batch)` defaults to the mean square of `model(batch)`. `settings` holds the config's top-level
    keys; without a `run_dir` there, the run's folder is deleted.
    """
    if settings and "plugins" in settings:
        raise ConfigError("run_plugin runs one plugin; for several, use opwatch.Monitor")
    if model is not None and not list(model.parameters()):
        raise ConfigError("run_plugin trains its model, so that needs a parameter")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if model is None:
            model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
        if batches is None:
            weight = next(model.parameters())
            batches = torch.randn(3, 4, 8).to(weight.device, weight.dtype).unbind()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    calls: list[Call] = []

    def recording(hook: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any) -> Any:
            kept = [arg.place if isinstance(arg, Op) else arg for arg in args]
            calls.append(
                Call(hook, runtime.machine.index, dict(zip(HOOKS[hook], kept, strict=True)))
            )
            return function(*args)

        return record

    with ExitStack() as cleanup:
        config = dict(settings or {})
        if config.get("run_dir") is None:
            config["run_dir"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        monitor = Monitor(_with_plugin(config, plugin_class, options), model, optimizer)
        runtime = monitor._runtime
        runtime.host.intercept(recording)
        with monitor:
            for batch in monitor.batches(batches):
                optimizer.zero_grad()
                (loss or _mean_square)(model, batch).backward()
                optimizer.step()
        log = events_path(monitor.run_dir, runtime.events.rank)
        return Result(runtime.host.instances.get(_KEY), calls, _events(log, runtime.events.attempt))


def _with_plugin(settings: dict[str, Any], plugin_class: type, options: Any) -> RunConfig:
    if options is None or isinstance(options, Mapping):
        return load_config(settings | {"plugins": {_KEY: {**(options or {}), "use": plugin_class}}})
    model = options_model(checked(plugin_class, repr(plugin_class)))
    if model is None or not isinstance(options, model):
        raise ConfigError(
            f"`options` must be a dict or an instance of {plugin_class.__name__}.Config, "
            f"not {type(options).__qualname__}"
        )
    # Dumped and read again, it would pass through its validators twice.
    use = f"{plugin_class.__module__}:{plugin_class.__qualname__}"
    entry = PluginEntry(_KEY, use, plugin_class, options)
    return load_config(settings).model_copy(update={"plugins": {_KEY: entry}})


def _mean_square(model: nn.Module, batch: Any) -> Tensor:
    output: Tensor = model(batch)
    return output.square().mean()


def _events(log: Path, attempt: int) -> list[dict[str, Any]]:
    events = map(json.loads, log.read_bytes().splitlines())
    return [event for event in events if (event["plugin"], event["attempt"]) == (_KEY, attempt)]
