"""Fake quantization: train in low precision, and see what each layer loses."""

from opwatch_plugins.fake_quant.plugin import FakeQuant
from opwatch_plugins.fake_quant.quantizer import FakeQuantizer

__all__ = ["FakeQuant", "FakeQuantizer"]
