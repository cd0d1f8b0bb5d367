"""What setup.py needs to compile the project. It is not installed."""
