"""The list back end, and the plain-Python native kernels of the list representation."""
