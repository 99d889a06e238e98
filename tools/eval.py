"""The same as `detkit eval`."""

import sys

from detkit.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
