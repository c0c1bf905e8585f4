"""The `tutelage` command. Results go to standard output, and progress and errors to standard error."""

import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import CycloptsError

from tutelage.cli.commands import app
from tutelage.errors import InputError, TutelageError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except (CycloptsError, TutelageError) as error:
        from tutelage.progress import printable

        print(printable(f"Error: {error}"), file=sys.stderr)
        return 2 if isinstance(error, CycloptsError | InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough; Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def run() -> int:
    """As a process of its own. Collecting among the libraries' million objects would add a second to each command."""
    gc.set_threshold(10_000, 10, 100)
    status = main()
    gc.freeze()
    return status
