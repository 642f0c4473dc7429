"""The ATOF 0.1 wire format: events, logs and their rules. Holds no runtime state."""
