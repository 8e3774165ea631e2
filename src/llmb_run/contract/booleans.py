"""The words that mean true and false in flags, variables and YAML files."""

TRUE_WORDS = ("true", "yes", "on")
FALSE_WORDS = ("false", "no", "off")


def parse_boolean(text: str, digits: bool = False) -> bool | None:
    """Return the boolean that the text spells in any case, or None. `digits` allows 1 and 0."""
    if digits and text in ("0", "1"):
        return text == "1"
    if text.lower() in TRUE_WORDS:
        return True
    return False if text.lower() in FALSE_WORDS else None
