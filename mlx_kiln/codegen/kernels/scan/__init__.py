"""Recurrences, with all their time steps in one launch."""
