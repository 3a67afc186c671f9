"""Whether this process is an app's, or one that Tensact started for a device."""

# A worker sets this as it starts. The app's threads, and their own GPU calls, are then elsewhere.
is_worker = False
# The names of the devices whose workers led to this process, outermost first and its own last.
lineage: tuple[str, ...] = ()
