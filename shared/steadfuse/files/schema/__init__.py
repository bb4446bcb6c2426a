"""Detection of a table's header, and of each column's type and role."""
