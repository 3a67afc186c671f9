"""NumPy's functions, indexing and methods, and the Array API namespace, in terms of ops."""
