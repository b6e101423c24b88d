"""llm.c: its model files, run folders and state files."""
