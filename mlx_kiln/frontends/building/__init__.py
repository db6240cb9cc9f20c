"""Builds common layers from the IR's ops. Every frontend's converters share these."""
