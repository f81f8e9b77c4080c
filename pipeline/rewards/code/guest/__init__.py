"""The code that is copied into a sandbox. It needs only the standard library of Python 3.8."""
