"""The plugins that ship with opwatch."""
