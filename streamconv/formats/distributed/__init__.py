"""Checkpoints that several ranks saved together, each with its own shards of the tensors."""
