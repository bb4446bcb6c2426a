"""Decoding of device payloads into blocks of samples."""
