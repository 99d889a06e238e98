"""One typed schema, filled from YAML files and KEY=VALUE overrides."""
