"""Runs an op that a back end has no native kernel for: by library call or composite."""
