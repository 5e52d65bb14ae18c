"""Least squares by a trust-region Gauss-Newton method, and curve fits on top of it."""
