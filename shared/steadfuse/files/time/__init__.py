"""Parsing, ordering and filtering of a table's timestamps."""
