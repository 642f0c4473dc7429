import os
import sys

# `python -m` adds the working directory, where a token.py would shadow the standard module.
if not sys.flags.safe_path:
    sys.path[0] = os.path.dirname(sys.executable)  # As for the `relay` executable.

from relay._cli.main import main

sys.exit(main())
