"""Runs a session's queued elementwise ops as one loop, where that is the same and faster."""
