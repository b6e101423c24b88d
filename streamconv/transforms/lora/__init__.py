"""--lora: a PEFT adapter, and the model that it makes of its base."""
