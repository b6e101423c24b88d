"""Publish staged files, so that the destination has a whole model or none, and upload them to the hub."""
