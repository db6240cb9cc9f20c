"""The variants of norms and softmax."""
