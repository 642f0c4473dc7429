"""Records each framework's agents and tools."""
