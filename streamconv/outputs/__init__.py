"""Lay a model out as files. `table.py` lists the writers, and no tensor is read here."""
