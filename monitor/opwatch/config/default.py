"""The config of a run that is given none."""

from typing import Any

#: Nobody asked for these checks, so none of them may stop a run by failing.
DEFAULT: dict[str, Any] = {
    "decide": "late",
    "plugins": {
        "nan_check": {"mode": "replay", "only_ruin": True, "on_error": "disable"},
        "spike_check": {"action": "warn", "on_error": "disable"},
        "loop_check": {"on_error": "disable"},
    },
}
