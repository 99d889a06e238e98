"""The fast paths: half precision and `cudnn.benchmark`, chosen by rules, and CUDA graphs, with their check."""
