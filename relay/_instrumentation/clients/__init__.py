"""An adapter for each HTTP client."""
