"""The list back end, and the kernels of the list representation: plain Python."""
