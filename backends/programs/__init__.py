"""Runs programs: op by op on any back end, and as planned loops or native code where it can."""
