"""For `diff`: two models' tensors under common names, and which of their config values matter."""
