"""What a session records about itself: latency samples and a trace's events."""
