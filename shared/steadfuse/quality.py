"""The qualities and missing-value markers that files and device payloads share."""

import re
import unicodedata

MISSING_VALUE_PATTERN = re.compile(
    r"[-–—?*#.]+|[+-]?(?:nan|inf|infinity)|n/?a|n\.a\.|null|none|nil|missing|unavailable|unknown|undefined|invalid"
    r"|bad.*|err(?:or)?|fault|fail(?:ed|ure)?|no data|(?:i/o )?timeout|comm fail|offline|over(?:flow|range)?|#\S+",
    re.I,
)

OPC_DA_GOOD = range(192, 220)
# OPC DA's bad and uncertain substatuses with their limit bits, and Sparkplug's STALE. 0 to 3 differ between systems.
BAD_CODES = frozenset((*range(4, 36), *range(64, 92), 500))
MIN_OPC_UA_SUBCODE = 0x0001_0000  # The lower 16 bits of a status code are flags.
MIN_OPC_UA_UNCERTAIN = 0x4000_0000

_GOOD_TEXT = re.compile(r"good.*|ok|okay|valid|normal|pass(ed)?|gut|bueno|true|yes|on|[gty]", re.I)
_BAD_TEXT = re.compile(
    r"(bad|uncertain|invalid|questionable|suspect|stale|fail|err|fault|schlecht).*|false|no|off|[bufn]", re.I
)
_TEXT_WITH_STATUS_CODE = re.compile(r".*\((0x[0-9a-f]{1,8})\)", re.I)  # Telegraf writes `OK (0x0)`.


def is_good_status_code(code: float) -> bool:
    """Return whether an OPC UA status code has the severity Good. A bad code is negative as a signed integer."""
    return 0 <= code < MIN_OPC_UA_UNCERTAIN


def classify_quality_code(code: float) -> bool | None:
    """Return whether `code` is good, or None if its meaning depends on the system, as that of 0 and 1 does."""
    if not 0 <= code < MIN_OPC_UA_SUBCODE:
        return is_good_status_code(code)
    if code in BAD_CODES:
        return False
    return True if code in OPC_DA_GOOD else None


def classify_quality_text(text: str) -> bool | None:
    """Return whether `text` names a good quality, or None if it names no known quality."""
    text = unicodedata.normalize("NFKC", text)  # East Asian keyboards give full-width letters.
    if match := _TEXT_WITH_STATUS_CODE.fullmatch(text):
        return is_good_status_code(int(match[1], 16))
    if _GOOD_TEXT.fullmatch(text):
        return True
    return False if _BAD_TEXT.fullmatch(text) or MISSING_VALUE_PATTERN.fullmatch(text) else None
