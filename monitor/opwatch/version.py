"""The release, where the lowest layers can import it."""

__version__ = "0.2.0"
