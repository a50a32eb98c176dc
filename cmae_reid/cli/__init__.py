"""The command line: arguments and printing. Each command imports what it needs, so that --help is quick."""

import io
import sys
from typing import Annotated

import typer
from typer import Argument

from cmae_reid.cli import gallery_commands, link_command, model_commands, video_commands
from cmae_reid.cli.console import enable_console_logging, print_warning
from cmae_reid.cli.signals import handle_termination_signals
from cmae_reid.errors import CMAEError, use_flags
from cmae_reid.progress import enable_progress

app = typer.Typer(
    help="Adapt a re-identification backbone to your cameras, then link, count and search people.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(model_commands.demo)
app.command()(model_commands.run)

app.command()(video_commands.track)
app.command()(video_commands.crop)
app.command()(model_commands.fit)
app.command()(link_command.link)
app.command()(model_commands.evaluate)
app.command()(model_commands.export)

app.command()(gallery_commands.index)
app.command()(gallery_commands.search)
app.command()(gallery_commands.info)
app.command()(gallery_commands.serve)


@app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
def train(arguments: Annotated[list[str] | None, Argument()] = None) -> None:
    """Train or test with torchreid, with the stage in a `cmae:` section."""
    from importlib.metadata import entry_points

    entry_points(group="cmae_reid.commands")["train"].load()(arguments or [])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with handle_termination_signals(), enable_progress(), enable_console_logging(), use_flags():
            app()
    except CMAEError as error:
        print_warning(f"Error: {error}")
        sys.exit(1)
