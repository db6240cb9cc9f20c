"""Passes that prepare a backward pass for the kernels, and for little memory."""
