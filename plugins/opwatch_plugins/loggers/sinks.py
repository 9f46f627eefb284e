"""Each logger's client. W&B and MLflow are imported only by the script that opens their run."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from opwatch.plugin import Spool

FLUSH_S = 5.0
MOST_WAITING = 200_000  # values
_SIGNALS = ("loss", "grad_norm", "lr", "duration_s", "data_wait_s", "skipped")
_WANDB_PATIENCE = 1000  # steps
_MLFLOW_BATCH, _MLFLOW_KEY = 1000, 250


class Entry(Protocol):
    scalars: dict[str, float]
    texts: dict[str, str]


class Sink(Protocol):
    def send(self, entries: Mapping[int, Entry]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


def open_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def open_mlflow_run() -> str | None:
    """MLflow keeps an active run for each thread, so ask on the one that trains."""
    ask = getattr(sys.modules.get("mlflow"), "active_run", None)
    return str(run.info.run_id) if ask and (run := ask()) else None


class Wandb:
    """W&B drops a row whose step is behind its own, so ours have axes of their own.

    Its client only queues, and takes nothing once the script has finished the run.
    """

    def __init__(self, run: Any, commit: bool, warn: Callable[[str], None]) -> None:
        self._run, self._commit, self._warn = run, commit, warn
        self._sent = 0
        self._axes: dict[str, str] = {}

    def send(self, entries: Mapping[int, Entry]) -> None:
        for step, entry in entries.items() if self._run is open_wandb_run() else ():
            axes = {self._axis(tag): step for tag in entry.scalars}
            self._run.log({**entry.scalars, **entry.texts, **axes}, commit=self._commit)
            self._sent += 1
            if self._sent == _WANDB_PATIENCE:
                self._check_rows()

    def _axis(self, tag: str) -> str:
        """One row may hold a step's loss, an earlier step's statistics and an old problem."""
        if tag not in self._axes:
            prefix, group, *_ = tag.split("/")
            axis = f"{prefix}/step" if group in _SIGNALS else f"{prefix}/{group}/step"
            if axis not in self._axes.values():
                self._run.define_metric(axis, hidden=True)
            self._run.define_metric(tag, step_metric=axis)
            self._axes[tag] = axis
        return self._axes[tag]

    def flush(self) -> None:
        pass

    def close(self) -> None:
        if 1 < self._sent < _WANDB_PATIENCE and self._run is open_wandb_run():
            self._check_rows()

    def _check_rows(self) -> None:
        if (
            not self._commit
            and self._run.settings.mode in ("online", "offline")
            and not self._run.step
        ):
            self._warn(
                "the script has logged no row to W&B so far, and opwatch's values wait for one, "
                "each replacing the last. If the script logs nothing itself, set wandb_commit: true"
            )


class Mlflow:
    """Its calls wait for the server, so a thread makes them. It may write to a run that is over."""

    def __init__(self, run_id: str, warn: Callable[[str], None]) -> None:
        self._mlflow, self._run_id, self._warn = sys.modules["mlflow"], run_id, warn
        self._client = self._mlflow.MlflowClient()
        self._metrics: list[Any] = []
        self._texts: list[tuple[str, str]] = []
        self._spool = Spool(self._write, FLUSH_S, MOST_WAITING)

    def send(self, entries: Mapping[int, Entry]) -> None:
        now, size = int(time.time() * 1000), sum(len(each.scalars) for each in entries.values())
        if not self._spool.put(lambda: self._add(entries, now), size, wait=False):
            self._warn("MLflow is too slow, so some values are left out")

    def flush(self) -> None:
        self._spool.flush()

    def close(self) -> None:
        self._spool.close()

    def _add(self, entries: Mapping[int, Entry], now: int) -> None:
        metric = self._mlflow.entities.Metric
        for step, entry in entries.items():
            self._metrics += [metric(_key(tag), v, now, step) for tag, v in entry.scalars.items()]
            for tag, text in entry.texts.items():
                self._texts.append((text, f"{_key(tag)}/step-{step}-{now}.txt"))

    def _write(self) -> None:
        metrics, self._metrics, texts, self._texts = self._metrics, [], self._texts, []
        try:
            for at in range(0, len(metrics), _MLFLOW_BATCH):
                batch = metrics[at : at + _MLFLOW_BATCH]
                self._client.log_batch(self._run_id, batch, synchronous=True)
            for text, file in texts:
                self._client.log_text(self._run_id, text, file)
        except Exception as error:  # the server may be back for the next batch
            self._warn(f"MLflow has refused some values: {type(error).__name__}: {error}")


def _key(tag: str) -> str:
    """One name that MLflow refuses would lose its whole batch."""
    parts = (re.sub(r"[^\w.\- ]|^\.+$", "_", part) or "_" for part in tag.split("/"))
    key = "/".join(parts)
    return key if len(key) <= _MLFLOW_KEY else f"{key[:120]}...{key[-120:]}"


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import FileWriter
        from torch.utils.tensorboard.summary import text

        self._summary, self._text = Summary, text
        self._writer = FileWriter(str(folder), max_queue=10_000, flush_secs=FLUSH_S)

    def send(self, entries: Mapping[int, Entry]) -> None:
        for step, entry in entries.items():
            summary = self._summary()
            for tag, value in entry.scalars.items():
                summary.value.add(tag=tag, simple_value=value)
            for tag, words in entry.texts.items():
                # Indented, it is a block of code to Markdown, and so stays text.
                indented = "\n".join(f"    {line}" for line in words.splitlines())
                summary.value.extend(self._text(tag, indented).value)
            self._writer.add_summary(summary, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
