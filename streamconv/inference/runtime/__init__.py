"""What drives the forward passes within the memory budget. It knows no architecture."""
