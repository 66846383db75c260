"""The deferred image representation (`Recipe`) and the operations built on it."""
