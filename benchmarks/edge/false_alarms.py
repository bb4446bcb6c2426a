"""Count alarms on a healthy simulated line at a period of 1 s: 30 days of operation, and a week with nightly stops.

python -m benchmarks.edge.false_alarms
"""

import click

from benchmarks.support.process_line import DAY_S, simulate_process_line
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.evaluation.alarm_replay import replay_alarms
from steadfuse_cloud.evaluation.scores import find_rising_edges
from steadfuse_cloud.train import train
from steadfuse_edge import Model
from steadfuse_edge.fusion.fault_category import is_signal_fault
from steadfuse_edge.pipeline import Pipeline

SENSOR_COUNT = 5
TRAINING_DAY_COUNT = 2


def report_alarms(model: Model, day_count: int, has_stops: bool) -> None:
    """Print the flags and alarms of one continuous run, which is processed in chunks of one day."""
    recording = simulate_process_line(SENSOR_COUNT, day_count * DAY_S, seed=1, has_stops=has_stops)
    pipeline = Pipeline(model)
    flag_count = 0
    alarms = []
    for start_us in recording["s0"].time[::DAY_S]:
        samples = {
            name: signal.slice_time(start_us - 1, start_us + (DAY_S - 1) * SECOND_US)
            for name, signal in recording.items()
        }
        diagnosis = pipeline.diagnose_frames(pipeline.build_frames([samples], start_us // SECOND_US, DAY_S))
        flag_count += find_rising_edges(is_signal_fault(diagnosis.fault)).sum()
        alarms += replay_alarms(model, diagnosis)
    operation = "with nightly stops" if has_stops else "of continuous operation"
    print(f"{day_count} days {operation}: {flag_count} flags, {len(alarms)} alarms")
    print(f"  the extended on-delay is {model.description.calibration.extended_on_delay_ticks} s")
    for alarm in alarms[:10]:
        print(f"  {alarm.time:%H:%M:%S} {alarm.text}")


@click.command()
@click.option("--minutes", default=4.0, help="The longest that training may take.")
def main(minutes: float) -> None:
    model = train(
        simulate_process_line(SENSOR_COUNT, TRAINING_DAY_COUNT * DAY_S, seed=0, has_stops=True), minutes=minutes
    ).model
    report_alarms(model, 7, has_stops=True)
    report_alarms(model, 30, has_stops=False)


if __name__ == "__main__":
    main()
