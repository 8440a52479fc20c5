"""`python -m fastpref` is the `fastpref` command."""

import sys

from fastpref._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
