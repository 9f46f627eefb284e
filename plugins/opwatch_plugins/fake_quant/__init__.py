"""Fake quantization: train in low precision, and see what each layer loses."""

from opwatch_plugins.fake_quant.quantizer import FakeQuantizer

__all__ = ["FakeQuantizer"]
