"""Runs experiments and compares them."""
