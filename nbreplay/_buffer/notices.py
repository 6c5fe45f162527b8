"""Warnings about steps that were stored, but perhaps not as their caller meant."""

import warnings

from nbreplay.kernels import _view

_TEXTS = {
    _view.OVERFLOWED: "these steps need more rows than the buffer has, so only the newest are kept",
    _view.MOSTLY_BREAKS: (
        "most steps' obs is not the last next_obs of their stream, so each starts a new episode, "
        "and n_step, length and frame_stack have nothing to join. Add steps in order, give each "
        "environment its own stream, and copy an observation that the environment overwrites"
    ),
    _view.UNDECLARED_AUTORESET: (
        "an episode starts at the last one's final observation, as the filler step of a "
        "next-step vector environment does. Give the view autoreset='next_step' to drop "
        "such steps, or 'same_step' or 'disabled' to keep them"
    ),
}


def warn_of(notices: int, stacklevel: int) -> None:
    for notice, text in _TEXTS.items():
        if notices & notice:
            warnings.warn(text, stacklevel=stacklevel + 1)
