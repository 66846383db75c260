"""Caches decoded images in a memory map that is shared between threads and processes."""
