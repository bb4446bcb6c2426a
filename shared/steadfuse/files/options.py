"""The options that resolve what a file leaves ambiguous."""

from dataclasses import dataclass
from typing import Literal

DateOrder = Literal["dmy", "mdy", "ymd"]
TimeUnit = Literal["ns", "us", "ms", "s", "min", "h", "days", "excel"]
DecimalSeparator = Literal["point", "comma"]


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the command-line option of the same name. An unset field is inferred from the file.

    Attributes:
        timezone: The zone of times that state none, such as `Europe/Rome` or `+01:00`.
        date_order: The order of day, month and year in dates such as `01/02/2024`.
        time_column: The names of the columns that give the time.
        time_unit: The unit of times that are plain numbers.
        interval: The seconds between a sensor's rows. It replaces every time but the first.
        sensor_column: The names of the columns that identify a row's sensor.
        ignore: The names of columns or sensors to skip.
        decimal: The decimal separator.
        missing: Additional error codes, which are read as invalid.
        keep_codes: Whether the common error codes are read as values.
        good_quality: The cells of a quality column that mean a good reading.
        encoding: The text encoding.
        sheet: The name of the workbook's sheet.
        since: The first time to read, in ISO 8601. It is in `timezone` unless it states a zone.
        until: The time at which reading stops, exclusive, in the same form as `since`.
    """

    timezone: str | None = None
    date_order: DateOrder | None = None
    time_column: tuple[str, ...] = ()
    time_unit: TimeUnit | None = None
    interval: float | None = None
    sensor_column: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    decimal: DecimalSeparator | None = None
    missing: tuple[float, ...] = ()
    keep_codes: bool = False
    good_quality: tuple[str, ...] = ()
    encoding: str | None = None
    sheet: str | None = None
    since: str | None = None
    until: str | None = None
