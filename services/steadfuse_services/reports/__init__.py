"""The HTML report of each command, built from `steadfuse_services.pages`."""
