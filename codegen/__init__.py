"""From a schedule to a cubin. Importing this package does not import numba; only compiling a kernel does."""
