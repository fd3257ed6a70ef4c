"""Let the pickles of earlier releases load."""

from ._common.old_names import alias
from ._tokens.notes import NoteLabels
from ._unpadding.model import HookOfAnOldPickle


def restore_old_names() -> None:
    alias("_unpadding.hooks", NoteLabels, Unpad=HookOfAnOldPickle, Repad=HookOfAnOldPickle)
