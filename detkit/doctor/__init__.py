"""The installation's self-test, `detkit doctor`.

It separates a broken installation from bad data: every check runs on inputs that detkit makes itself.
"""
