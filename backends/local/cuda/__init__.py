"""Kernels for a GPU, in Triton, and CUDA graphs around them."""
