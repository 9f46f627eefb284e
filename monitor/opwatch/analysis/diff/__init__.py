"""`opwatch diff`: where two runs, or the ranks of one, part."""
