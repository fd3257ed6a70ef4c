"""Read and write the files of tuning.

A *result* is the timings of one problem on one *machine*. TunableOp is torch's own tuner, whose files have
*entries*.
"""
