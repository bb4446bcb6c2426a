"""The TOML config file, which holds the settings that cannot be learned from a recording."""
