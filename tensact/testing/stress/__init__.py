"""The stress tester: random programs, or a user's scenario, on real threads and under faults."""
