"""Training rows and tables."""
