"""One query from end to end: compiling it, deciding it, and checking the answer."""
