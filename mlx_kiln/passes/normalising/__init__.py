"""Passes that bring every spelling of a model to one form, whatever the target."""
