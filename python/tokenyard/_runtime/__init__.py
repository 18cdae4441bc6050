"""Loading the compiled library, and calling its operators."""
