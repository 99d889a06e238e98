"""Transforms that change a sample's image and objects together.

    augmentation.py     the training pipeline, in order; colour jitter; custom transforms
    framing.py          scale jitter, random crops and rotation
    mixing.py           mosaic and copy-paste
    geometry.py         resizing, cropping, flips and tiles, which evaluation and prediction use too
    albumentations.py   the user's Albumentations pipeline

To add an augmentation:

1. Give it a key in `detkit/config/augment.py`, turned off by default, and run
   `python -m scripts.config_reference`, which writes docs/config.md.
2. Write a function that takes a Sample and returns a new one, without writing into the old arrays.
   If it moves pixels, pass the same map to `Instances.moved`, as `geometry.flip` does. Drop objects
   by indexing the Instances.
3. Call it from `Augmentation.__call__`. Draw only from that random generator, and draw nothing when
   it is turned off (see `happens`), so that existing runs do not change. If it changes the image's
   size, see `training_sizes` in `loading/collate.py`.
4. Add its key to the first test in tests/data/transforms/test_mixing.py, and look at the result
   with `detkit preview`.

To try one out without changing detkit, name your own class in `augment.transforms`.
"""
