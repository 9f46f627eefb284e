"""A user's module that has the name of one of opwatch's source roots."""

STEPS = 4
