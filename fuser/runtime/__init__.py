"""What runs a plan: the disk cache, argument packing and the CUDA driver."""
