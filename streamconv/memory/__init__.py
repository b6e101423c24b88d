"""What things cost in memory, what the process already uses, and the guard that enforces --max-memory."""
