"""``python -m optim_jax`` is the ``optim-jax`` command."""

import sys

from optim_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
