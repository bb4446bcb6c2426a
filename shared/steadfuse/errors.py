"""The exception for errors that a user can correct."""


class SteadfuseError(Exception):
    """A file, config, model or server cannot be used. The message names the cause."""
