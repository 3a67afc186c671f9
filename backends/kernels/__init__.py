"""Loops over tensors: their expression form, and the kernels and fusion that write them."""
