"""Finding the mistakes in a layout or a config that no name or shape shows, by scoring candidate fixes."""
