"""The parts of ``from_torch`` and ``to_torch``."""
