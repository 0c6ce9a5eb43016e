"""The Triton kernels. They also run in Triton's interpreter, on CPU tensors."""
