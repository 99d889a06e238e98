"""From checked labels to batches on the device.

dataset.py    reads one image and its objects as a Sample
sampler.py    picks the images of each step, and those to mix them with
batches.py    makes the batch at a position: samples, augments and collates
collate.py    checks samples and pads them into a Batch, and chooses the padded size
loader.py     runs that in a DataLoader, and copies the batches to the GPU
workers.py    the DataLoader's worker processes
"""
