"""How the values of a column, a row and a dataset are represented."""
