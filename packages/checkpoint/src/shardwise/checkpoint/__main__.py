"""`python -m shardwise.checkpoint`."""

import sys

from shardwise.checkpoint._command import main

if __name__ == "__main__":
    sys.exit(main())
