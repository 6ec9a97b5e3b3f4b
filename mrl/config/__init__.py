"""The config's schema, and reading it from files and overrides."""
