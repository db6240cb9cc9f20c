"""File formats, each read into a Graph."""
