"""Withholds an update, undoes a step and runs it again."""
