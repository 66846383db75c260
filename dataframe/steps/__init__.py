"""The operations of `DataFrame`. Each is a function that a mixin binds as a method."""
