"""Threads, processes, memory, devices and ranks."""
