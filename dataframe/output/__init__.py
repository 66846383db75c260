"""Displays and exports a frame."""
