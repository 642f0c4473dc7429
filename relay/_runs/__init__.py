"""Assembles live or stored events into runs, on which every reader is built."""
