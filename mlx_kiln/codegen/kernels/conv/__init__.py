"""The variants of a convolution."""
