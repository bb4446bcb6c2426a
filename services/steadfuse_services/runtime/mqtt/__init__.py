"""The broker connection, and its protection against floods and overload."""
