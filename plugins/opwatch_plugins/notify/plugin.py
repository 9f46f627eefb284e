"""The `notify` plugin: which events become alerts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opwatch import NonFiniteError, SpikeError, hookimpl
from opwatch.plugin import Context
from opwatch_plugins.notify import alerts, formats
from opwatch_plugins.notify.alerts import Alert
from opwatch_plugins.notify.config import NotifyConfig, Topic
from opwatch_plugins.notify.outbox import Outbox
from opwatch_plugins.notify.sender import Sender
from opwatch_plugins.notify.stalls import Watchdog
from opwatch_plugins.notify.webhook import Webhook

#: The errors that follow an alert of their own, which a `crash` would only repeat.
_TOLD_AS: dict[type, Topic] = {NonFiniteError: "finding", SpikeError: "problem"}


class Notify:
    """Posts problems, findings, a crash or a stall to a webhook."""

    Config = NotifyConfig

    def __init__(self, config: NotifyConfig, context: Context) -> None:
        self._config, self._context = config, context
        context.want_inputs(False)
        self._webhook = Webhook(context.name, config.url_env)
        self._sender: Sender | None = None
        self._watchdog: Watchdog | None = None
        self._error: BaseException | None = None
        self._run_id: str | None = None

    @hookimpl
    def on_event(self, event: dict[str, Any]) -> None:
        name, with_text = event["event"], self._config.sample_text
        self._run_id = event["run_id"]
        if not isinstance(event["step"], int):  # a plugin may log any `step=`
            event["step"] = self._context.step
        if name == "problem" and event["level"] != "info":
            self._tell(alerts.of_problem(event, with_text), event["plugin"])
        elif name == "nonfinite":
            self._tell(alerts.of_finding(event, with_text), event["plugin"])
        elif name == "end" and event["plugin"] is None:
            error, self._error = self._error, None
            if _TOLD_AS.get(type(error)) not in self._config.events:
                alert = alerts.of_end(event, error)
                if alert.type == "crash" or self._context.rank == 0:
                    self._tell(alert)
            self._drain()

    @hookimpl
    def on_step_end(self) -> None:
        config = self._config
        if self._watchdog is None and "stall" in config.events and self._context.rank == 0:
            self._start_sender()
            self._watchdog = Watchdog(config.stall_factor, config.stall_seconds, self._stalled)
        elif self._watchdog is not None:
            self._watchdog.step_ended()

    @hookimpl
    def on_batch(self) -> None:
        if self._watchdog is not None:
            self._watchdog.note_activity()

    @hookimpl
    def on_evaluation(self) -> None:
        self.on_batch()

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        self._error = error
        if self._watchdog is not None:
            self._watchdog.close()
        if error is None:  # A plugin that `opwatch set` removes gets no `end`.
            self._drain()

    def _stalled(self, silence: float, usual: float) -> None:
        title = f"No step has ended for {silence:.3g} s, and one usually takes {usual:.3g} s"
        self._tell(Alert(type="stall", step=self._context.step, rank=0, title=title))

    def _tell(self, alert: Alert, plugin: str | None = None) -> None:
        if alert.type in self._config.events:
            self._start_sender().put(alert.key(plugin), alert)

    def _start_sender(self) -> Sender:
        """Not before it is needed, since a worker may learn its rank late."""
        if self._sender is None:
            context, is_shared = self._context, self._context.world_size > 1
            interval = self._config.min_interval_seconds
            folder = context.run_dir / context.name / f"outbox-{context.attempt:03d}"
            outbox = Outbox(folder if is_shared else None)
            self._sender = Sender(
                self._webhook, outbox, self._body, interval, is_shared, self._warn
            )
        return self._sender

    def _drain(self) -> None:
        if self._sender is not None:
            self._sender.drain()

    def _body(self, told: Sequence[Alert], left_out: int) -> Any:
        config, context = self._config, self._context
        run = {"run": config.name or str(context.run_dir), "run_id": self._run_id}
        form = self._webhook.format if config.format == "auto" else config.format
        return formats.body(form, run | {"attempt": context.attempt}, told, left_out)

    def _warn(self, message: str) -> None:
        self._context.log.warning("notify_failed", message=message)
