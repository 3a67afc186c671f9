"""The CPU back end: NumPy arrays, with compiled loops for large tensors."""
