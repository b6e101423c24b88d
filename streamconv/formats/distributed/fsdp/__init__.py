"""FSDP's checkpoints with a file for each rank."""
