"""The benchmark cases. This module imports no heavy library, so that it adds nothing to a command's peak memory."""

from pathlib import Path
from typing import NamedTuple

DEMO_DIRECTORY = Path(__file__).parents[2] / "services/steadfuse_services/demo"
DEMO_MODEL_DIRECTORY = DEMO_DIRECTORY / "model"
TRAINING_MINUTES = 0.05  # Training runs until its time limit, so a short limit exposes the other costs.
TRIAL_COUNT = 4
STEP_COUNT = 10
# These are slow, and repeat the work of their commands, so they run only when selected.
OPTIONAL_CASES = {(feature, "python") for feature in ("train", "retrain", "evaluate", "explain")}
INTERFACES = ("command", "python", "mqtt", "dashboard")


class BenchmarkCase(NamedTuple):
    feature: str
    interface: str
    input_description: str  # of the typical input; the large input is ten times its size
    # A command's arguments, in which each float is scaled by the size; or MODULE.NAME of a function of the size.
    job: tuple[object, ...] | str
    inputs: tuple[str, ...] = ()  # file names; or, for a model, the feature whose command writes it


def make_command_case(feature: str, input_description: str, command_line: str, *inputs: str) -> BenchmarkCase:
    """Build a case from `command_line`, in which an argument such as `*20` is scaled by the input size."""
    placeholders = {"MODEL": DEMO_MODEL_DIRECTORY, "PLANT": DEMO_DIRECTORY / "plant.toml"}
    arguments = (
        float(argument[1:]) if argument.startswith("*") else placeholders.get(argument, argument)
        for argument in command_line.split()
    )
    return BenchmarkCase(feature, "command", input_description, tuple(arguments), inputs)


PUMP_INPUT = "6 minutes of the pump"
LONG_INPUT = "10,000 ticks of 6 sensors"
EXPORT_INPUT = "100,000 rows of 12 sensors"
TRAINING_OPTIONS = f"--minutes {TRAINING_MINUTES}"
TRIAL_OPTIONS = f"--model MODEL --trials {TRIAL_COUNT} --report report.html"
FLEET_INPUT = "20 machines of 200 cycles"
FAULTY_FILE = "faulty.parquet"
HEALTHY_FILE = "healthy.parquet"
CASES = (
    make_command_case("help", "", "--help"),
    make_command_case("simulate", PUMP_INPUT, "simulate --minutes *6 --out simulated.parquet"),
    make_command_case("read", EXPORT_INPUT, "inspect export.csv", "export.csv"),
    BenchmarkCase("read", "python", EXPORT_INPUT, "calls.measure_read", ("export.csv",)),
    BenchmarkCase("write", "python", LONG_INPUT, "calls.measure_write", ("long.parquet",)),
    make_command_case(
        "train", LONG_INPUT, f"train long.parquet {TRAINING_OPTIONS} --out train --report report.html", "long.parquet"
    ),
    BenchmarkCase("train", "python", LONG_INPUT, "calls.measure_train", ("long.parquet",)),
    make_command_case(
        "train-wide", "3 sensors for 10,000 ticks", f"train wide.parquet {TRAINING_OPTIONS} --out wide", "wide.parquet"
    ),
    make_command_case("replay", PUMP_INPUT, f"replay {FAULTY_FILE} --model MODEL --out result.parquet", FAULTY_FILE),
    make_command_case(
        "replay-report",
        PUMP_INPUT,
        f"replay {FAULTY_FILE} --model MODEL --out result.csv --report report.html",
        FAULTY_FILE,
    ),
    BenchmarkCase("replay", "python", PUMP_INPUT, "calls.measure_replay", (FAULTY_FILE,)),
    BenchmarkCase("step", "python", "360 ticks, one by one", "calls.measure_step", (FAULTY_FILE,)),
    make_command_case("evaluate", PUMP_INPUT, f"evaluate {HEALTHY_FILE} {TRIAL_OPTIONS}", HEALTHY_FILE),
    BenchmarkCase("evaluate", "python", PUMP_INPUT, "calls.measure_evaluate", (HEALTHY_FILE,)),
    make_command_case("explain", PUMP_INPUT, f"explain {FAULTY_FILE} {TRIAL_OPTIONS}", FAULTY_FILE),
    BenchmarkCase("explain", "python", PUMP_INPUT, "calls.measure_explain", (FAULTY_FILE,)),
    make_command_case(
        "retrain", PUMP_INPUT, f"retrain {HEALTHY_FILE} --model MODEL {TRAINING_OPTIONS} --out retrained", HEALTHY_FILE
    ),
    BenchmarkCase("retrain", "python", PUMP_INPUT, "calls.measure_retrain", (HEALTHY_FILE,)),
    make_command_case("verify", "11 trials", "verify PLANT --trials *11 --report report.html"),
    make_command_case(
        "life-train", FLEET_INPUT, f"prognosis train fleet.csv --steps {STEP_COUNT} --out life-train", "fleet.csv"
    ),
    make_command_case(
        "life", FLEET_INPUT, "prognosis predict fleet.csv --model life-train --out life.csv", "fleet.csv", "life-train"
    ),
    BenchmarkCase("life", "python", FLEET_INPUT, "calls.measure_life", ("fleet.csv", "life-train")),
    BenchmarkCase("status", "mqtt", "6 pumps; p99 delay", "live.measure_status"),
    BenchmarkCase("control", "mqtt", "6 closed loops; p99 delay", "live.measure_control"),
    BenchmarkCase("gateway", "mqtt", "2,000 JSON readings", "live.measure_gateway"),
    BenchmarkCase("record", "mqtt", "2,000 JSON readings", "live.measure_record"),
    BenchmarkCase("init", "mqtt", "40 topics for 3 s", "live.measure_init"),
    BenchmarkCase("play", "mqtt", "36 s of the pump", "live.measure_play", (FAULTY_FILE,)),
    BenchmarkCase("overview", "dashboard", "20 assets", "pages.measure_overview"),
    BenchmarkCase("asset", "dashboard", "20 assets", "pages.measure_asset"),
    BenchmarkCase("metrics", "dashboard", "20 assets", "pages.measure_metrics"),
    BenchmarkCase("logbook", "dashboard", "10,000 events", "pages.measure_event_log"),
    BenchmarkCase("logbook-csv", "dashboard", "10,000 events", "pages.measure_event_log_csv"),
)
