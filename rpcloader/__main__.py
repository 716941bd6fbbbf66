"""`python -m rpcloader`: the same as the `rpcloader` command."""

import sys

from rpcloader.cli import main

if __name__ == "__main__":
    sys.exit(main())
