"""This package keeps experts in host memory, behind a cache on the device."""
