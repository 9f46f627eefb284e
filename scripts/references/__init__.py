"""The parts of the manual that scripts/generate_docs.py writes from the source."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
