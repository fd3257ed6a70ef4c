"""From people's files to batches of tokens.

files      a name -> files, and their formats
rows       a file -> rows, which are dicts; through lines, and for CSV through tables
layouts    a row -> a text, or a chat; through cells, and through fields for what is not to be trained on
chats      a chat -> a text in the model's template, and the spans of it that are trained on
tokens     texts -> examples of up to --max-length tokens
examples   keeps them in a memory-mapped table
batches    examples -> the micro-batches of each step
"""

from .batches import InBatches, Step, batch_of, largest_batch, plan_steps
from .examples import Example, Examples, load_examples
from .files import FORMATS, DataError
from .layouts import COLUMNS

__all__ = [
    "COLUMNS",
    "FORMATS",
    "DataError",
    "Example",
    "Examples",
    "InBatches",
    "Step",
    "batch_of",
    "largest_batch",
    "load_examples",
    "plan_steps",
]
