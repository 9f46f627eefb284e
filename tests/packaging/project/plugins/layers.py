"""`plugins/` has no __init__.py, so any installed package of that name would win over it."""

from torch import nn


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
