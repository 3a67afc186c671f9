"""Routines: NumPy's own functions, run on a session as ops with no definition of their own."""
