"""Saves on disk: writing them, reading them, and bringing earlier formats up to date."""
