"""How settings are written: the file, the variables, and the table of functions."""
