"""Runs a lowered program. It decides nothing."""
