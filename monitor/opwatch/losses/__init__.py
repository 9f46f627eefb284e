"""Each sample's loss: the terms that a loss is reduced from, and whose their elements are."""
