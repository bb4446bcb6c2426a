"""The detector's diagnosis, and its packed form for the next service."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault, FlagReason
from steadfuse.recording import Bools, Floats, Ints


class Diagnosis(NamedTuple):
    """Each array is (tick, asset, sensor), or (tick, asset) where marked. Values are in the sensors' own units."""

    fault: Ints  # a `Fault` code
    reason: Ints  # a `FlagReason` code: the rule that supports the flag at this tick
    confidence: Floats  # 1 − P(healthy)
    reading: Floats  # the level as received; NaN while the sensor is missing
    value: Floats  # the reading, or its reconstruction while flagged; NaN where it cannot be reconstructed
    deviation: Floats  # the recent mean of the reading less its prediction
    is_conclusive: Bools  # missing, flat for long, or further from its prediction than ever while healthy
    weight: Floats
    is_ambiguous: Bools  # the sensor disagrees with another, and the fault cannot be isolated
    anomaly_score: Floats  # its process anomaly score; `anomaly` is the largest of these
    estimate: Floats  # (tick, asset); NaN where there is none
    sigma: Floats  # (tick, asset)
    is_reliable: Bools  # (tick, asset): the estimate is usable or, without one, every flagged sensor is reconstructed


PER_SENSOR_FIELD_COUNT = Diagnosis._fields.index("estimate")


def concatenate_ticks(parts: Sequence[Diagnosis]) -> Diagnosis:
    """Concatenate `parts`, which cover consecutive intervals, along the tick axis."""
    return parts[0] if len(parts) == 1 else Diagnosis(*map(np.concatenate, zip(*parts, strict=True)))


def concatenate_assets(parts: Sequence[Diagnosis]) -> Diagnosis:
    """Concatenate `parts`, which cover the same ticks, along the asset axis."""
    return Diagnosis(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))


def create_dropout_diagnosis(tick_count: int, asset_count: int, sensor_count: int) -> Diagnosis:
    """Return the diagnosis of `tick_count` ticks at which no sensor of any asset was received."""
    shape = (tick_count, asset_count, sensor_count)
    unknown = np.full(shape, np.nan)
    return Diagnosis(
        fault=np.full(shape, Fault.DROPOUT.code),
        reason=np.full(shape, FlagReason.TIMEOUT.code),
        confidence=np.ones(shape),
        reading=unknown,
        value=unknown,
        deviation=unknown,
        is_conclusive=np.ones(shape, bool),
        weight=np.full(shape, 1 / sensor_count),
        is_ambiguous=np.zeros(shape, bool),
        anomaly_score=np.zeros(shape),
        estimate=unknown[..., 0],
        sigma=unknown[..., 0],
        is_reliable=np.zeros(shape[:-1], bool),
    )


def get_packed_width(sensor_count: int) -> int:
    """Return how many numbers `pack_diagnosis` gives for one tick of an asset with `sensor_count` sensors."""
    return PER_SENSOR_FIELD_COUNT * sensor_count + len(Diagnosis._fields) - PER_SENSOR_FIELD_COUNT


def pack_diagnosis(diagnosis: Diagnosis) -> Floats:
    """Return `diagnosis` as one array (tick, asset, `get_packed_width`)."""
    per_asset = [array[..., None] for array in diagnosis[PER_SENSOR_FIELD_COUNT:]]
    return np.concatenate([*diagnosis[:PER_SENSOR_FIELD_COUNT], *per_asset], -1, dtype=float)


def unpack_diagnosis(packed: Floats, sensor_count: int) -> Diagnosis:
    """Invert `pack_diagnosis` for assets with `sensor_count` sensors."""
    per_sensor_width = PER_SENSOR_FIELD_COUNT * sensor_count
    per_sensor = [packed[..., start : start + sensor_count] for start in range(0, per_sensor_width, sensor_count)]
    floats = Diagnosis(*per_sensor, *packed[..., per_sensor_width:].transpose(2, 0, 1))
    booleans = {name: getattr(floats, name) > 0 for name in ("is_conclusive", "is_ambiguous", "is_reliable")}
    return floats._replace(fault=floats.fault.astype(int), reason=floats.reason.astype(int), **booleans)
