"""Move what blocks keep to the host and back, behind the compute.

The *courier* decides when each *parcel* is copied, waited for and freed. The *link* does so on a device.
"""
