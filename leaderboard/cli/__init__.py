"""The `epsboard` command. Commands import torch only once they run."""

import sys
import traceback

import typer

from harness.errors import InputError, summary
from leaderboard.cli import entries, gating, measuring, publishing, training
from leaderboard.cli.options import takes_device

BAD_INPUT = 2
CRASH = 3

app = typer.Typer(
    help="Train defenses, measure adversarial robustness, and publish the results.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    training.reproduce, training.study, training.train, training.generate,
    measuring.evaluate, measuring.diagnose, gating.check,
    entries.submit, entries.verify, entries.profile, entries.merge,
    publishing.site, publishing.export,
):  # fmt: skip
    # The first sentence, whole: left to itself, the list of commands cuts it at one line.
    short_help = str(command.__doc__).split(". ")[0].removesuffix(".") + "."
    app.command(short_help=short_help)(command if command is publishing.export else takes_device(command))
app.command("list")(publishing.list_names)


def run(arguments: list[str]) -> int:
    """The exit status."""
    try:
        return int(app(arguments or ["--help"], prog_name="epsboard", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except SystemExit as error:
        # Its status must not pass for the command's, least of all where it is 0.
        print(f"error: the model's code called sys.exit({error.code!r})", file=sys.stderr)
        return BAD_INPUT
    except Exception as error:
        usage = getattr(error, "format_message", None)
        if not usage and not isinstance(error, InputError | OSError):
            traceback.print_exc()
            return CRASH  # not 1, which CI would read as a regression
        print(f"error: {' '.join((usage() if usage else str(error) or summary(error)).split())}", file=sys.stderr)
        return BAD_INPUT


def main() -> None:
    sys.exit(run(sys.argv[1:]))
