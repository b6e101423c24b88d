"""The ops, which compute tensors a box at a time. Their base class is in core/tensors.py, since tensors refer to it."""
