"""Kernels that are written by hand, in the vocabulary that generated kernels use."""
