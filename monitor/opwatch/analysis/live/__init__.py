"""`opwatch watch` and `opwatch serve`, which follow a run that is still going."""
