"""A finding with what it takes to look into it elsewhere, in JSON and safetensors."""

from opwatch.bundle.reader import load_bundle

__all__ = ["load_bundle"]
