"""Score HDR pictures, and rerun the papers' experiments.

The metrics and the experiments are in x2hdr_lib/evaluation, and docs/experiments.md has their results.

    python evaluate.py --help
"""

import sys

from x2hdr_lib.cli.evaluate import main

if __name__ == "__main__":
    sys.exit(main())
