"""The native library: loading it, and calling it from Python."""
