"""The forward passes. An architecture names its own in `Architecture.decoder`."""
