"""llm.c's model files and state files."""
