"""The supervisor, which starts and restarts devices, and the selector."""
