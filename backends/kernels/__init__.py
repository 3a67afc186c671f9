"""Users' kernels: registering them, checking their calls, and running them as loops."""
