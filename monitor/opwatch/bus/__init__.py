"""The hook bus: every op, with what it reads and writes, its module, phase and line."""
