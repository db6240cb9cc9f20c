"""Divides large tensors into strips, and among ranks."""
