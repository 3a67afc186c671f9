"""`rt.trace`. Only `switch` is imported before a trace starts."""
