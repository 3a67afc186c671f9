"""The handles to hosted actors, and how their objects are built."""
