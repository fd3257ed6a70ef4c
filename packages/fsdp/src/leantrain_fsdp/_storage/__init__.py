"""Move a sharded model's tensors from and to files.

*Weights* are a pretrained model's, and are read once, while sharding. A *checkpoint* also holds the
optimizer, and resumes on any number of ranks.
"""
