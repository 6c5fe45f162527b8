"""What a drop-in or an SB3 buffer is pickled as: values that do not depend on its insides."""

from typing import Any

FORMAT = 1


def packed(owner: object, private: tuple[str, ...], **values: Any) -> dict[str, Any]:
    """`values` stand in for the `private` attributes. Others, a subclass's too, go as they are."""
    attributes = {name: value for name, value in vars(owner).items() if name not in private}
    return {"format": FORMAT, "attributes": attributes, **values}


def unpack_attributes(owner: object, state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise ValueError(
            f"{type(owner).__name__}: expected a pickle of format {FORMAT} at most, got "
            f"{state['format']}. Upgrade nbreplay to read it"
        )
    vars(owner).update(state["attributes"])
