"""File formats and the layout of the data directory."""
