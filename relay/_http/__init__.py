"""One HTTP exchange with a model provider, independent of the client."""
