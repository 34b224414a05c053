"""Turns a Python function of tensors into a fusion, by running it once on symbolic tensors."""
