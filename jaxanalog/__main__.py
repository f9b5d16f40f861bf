"""`python -m jaxanalog`, the same as the `jaxanalog` command."""

import sys

from jaxanalog._src.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
