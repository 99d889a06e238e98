"""Finds the label files of each split under a path that the user gave.

`inventory.py` and `masks.py` give every file a role, and `search.py` then chooses a `Layout`. Where they
disagree, the earlier of these wins:

1. The config: `data.format`, `data.names`, `data.images` and `data.val`.
2. The file that the user named.
3. What the dataset says about itself: its data.yaml (`data_yaml.py`), its class names
   (`class_names.py`) and its lists of images (`splits.py`).
4. The usual names of files and folders (`splits.py`, `layout.py`).

`sources.py` is the way in. It also reports every file that looks like labels and was not used, so
that a wrong guess never loses labels silently.
"""
