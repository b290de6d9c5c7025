"""What is behind `check_op`."""
