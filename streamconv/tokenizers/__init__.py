"""Finding a tokenizer, and writing it so that transformers 4 and 5 read it alike."""
