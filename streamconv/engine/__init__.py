"""All tensor I/O: one bounded tile of output at a time, from bounded windows of source. It knows no format or model."""
