"""The forward passes, in numpy and float32, with the weights streamed a band at a time."""
