"""Find a model's tokenizer, and write it so that transformers 4 and 5 give the same ids with it."""
