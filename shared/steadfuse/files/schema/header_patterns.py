"""Patterns for the words in exports' headers and cells. Header patterns match the result of `normalise_header`."""

import re
import unicodedata


def normalise_header(name: str) -> str:
    """Return `name` in lower case, without accents or punctuation: `_TagName` becomes `tag name`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKD", name).replace("μ", "u"))
    return " ".join(re.findall(r"[^\W_]+", re.sub("[\u0300-\u036f]", "", spaced).lower()))


def _compile_alternatives(alternatives: str) -> re.Pattern[str]:
    return re.compile(f"(?:{alternatives})", re.X)


_TIME_WORD = r"""time|date|stamp|timestamp|datetime|timestring|ts|epoch|unix|unixtime|elapsed|uptime
    |last\ (?:changed|updated)|(?:created|recorded|measured)\ at
    |zeit|zeitstempel|uhrzeit|datum|fecha|hora|tiempo|heure|temps|horodatage
    |ora|tijd|tid|czas|时间|時間|日時|время|дата"""
_TIME_QUALIFIER = r"""utc|gmt|local|iso|and|of|day|in|since|start|boot|sample|log|event|source|rel|relative|abs|string
    |ns|us|ms|s|secs?|(?:nano|micro|milli)?seconds|millis|micros|min|minutes|h|hours|days|\d+"""
TIME_HEADER = _compile_alternatives(
    rf"(?:(?:{_TIME_QUALIFIER})\ )*(?:{_TIME_WORD})(?:\ ?(?:{_TIME_WORD})|\ (?:{_TIME_QUALIFIER}))*"
    r"|t\ (?:stamp|ns|us|ms|s|sec|min)|ms|us|secs?|(?:milli|micro)?seconds|millis|micros"
)
DATE_HEADER = re.compile(r"date|datum|fecha")
MILLISECOND_HEADER = _compile_alternatives(r"millitm|msec|ms|millis|milliseconds?")
TIME_PART_HEADERS = {
    "year": _compile_alternatives(r"year|yyyy|yr|jahr"),
    "month": _compile_alternatives(r"month|mo|monat"),
    "day": _compile_alternatives(r"day|dd|dy|tag"),
    "hour": _compile_alternatives(r"hour|hh|hr|stunde"),
    "minute": _compile_alternatives(r"minute|min|mn"),
    "second": _compile_alternatives(r"second|sec|ss|sekunde"),
}

SENSOR_HEADER = _compile_alternatives(
    r"""(?:sensor|tag|var|variable|signal|channel|metric|point|parameter|entity|item|series|field|property)
    (?:\ ?(?:name|id|path|key))?|name|topic|key|quantity|measurement|messstelle|capteur"""
)
DEVICE_HEADER = _compile_alternatives(
    r"(?:device|asset|machine|station|site|location|room|node|mote|host|equipment|logger)(?:\ ?(?:name|id))?"
)
VALUE_HEADER = _compile_alternatives(
    r"(?:var|tag|sensor|numeric|float)?\ ?(?:value|val|reading)(?:\ y)?|v|state|wert|messwert|valor|valeur"
)
UNIT_HEADER = _compile_alternatives(r"(?:eng\w*\ )?units?(?:\ of\ measure\w*)?|uom|einheit|unidad|unite")
VALIDITY_HEADER = _compile_alternatives(r"(?:is\ )?(?:valid|validity|good)")
QUALITY_HEADER = _compile_alternatives(
    r"(?:opc|data)?\ ?(?:quality|qualitat|calidad|qc|qual)(?:\ ?(?:code|flag))?|status\ ?code|dataintegrity"
)
STATUS_HEADER = _compile_alternatives(r"status|flag")

SWITCH_STATES = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "open": 1.0, "closed": 0.0, "yes": 1.0, "no": 0.0}

_ONE_UNIT = r"""(?:[°º]\s?[CFK]?|deg(?:rees?)?\s?[CF]?|%\s?(?:RH)?|[CFK]|pp[mb]|rpm|psi[ag]?|inHg|mmHg|dBA?|mph|miles
    |[kMGmµμunchd]?(?:Pa|bar[ag]?|V|A|Wh?|VA|Hz|g|m|s|[lL]|N|Nm|J|S|Ω|ohm|lx|lux|rad|t)|Bar|Volts?|Amps?
    |h|hr|hour|min|sec|gpm|cfm|ft|in|pH|NTU)(?:\^?[23²³])?"""
UNIT_PATTERN = re.compile(rf"{_ONE_UNIT}(?:\s?[/·]\s?{_ONE_UNIT})*", re.X)


def extract_unit(name: str) -> str:
    """Return the unit that `name` has in brackets, or an empty string."""
    if bracketed := [text for text in re.findall(r"\[([^\[\]]+)\]", name) if not text.isdigit()]:
        return bracketed[-1].strip()
    parenthesised = re.search(r"\(([^()]+)\)$", name)
    return parenthesised[1].strip() if parenthesised and UNIT_PATTERN.fullmatch(parenthesised[1].strip()) else ""
