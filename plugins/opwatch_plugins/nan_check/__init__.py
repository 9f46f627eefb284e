"""Finds where a NaN or an infinity that does damage was born."""

from opwatch_plugins.nan_check.plugin import NanCheck

__all__ = ["NanCheck"]
