"""Predicates that decide whether a value that a rule has matched is a credential."""
