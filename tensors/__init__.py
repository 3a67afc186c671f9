"""Data and pure rules: no threads and no I/O."""
