"""A loopback HTTP server that records and replays the model calls of other processes."""
