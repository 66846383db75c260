"""How loops, DataLoaders and trainers read a frame."""
