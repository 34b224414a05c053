"""Timing on the GPU."""
