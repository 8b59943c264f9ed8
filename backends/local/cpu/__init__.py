"""Kernels for a CPU, which numba compiles for the machine at first use and keeps on disk."""
