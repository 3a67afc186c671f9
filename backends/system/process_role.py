"""Whether this process is an app's, or one that Tensact started for a device."""

# A worker sets this as it starts. The app's threads, and their own GPU calls, are then elsewhere.
is_worker = False
# How many workers led to this process, itself included.
depth = 0
