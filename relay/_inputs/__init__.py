"""Reading logs, trajectories and stores as one input, and importing them into a store."""
