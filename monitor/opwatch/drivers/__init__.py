"""Tell the step machine what the training loop does."""
