"""Logs findings, less often as they repeat, and saves their bundles."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from opwatch.plugin import Context, Finding, save_bundle
from opwatch_plugins.nan_check.diagnosis import Verdict, with_note

MAX_BUNDLES = 8


def is_notable(occurrence: int) -> bool:
    """1, 2, 3, 10, 100, 1000, ..."""
    return occurrence <= 3 or str(occurrence).rstrip("0") == "1"


class Reporter:
    def __init__(self, context: Context, max_bundle_bytes: int) -> None:
        self._context, self._max_bundle_bytes = context, max_bundle_bytes
        self._occurrences = Counter[tuple[object, ...]]()
        self._last_key: tuple[object, ...] = ()
        self._bundles = 0

    def count_again(self) -> None:
        """A step that is not looked into is taken to have gone as the last bad one did."""
        self._occurrences[self._last_key] += 1

    def report(self, verdict: Verdict, action: str, bundle: bool = True) -> Finding:
        assert verdict.finding is not None
        finding = verdict.finding
        key = finding.phase, finding.op, finding.module, finding.source, finding.kind, bundle
        self._occurrences[key] += 1
        self._last_key = key if bundle else self._last_key
        finding = replace(finding, action=action, occurrences=self._occurrences[key])  # type: ignore[arg-type]
        if action == "warn" and not is_notable(finding.occurrences):
            return finding
        has_room = self._bundles < MAX_BUNDLES or action == "raise"
        if bundle and self._max_bundle_bytes and has_room:
            finding = self._save(finding, verdict)
        log = self._context.log.error if action == "raise" else self._context.log.warning
        log("nonfinite", message=str(finding), **finding.to_dict())
        return finding

    def _save(self, finding: Finding, verdict: Verdict) -> Finding:
        self._bundles += 1
        stem = f"step-{finding.step:06}-rank-{finding.rank:03}"
        try:
            names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            folders = (self._context.plugin_dir / name for name in names)
            folder = next(folder for folder in folders if not folder.exists())
            return save_bundle(
                folder, finding, verdict.of_pass, verdict.call, self._max_bundle_bytes
            )
        except OSError as error:
            return with_note(finding, f"no bundle could be saved: {error.strerror or error}")
