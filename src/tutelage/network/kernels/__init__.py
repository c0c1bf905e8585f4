"""Kernels for the CPU, compiled by numba at first use and then cached. They need no C compiler."""
