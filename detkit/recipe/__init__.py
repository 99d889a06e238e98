"""The settings that are chosen from the data and the device. `fitting.py` is the way in."""
