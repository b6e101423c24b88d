"""From staged files to a destination that is whole or absent, and from there to the hub."""
