"""Find the checkpoint in a folder: among its files, in its subfolders, or among the steps of a training run."""
