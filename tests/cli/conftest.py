from commands import cli  # noqa: F401
from packages import site  # noqa: F401
