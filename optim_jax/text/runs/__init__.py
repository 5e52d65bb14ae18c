"""Training runs of the text classifier: their settings, their folders, and fitting."""
