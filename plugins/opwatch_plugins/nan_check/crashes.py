"""Explains an exception that a non-finite value may have caused before there was a loss."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor

from opwatch.plugin import Context, Pass
from opwatch_plugins.nan_check.diagnosis import Diagnosis
from opwatch_plugins.nan_check.reporter import Reporter

# How PyTorch's checks, and people's own, speak of such a value.
_ABOUT_VALUES = re.compile(
    r"\b(is)?(nan|inf)s?\b|finite|invalid values|between 0 and 1|positive.definite|converge",
    re.IGNORECASE,
)
_MAX_LISTED_SAMPLES = 32


class Crashes:
    def __init__(self, context: Context, diagnosis: Diagnosis, reporter: Reporter) -> None:
        self._context, self._diagnosis, self._reporter = context, diagnosis, reporter

    def explain(
        self, error: Exception, tensors: list[Tensor], passes: Sequence[Pass], traced: bool
    ) -> None:
        """Log what can be told, and add it to `error` as a note."""
        if "device-side assert" in str(error):
            self._after_device_assert(error, passes)
            return
        name = type(error).__name__
        with suppress(RuntimeError):  # the error may have taken the CUDA context with it
            verdict, note = None, f"the value then made the run end with {name}"
            if _ABOUT_VALUES.search(str(error)):
                verdict = self._diagnosis.of_error(tensors, passes, traced)
            if traced and not (verdict and verdict.finding):
                verdict = self._diagnosis.latest_accident(passes)
                note = f"the run then ended with {name}, perhaps because of this"
            if verdict is not None and verdict.finding is not None:
                error.add_note(f"opwatch: {self._reporter.report(verdict.noting(note), 'warn')}")

    def _after_device_assert(self, error: Exception, passes: Sequence[Pass]) -> None:
        """Nothing can run on that GPU any more, so only what the host knows can be told."""
        samples: list[int | str] = []
        batches = [self._context.batch, *(each.batch for each in passes)]
        for batch in dict.fromkeys(filter(None, batches)):
            with suppress(RuntimeError):  # the ids are on that GPU
                samples += batch.ids or ()
        listed = ", ".join(map(str, samples[:_MAX_LISTED_SAMPLES]))
        message = (
            f"a GPU kernel's assertion failed in step {self._context.step}, or at the end of the "
            "one before. A NaN in BCE or multinomial does that, and so does an index out of range"
            + (f". The step's samples: {listed}" if samples else "")
            + ("..." if len(samples) > _MAX_LISTED_SAMPLES else "")
        )
        self._context.log.warning("device_assert", message=message, samples=samples)
        error.add_note(f"opwatch: {message}")
