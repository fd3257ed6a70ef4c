"""Say what backward saves and what it recomputes.

A *rule* selects operations of a block. A *policy* gives each rule a level, such as must-save. A *verdict* is
what a policy says of one operation.
"""
