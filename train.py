"""Train a text classifier. The same command as ``optim-jax train``; see ``--help``."""

import sys

from optim_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
