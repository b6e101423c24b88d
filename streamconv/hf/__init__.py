"""What we know of Hugging Face's libraries: their configs, classes and files."""
