"""Numba compilation of kernels, and the vector and pointer intrinsics that they use."""
