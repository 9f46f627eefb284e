"""Launchers, process groups and agreement between ranks."""
