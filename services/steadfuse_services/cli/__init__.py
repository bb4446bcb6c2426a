"""The entry point of the `steadfuse` command. Importing it loads no numpy, pyarrow or rich."""

import os
from typing import Any

import click

from steadfuse.errors import SteadfuseError
from steadfuse_services.cli.commands.demo import demo
from steadfuse_services.cli.commands.evaluate import evaluate
from steadfuse_services.cli.commands.explain import explain
from steadfuse_services.cli.commands.init import init
from steadfuse_services.cli.commands.inspect import inspect
from steadfuse_services.cli.commands.models import models
from steadfuse_services.cli.commands.play import play
from steadfuse_services.cli.commands.prognosis import prognosis
from steadfuse_services.cli.commands.record import record
from steadfuse_services.cli.commands.replay import replay
from steadfuse_services.cli.commands.retrain import retrain
from steadfuse_services.cli.commands.run import run
from steadfuse_services.cli.commands.serve import serve
from steadfuse_services.cli.commands.simulate import simulate
from steadfuse_services.cli.commands.stack import stack
from steadfuse_services.cli.commands.topics import topics
from steadfuse_services.cli.commands.train import train
from steadfuse_services.cli.commands.verify import verify

# The optional libraries that each extra installs.
LIBRARIES_BY_EXTRA = {
    "files": ("charset_normalizer", "pyarrow", "python_calamine"),
    "cloud": (
        "torch",
        "scipy",
        "sklearn",
        "onnx",
        "onnx_ir",
        "onnxscript",
        "threadpoolctl",
        "control",
        "cvxpy",
        "captum",
    ),
}
# These commands need the `cloud` extra, which includes `files`, whichever import fails first.
CLOUD_COMMANDS = ("train", "retrain", "evaluate", "explain", "verify")


class CommandGroup(click.Group):
    """Reports a `SteadfuseError` or a missing optional library in one line, without a traceback."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for command in self.commands.values():  # Without `short_help`, click truncates each summary to one line.
            command.short_help = (command.help or "").partition("\n\n")[0]
        super().format_commands(ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SteadfuseError as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            library = (error.name or "").partition(".")[0]
            for extra, libraries in LIBRARIES_BY_EXTRA.items():
                if library in libraries:
                    extra = "cloud" if ctx.invoked_subcommand in CLOUD_COMMANDS else extra
                    raise click.ClickException(
                        f"`{ctx.invoked_subcommand}` needs the `{extra}` extra: pip install 'steadfuse[{extra}]'"
                    ) from error
            raise


@click.group(
    cls=CommandGroup,
    commands=[
        demo,
        train,
        retrain,
        replay,
        evaluate,
        explain,
        verify,
        prognosis,
        run,
        serve,
        models,
        simulate,
        stack,
        inspect,
        init,
        record,
        play,
        topics,
    ],
)
@click.version_option(package_name="steadfuse")
def main() -> None:
    """Fault-tolerant sensor fusion and control over MQTT."""
    # The matrices are small, so a BLAS thread pool would only busy-wait on the other services' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
