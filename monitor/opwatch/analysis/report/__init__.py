"""`opwatch report`: a verdict on one run, as text, JSON or a page."""
