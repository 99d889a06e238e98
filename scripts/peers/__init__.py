"""torchvision and detectron2, as the benchmark and the parity tests run them. Only `twins` imports detkit."""
