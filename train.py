"""Train a text classifier. The same command as ``optim-jax train``; see ``--help``."""

import sys

from optim_jax.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
