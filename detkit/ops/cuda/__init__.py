"""The CUDA kernels, the loader that compiles them at first use, and their PyTorch custom ops."""
