"""Turns nodes into kernel source and launch geometry. It runs nothing."""
