"""Resizing by tables of taps."""
