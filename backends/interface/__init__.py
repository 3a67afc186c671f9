"""What a back end provides: `Backend` and `BackendSession`."""
