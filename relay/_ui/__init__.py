"""The server of ``relay ui``, which gives the viewer a store as its data source."""
