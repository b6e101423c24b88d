"""From a checkpoint to the model that it holds."""
