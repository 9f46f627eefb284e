"""Bulk output for plugins."""
