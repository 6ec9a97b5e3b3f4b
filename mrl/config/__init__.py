"""The schema, and reading it from files and overrides. `make docs` writes docs/reference.md from its docstrings."""
