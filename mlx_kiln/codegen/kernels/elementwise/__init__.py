"""Elementwise ops and index maps with no anchor."""
