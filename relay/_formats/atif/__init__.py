"""ATIF trajectories: the model, writing, reading and validation."""
