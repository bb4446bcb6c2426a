"""The implementation of `steadfuse verify`: margins, tuning, certificates and closed-loop trials."""
