"""The device, session and batcher actors, and the messages that they take."""
