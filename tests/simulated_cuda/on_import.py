"""Importing this installs the device, for `pytest -p` and for a fork server."""

from . import install

install()
