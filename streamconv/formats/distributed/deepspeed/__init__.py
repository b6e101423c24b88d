"""DeepSpeed's checkpoints, of ZeRO stages 0 to 3."""
