"""The same work, written for each library that takes part in a race."""
