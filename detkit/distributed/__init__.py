"""Several processes that train or score together, as torchrun starts them."""
