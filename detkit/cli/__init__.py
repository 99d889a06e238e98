"""The command line: each verb parses its arguments, calls api/ and prints.

Packages with native code are imported only inside a verb's `run_` function. So `--help` stays quick,
and `doctor` works without them.
"""
