"""Parse InfluxDB's line protocol."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_KEY = r"(?:[^\\, =\n]|\\.)++"
_VALUE = r'"(?:[^"\\]|\\.)*+"|[^, "\n]++'
_TAG = re.compile(rf",({_KEY})=({_KEY})")
_FIELD = re.compile(rf"({_KEY})=({_VALUE}),?", re.S)
_LINE = re.compile(
    rf"((?:[^\\, \n]|\\.)++)((?:,{_KEY}={_KEY})*+) ++((?:{_KEY}=(?:{_VALUE}),?)++)(?: ++(-?\d{{1,19}}))? *+(?:\n|\Z)",
    re.S,
)
_LINE_SEPARATOR = re.compile(r"(?:\s++|#[^\n]*+)*+")
_ESCAPE = re.compile(r'\\([, ="\\])')
_INTEGER = re.compile(r"-?\d+[iu]")
_BOOLEAN_ABBREVIATIONS = {"t": "true", "T": "true", "f": "false", "F": "false"}


class InfluxPoint(NamedTuple):
    measurement: str
    tags: dict[str, str]
    fields: dict[str, str]
    time: str | None


def parse_line_protocol(payload: bytes) -> Iterator[InfluxPoint]:
    text = payload.decode(errors="replace").replace("\r\n", "\n")
    position = 0
    while (separator := _LINE_SEPARATOR.match(text, position)) and separator.end() < len(text):
        if (line := _LINE.match(text, separator.end())) is None:
            raise ValueError(f"{text[separator.end() :][:60]!r} is not line protocol")
        tags = {_unescape_text(key): _unescape_text(value) for key, value in _TAG.findall(line[2])}
        fields = {_unescape_text(key): _decode_field(value) for key, value in _FIELD.findall(line[3])}
        yield InfluxPoint(_unescape_text(line[1]), tags, fields, line[4])
        position = line.end()


def _unescape_text(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _decode_field(text: str) -> str:
    if text.startswith('"'):
        return _unescape_text(text[1:-1])
    return text[:-1] if _INTEGER.fullmatch(text) else _BOOLEAN_ABBREVIATIONS.get(text, text)
