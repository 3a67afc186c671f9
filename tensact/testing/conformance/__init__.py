"""The back-end conformance suite. Its oracles use NumPy alone, and no code of any kernel."""
