"""From files on disk to checked batches. Everything here runs on the CPU.

    path -> discovery/ -> formats/ -> Annotations -> checks/ -> Dataset -> transforms/ -> Batch

`preparation.py` runs the first half of that, and `loading/` the second. The files beside this one
hold what the folders share, such as the labels in memory and the findings of the checks.
"""
