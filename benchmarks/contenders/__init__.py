"""The runtimes that peers.py compares, one module each. Each is loaded in a process of its own."""
