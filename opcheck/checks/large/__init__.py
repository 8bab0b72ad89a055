"""The checks of a point that is too large for the host. Its arrays stay on the device."""
