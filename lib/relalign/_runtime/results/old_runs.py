"""Upgrading a run's file of an older format, as it is opened."""

import json
from collections.abc import Callable

from relalign._runtime.tensors import Tensors


def upgrade_run(
    tensors: Tensors, header: dict[str, str], checksum: Callable[[Tensors, str], str]
) -> tuple[Tensors, dict[str, str]]:
    """Give the tensors and the header of a run's file as today's format would hold them.

    A file of format 1 has no scaling and no latents of other epochs, and nothing can supply those. A damaged file is
    returned as it is, so that its checksum stays wrong.
    """
    if int(header["format"]) != 1:
        return tensors, header
    if header["sha256"] != checksum(tensors, ""):  # its checksum did not cover the settings
        return tensors, header

    # The last column of its history was the alignment. Its loss was always the MSE, which is the first column.
    history = tensors["history"]
    tensors = tensors | {"alignment": history[:, 3], "history": history[:, [0, 1, 2, 0]]}

    # Nobody could edit the paper's models yet, so such a run must not be loaded into an edited one.
    settings = json.dumps(json.loads(header["settings"]) | {"unedited": True})
    return tensors, header | {"format": "2", "settings": settings, "sha256": checksum(tensors, settings)}
