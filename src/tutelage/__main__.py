import sys

from tutelage.cli import run

sys.exit(run())
