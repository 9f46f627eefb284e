"""Exit statuses."""

SCRIPT_FAILED = 1
DIFFERENT = 1
BAD_CALL = 2  # a bad config too
FINDING = 3
INTERRUPTED = 130
