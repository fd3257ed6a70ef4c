"""Make torch's own matrix products run the tuned kernels.

The *switch* puts a Python kernel on a dispatch key that every product passes. That kernel looks up the call's
*route*.
"""
