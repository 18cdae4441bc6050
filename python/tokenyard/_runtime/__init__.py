"""This package loads the compiled library, and calls its operators."""
