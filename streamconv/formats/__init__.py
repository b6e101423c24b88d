"""Readers that turn files into a `Checkpoint` from headers alone, and the code that writes those formats' headers.

`detect.open_checkpoint` is the entry point, and `table.py` lists the readers.
"""
