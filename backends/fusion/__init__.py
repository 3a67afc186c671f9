"""Runs a session's queued elementwise ops as one loop, if that is faster."""
