"""Event models and the log writer. Nothing here imports torch."""
