"""Files in, a `Checkpoint` out, from headers alone. `detect.open_checkpoint` is the way in."""
