"""HTML components and styles for the reports and the dashboard. A report is one self-contained file.

    from steadfuse_services.pages import Check, Level, Line, chart, checks, figures, section, table, write_report

    write_report(
        path,
        "Stability of the loop",
        "plant.toml, at a period of 0.1 s",
        checks(Check("Gain margin over 6 dB", passed=True, found="14 dB")),
        figures({"Settling time": "1.4 s", "Overshoot": "3 %"}),
        section(
            "Margins",
            "A string in a section is a paragraph.",
            table(["mode", "phase margin"], [["nominal", "62°"]]),
            chart("Open loop", Line("nominal", hertz, decibels), Level("0 dB", 0), x="Hz", y="dB", log_x=True),
        ),
    )

Every string is escaped. Any `htpy` element can be passed as a part of a report or section. A command takes
its `--report` option from `cli.options`, and the module of its report is in `reports`.
"""

from steadfuse_services.pages.charts import Band, Dots, Level, Line, Span, chart, heat_map
from steadfuse_services.pages.parts import Check, badge, bar, checks, figures, grid, heat_table, section, table
from steadfuse_services.pages.report import write_report

__all__ = [
    "Band",
    "Check",
    "Dots",
    "Level",
    "Line",
    "Span",
    "badge",
    "bar",
    "chart",
    "checks",
    "figures",
    "grid",
    "heat_map",
    "heat_table",
    "section",
    "table",
    "write_report",
]
