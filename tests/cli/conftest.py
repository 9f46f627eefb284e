from commands import cli  # noqa: F401
from packages import own_imports, site  # noqa: F401
