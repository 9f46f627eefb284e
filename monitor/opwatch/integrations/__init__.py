"""Callbacks for trainers. Each module imports its own library, and this one imports none."""
