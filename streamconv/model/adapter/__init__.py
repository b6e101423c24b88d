"""Read a PEFT adapter's config and headers. `transforms/lora/` merges it."""
