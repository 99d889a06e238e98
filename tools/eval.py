"""The same as `detkit eval`."""

from detkit.cli.main import program

if __name__ == "__main__":
    program("eval")
