"""One adapter for each other framework's weights."""
