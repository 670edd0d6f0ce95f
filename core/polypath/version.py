import time

__version__ = "0.3.0"

STARTED = time.monotonic()  # a command's time limit includes its imports
