"""Interpret the result of a source's `good` expression."""

from contextlib import suppress

from steadfuse.quality import classify_quality_code, classify_quality_text
from steadfuse_edge.gateway.formats import opcua


def classify_quality(quality: object) -> bool | None:
    """Return whether `quality` is good, or None for a text or number that is not a known quality."""
    if quality is True or not quality:
        return bool(quality)
    if isinstance(quality, str):
        text = quality.strip()
        with suppress(ValueError):
            return classify_quality(int(text, 16) if text.lower().startswith("0x") else float(text))
        return classify_quality_text(text)
    if isinstance(quality, int | float):
        return quality == 1 or classify_quality_code(quality)
    return not (opcua.is_status_object(quality) and opcua.is_bad_status(quality))
