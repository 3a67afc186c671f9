"""Turns a `Loop` into machine code: `loop_*` plan and write it, and `lane_*` write its steps."""
