"""This package holds packed expert weights."""

from tokenyard._formats import operations as operations
