"""Named devices: one worker process that several apps of one user find, share and leave."""
