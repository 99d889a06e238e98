"""Data that a user brings as Python objects.

tensor_lists.py   checks one torchvision-style image and target, and converts them to a Sample
own_dataset.py    reads a custom Dataset into the checks, and loads its samples during the run
"""
