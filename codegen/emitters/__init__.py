"""Emitters: plain functions that write a kernel through the builder, in the vocabulary's words."""
