"""Posts what goes wrong in a run to a webhook."""

from opwatch_plugins.notify.plugin import Notify

__all__ = ["Notify"]
