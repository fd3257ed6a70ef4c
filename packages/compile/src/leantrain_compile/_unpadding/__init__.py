"""Leave a batch's padding out of the work, where no code that we do not control can tell.

The model keeps its padded batch, its mask and its attention's name. Only a module whose trace shows that it
is *tokenwise*, which means that it treats each token alone, gets the *kept* tokens in one row. That is a
whole block if it mixes tokens nowhere but in an attention call that we can serve. In any other block it is
the largest such *parts*, as an MLP or a projection.
"""
