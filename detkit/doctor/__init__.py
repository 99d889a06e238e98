"""Tells a broken installation from bad data: every check here runs on inputs that detkit makes itself."""
