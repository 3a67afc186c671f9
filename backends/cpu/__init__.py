"""The CPU back end: NumPy arrays, with generated loops for large tensors."""
