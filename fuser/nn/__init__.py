"""Whole models: quantize their linear layers, save them, and load fuser's checkpoints or other producers'."""

from fuser.nn.linear import QuantizedLinear
from fuser.nn.loading import load_
from fuser.nn.quantizing import quantize_
from fuser.nn.saving import save

__all__ = ["QuantizedLinear", "load_", "quantize_", "save"]
