"""The variants that give PyTorch's float16 results bit for bit."""
