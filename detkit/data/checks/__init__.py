"""The checks that data passes before anything runs on the device. There are two gates.

Gate 1 checks the whole dataset before a model exists. `inspection.py` runs these, in this order:

    images.py           every image is there, decodes, and has the size that its labels give
    box_convention.py   the boxes are [x, y, width, height] in pixels
    objects.py          objects that are unusable, need a repair, or disagree with their box
    splits.py           a split as a whole; `data/leaks.py` then takes other splits' images out of training
    classes.py          classes that a split lacks, that a flip would mislabel, or that no anchor fits

These checks raise nothing. They add to a `Findings`, so that one pass reports every fault.
Gate 2 is `targets.py`. It checks each sample after augmentation, and raises at the first fault.

To add a check to gate 1 (`check_missing_masks` in `splits.py` is a short example):

1. Give its finding a code, a description and a fix in `detkit/data/finding_kinds.py`. The table
   that you put it in sets its level. Then run `python -m scripts.findings_reference`.
2. Write a function that takes the Annotations and the Findings. Work on whole columns of
   `annotations.objects`, since there can be millions, and pass the resulting bool [N] to
   `findings.add_objects`. Do not import torch: `detkit check` runs without it.
3. Call it from `Inspection.add` if it needs only one split, or from `Inspection.compare` if it
   needs several, or the settings of the model or the augmentation.
4. Test it in tests/data/checks/test_checks.py, by spoiling the small dataset that `coco()` gives.
"""
