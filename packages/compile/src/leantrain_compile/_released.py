"""Let the pickles of earlier releases load."""

from ._common.old_names import alias
from ._unpadding.model import HookOfAnOldPickle
from ._unpadding.notes import NoteLabels


def restore_old_names() -> None:
    alias("_unpadding.hooks", NoteLabels, Unpad=HookOfAnOldPickle, Repad=HookOfAnOldPickle)
