"""`s.record` and `s.while_loop`: a function's ops as one program, which one message runs."""
