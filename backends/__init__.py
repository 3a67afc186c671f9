"""Synchronous execution. Nothing here knows an actor."""
