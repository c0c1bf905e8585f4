"""The attention function that the networks call, its layouts and its kernels."""
