"""Loads, downloads and saves complete models."""
