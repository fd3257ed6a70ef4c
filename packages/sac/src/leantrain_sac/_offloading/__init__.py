"""Move what blocks keep to the host and back, while the device computes.

The `offloader` decides when each storage is copied, waited for and freed. A `copy_stream` does so on a
device.
"""
