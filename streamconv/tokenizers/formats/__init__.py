"""One module for each tokenizer format. Each reads a `Vocabulary`, and converts its files to tokenizer.json."""
