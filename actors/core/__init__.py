"""What every actor is built from: addresses, the message loop, replies and futures."""
