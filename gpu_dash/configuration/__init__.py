"""What stands behind `Settings`: reading the file and the variables, and checking values against hardware."""
