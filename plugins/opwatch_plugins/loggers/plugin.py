"""The `loggers` plugin: what is sent when, and to which logger."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

from opwatch import ConfigError, hookimpl
from opwatch.plugin import Context, Step
from opwatch_plugins.loggers import sinks
from opwatch_plugins.loggers.config import LoggersConfig
from opwatch_plugins.loggers.peers import Peers
from opwatch_plugins.loggers.sinks import Sink

_NAMES = {"wandb": "W&B", "mlflow": "MLflow", "tensorboard": "TensorBoard"}
_NONE_FOUND = {
    "auto": "the script had no run of W&B or MLflow open, and TensorBoard is not installed",
    "wandb": "the script had no run of W&B open",
    "mlflow": "the script had no run of MLflow open on the thread that trains",
    "trainer": "no trainer ran under `opwatch run`",
}


class Loggers:
    """Sends step signals, statistics and problems to W&B, MLflow, TensorBoard or a trainer's."""

    Config = LoggersConfig

    def __init__(self, config: LoggersConfig, context: Context) -> None:
        self._config, self._context = config, context
        context.want_inputs(False)
        if config.to in _NAMES and not _is_installed(config.to):
            raise ConfigError(
                f"{context.name}: to: {config.to} needs its client: "
                f"pip install 'opwatch[{config.to}]'"
            )
        self._relay = context.relay()
        self._sinks: dict[str, tuple[Any, Sink | None]] = {}  # each with the run that it writes to
        self._current: list[str] = []
        self._from_step = 0
        self._has_logger = self._has_steps = False
        self._warned: set[str] = set()

    @cached_property
    def _peers(self) -> Peers:
        context = self._context
        return Peers(context.run_dir / context.name, context.attempt, self._from_step)

    @hookimpl
    def on_event(self, event: dict[str, Any]) -> None:
        is_alert = event["level"] not in ("debug", "info")
        if event["event"] == "config_changed" and self._context.name in event["touched"]:
            self._from_step = event["step"]
        elif event["rank"] != 0:
            if is_alert:
                self._peers.tell(event)
        elif is_alert:
            self._see_alert(event)
        elif event["event"] != "step" or event["step"] % self._config.every_steps == 0:
            self._relay.see(event)

    @hookimpl(trylast=True)  # Other plugins log the step's statistics in this hook.
    def on_step_end(self, step: Step) -> None:
        if self._context.rank == 0:
            is_due = not self._has_steps or step.index % self._config.stats_every_steps == 0
            self._has_steps = True
            self._choose()
            self._send(statistics=is_due, at_once=False)

    @hookimpl
    def on_checkpoint(self) -> None:
        if self._context.rank == 0:
            self._send(statistics=False, at_once=True)
            self._each(lambda sink: sink.flush())

    @hookimpl
    def on_close(self) -> None:
        if self._context.rank != 0:
            return
        if not self._has_logger:
            self._choose()
        self._send(statistics=True, at_once=True)
        self._current = list(self._sinks)
        self._each(lambda sink: sink.close())
        if self._has_steps and not self._has_logger:
            self._complain("none", f"nothing was logged: {_NONE_FOUND[self._config.to]}")

    def _see_alert(self, event: dict[str, Any]) -> None:
        if self._context.world_size == 1 or self._peers.is_new(event):
            self._relay.see(event)

    def _send(self, statistics: bool, at_once: bool) -> None:
        if self._context.world_size > 1:
            for event in self._peers.news(at_once):
                self._see_alert(event)
        if self._relay.for_trainer and self._relay.has_trainer:
            return
        if entries := self._relay.take(statistics):
            self._each(lambda sink: sink.send(entries))

    def _choose(self) -> None:
        """A script may open its run late, or one after another, so each step asks anew."""
        config, wanted = self._config, self._config.to
        found: dict[str, tuple[Any, Callable[[], Sink]]] = {}
        if wanted in ("auto", "wandb") and (run := sinks.open_wandb_run()) is not None:
            warn = partial(self._complain, "wandb")
            found["wandb"] = run, partial(sinks.Wandb, run, config.wandb_commit, warn)
        if wanted in ("auto", "mlflow") and (run_id := sinks.open_mlflow_run()):
            found["mlflow"] = (
                run_id,
                partial(sinks.Mlflow, run_id, partial(self._complain, "mlflow")),
            )
        if not found and self._current and "tensorboard" not in self._current:
            return  # The run is over, and its last step has only now been seen to end.
        may_be_trainers = wanted in ("auto", "trainer") and not found
        self._relay.for_trainer = for_trainer = may_be_trainers and self._relay.has_trainer
        is_left = wanted in ("auto", "tensorboard") and not (found or for_trainer)
        if is_left and _is_installed("tensorboard"):
            found["tensorboard"] = None, self._open_board
        self._has_logger |= bool(found) or for_trainer
        for name, (run, make) in found.items():
            if name not in self._sinks or self._sinks[name][0] != run:
                self._current = [name] if name in self._sinks else []
                self._each(lambda sink: sink.close())
                self._sinks[name] = run, self._tried(name, make)
        self._current = list(found)

    def _open_board(self) -> Sink:
        return sinks.TensorBoard(self._config.tensorboard_dir or self._context.plugin_dir)

    def _each(self, call: Callable[[Sink], None]) -> None:
        for name in self._current:
            if (sink := self._sinks[name][1]) is not None:
                self._tried(name, partial(call, sink))

    def _tried(self, name: str, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            self._complain(name, f"{_NAMES[name]} has failed: {type(error).__name__}: {error}")
            return None

    def _complain(self, name: str, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            self._context.log.warning("logger_failed", message=message)


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None
