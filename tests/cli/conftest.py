from helpers.commands import cli  # noqa: F401
from helpers.packages import own_imports, site  # noqa: F401
