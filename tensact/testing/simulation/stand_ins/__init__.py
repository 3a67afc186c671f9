"""What takes the place of Python's threads, locks, clocks and sockets on a simulation's thread."""
