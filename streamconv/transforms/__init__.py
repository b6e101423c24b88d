"""What options do to a model between reading and writing. `table.py` lists the steps, and `pipeline.py` runs them."""
