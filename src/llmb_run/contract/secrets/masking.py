"""Recognising variables and parameters that hold a secret, and masking it.

A value is secret as a whole, by its name, or has a secret inside it, as a URL may have a password.
A masked value contains MASK, which tells a reader to look the real value up again.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from llmb_run.contract.secrets.forms import MASK as MASK
from llmb_run.contract.secrets.forms import Span, address_spans, form_spans, hidden, looks_random
from llmb_run.contract.secrets.forms import is_ordinary as is_ordinary

# A shorter value, such as `1`, would match all over a log.
_MIN_SECRET = 6

# The patterns are compiled when first used, as most commands need few of them.
# Patterns for names are matched against the name's words, in capitals and joined by spaces.
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_SECRET_WORD = (
    r"(SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|PASSCODE|CREDENTIALS?)\b"
    r"|(API|ACCESS|SECRET|PRIVATE|AUTH|ACCOUNT|LICENSE|SIGNING|ENCRYPTION) ?(KEY|TOKEN)S?\b"
    r"|\b(HF|HUB|GH|GITHUB|GITLAB|NGC|WANDB|APP|SSH|MASTER|SESSION) ?(KEY|TOKEN)\b"
    r"|\b(DB|PG|SSH|USER|ADMIN|ROOT|PROXY) ?(PASS|PWD|PW)\b"
    r"|\b(PAT|JWT|CREDS|BEARER|AUTHORIZATION|WEBHOOK)\b| PWD?\b"
)
# These have other meanings too, especially for language models.
_AMBIGUOUS_WORD = r"TOKEN\b|\b(KEY|PASS|AUTH|COOKIE)\b"
# The name says something about a secret, such as where it is kept.
_HARMLESS_ENDING = (
    r"\b(PATH|FILE|FILENAME|DIR|HOME|SOCK|NAME|TYPE|MODE|METHOD|FORMAT|POLICY|PROVIDER|HELPER"
    r"|LEN|LENGTH|SIZE|COUNT|LIMIT|BUDGET|DIM|TIMEOUT|TTL|ENABLED|DISPATCHER|COLUMN|FIELD)$"
)
# The token is a piece of text, the key is a column, or the pass is one through a model.
_HARMLESS_WORD = (
    r"\b(MAX|MIN|NUM|PER|DISABLE|ENABLE)\b"
    r"|\b(BOS|EOS|EOD|PAD|UNK|SEP|CLS|MASK|START|STOP|END|FIRST|LAST|NEXT|SPECIAL) TOKEN\b"
    r"|\b(SORT|CACHE|TEXT|INPUT|OUTPUT|LABEL|PROMPT|ANSWER|JSON|PARTITION) KEY\b|\bKEY VALUE\b"
    r"|\b(FORWARD|BACKWARD|SINGLE|TWO|MULTI) PASS\b"
)
# A switch, or a tokenizer's special token.
_HARMLESS_VALUE = r"(?i)0|1|true|false|yes|no|on|off|none|null|<\S+>"

# Each secret name has one of these in it.
_KEYWORDS = "token|key|secret|pass|pw|auth|cred|pat|jwt|bearer|webhook|cookie"
_ASSIGNED_NAME = (
    r"(?<![\w-])(?P<dashes>--?)?(?P<name>[A-Za-z_][\w-]*)"
    r"(?P<sign>=| = |[\"']?: +|[\"']:|:(?![:/])|(?(dashes) (?!-)|(?!)))"
)
_ASSIGNED_VALUE = r"""(?:\$?'[^'\n]*'|"(?:\\.|[^"\\\n])*")+|(?:(?![;&][\w-]+=)[^\s,"'])+"""


def is_secret(name: str, listed: Collection[str] = ()) -> bool:
    """Whether a name is among those `listed`, in any case, or has a word such as TOKEN in it."""
    return _is_listed(name, listed) or _has_secret_word(name) or _has_ambiguous_word(name)


def is_secret_label(name: str, listed: Collection[str] = ()) -> bool:
    """Like `is_secret`, for a name in a log or a document, where `key` or `token` is common."""
    is_header = name.lower().startswith("x-") or name.endswith("-Key")
    if name.isupper() or is_header or _words(name).endswith(" TOKEN"):
        return is_secret(name, listed)
    return name in listed or _has_secret_word(name)


def masked_value(
    name: str, value: Any, listed: Collection[str] = (), known: Collection[str] = ()
) -> Any:
    """The value of a variable or a parameter, with whatever is secret in it hidden.

    `known` are the secrets of other variables, which this one may repeat.
    """
    if _is_wholly_secret(name, value, listed):
        return MASK
    if isinstance(value, list):
        return [masked_value(name, item, listed, known) for item in value]
    if isinstance(value, str):
        return hidden(value, [*_spans_in_value(name, value, listed), *value_spans(value, known)])
    return value


def holds_secret(
    name: str, value: Any, listed: Collection[str] = (), known: Collection[str] = ()
) -> bool:
    """Whether a variable or a parameter is secret, or has a secret inside its value."""
    if _is_wholly_secret(name, value, listed):
        return True
    return bool(masked_value(name, value, listed, known) != value)


def masked(
    environment: Mapping[str, Any], listed: Collection[str] = (), known: Collection[str] = ()
) -> dict[str, Any]:
    """A copy of the variables, with whatever is secret in them hidden."""
    return {name: masked_value(name, value, listed, known) for name, value in environment.items()}


def masked_texts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Like `masked`, for what is read from many records. Only text can be a secret in those."""
    return {
        name: _masked_text(name, value) if isinstance(value, str) else value
        for name, value in values.items()
    }


def masked_overrides(params: Mapping[str, Any], overrides: Collection[str]) -> dict[str, Any]:
    """The parameters that a user gave, masked. A workload's own defaults are not secret."""
    return masked_texts({name: params[name] for name in overrides if name in params})


def secret_values(environment: Mapping[str, Any], listed: Collection[str] = ()) -> list[str]:
    """The secrets in these variables that are long enough to look for in text."""
    names = tuple(listed)
    return sorted(
        {part for name, value in environment.items() for part in _parts(name, str(value), names)}
    )


def unmistakable(values: Iterable[str]) -> list[str]:
    """Return the secrets that no setting or name would contain by chance."""
    return sorted(value for value in values if len(value) >= 10 and looks_random(value, 6))


def param_variable(name: str) -> str:
    """The variable in which a native job gets the value of a secret parameter."""
    return "LLMB_PARAM_" + re.sub(r"\W", "_", name.upper(), flags=re.ASCII)


def scrubbed(text: str, values: Iterable[str] = (), listed: Collection[str] = ()) -> str:
    """The text with these values hidden, however they are escaped or quoted.

    Secrets of a known form and assignments to secret names are hidden too, as they may be unknown
    to us.
    """
    return hidden(text, [*text_spans(text, listed), *value_spans(text, values)])


def text_spans(text: str, listed: Collection[str] = ()) -> Iterator[Span]:
    """Return the spans of secrets in a known format, and of values assigned to secret names."""
    yield from form_spans(text)
    # Few lines of a log have a keyword, and finding them is much faster than reading every line.
    keywords = re.compile("|".join([_KEYWORDS, *(re.escape(name.lower()) for name in listed)]))
    lower = text.encode("ascii", "replace").decode().lower()  # its offsets are the same
    end = 0
    while found := keywords.search(lower, end):
        start = text.rfind("\n", 0, found.start()) + 1
        end = text.find("\n", found.end()) + 1 or len(text)
        for first, last in _assigned_secrets(text[start:end], listed):
            yield start + first, start + last


def value_spans(text: str, values: Iterable[str]) -> Iterator[Span]:
    """Return the spans of these values, however it is escaped or quoted."""
    for value in values:
        # No spelling changes a letter or a digit, so most text needs no pattern.
        if max(re.split(r"[^A-Za-z0-9]", value), key=len) in text:
            yield from (found.span() for found in _spellings(value).finditer(text))


@lru_cache(maxsize=4096)
def _parts(name: str, value: str, listed: tuple[str, ...]) -> frozenset[str]:
    """A variable's secrets, and the pieces of them that a program may print on their own."""
    inner = [value[start:end] for start, end in _spans_in_value(name, value, listed)]
    whole = [value.strip()] if _is_wholly_secret(name, value, listed) else []
    # A name such as SSL_KEY often says where the secret is kept. Another path may hang.
    if whole and value.startswith("/") and os.path.exists(value):  # noqa: PTH110
        whole = []
    parts = {*whole, *inner, *map(unquote, inner)}
    for secret in inner or whole:
        pieces = re.split(r"[\s,;:\"']+", secret)
        if inner:
            pieces += [piece for piece in re.split("[/=;]", secret) if looks_random(piece, 12)]
        parts.update(piece for piece in pieces if looks_random(piece))
    return frozenset(part for part in parts if len(part.strip("*")) >= _MIN_SECRET)


def _is_listed(name: str, listed: Collection[str]) -> bool:
    # An outside recipe gets its parameters as variables in capitals.
    return any(name.upper() == other.upper() for other in listed)


@lru_cache(maxsize=4096)
def _masked_text(name: str, value: str) -> str:
    return str(masked_value(name, value))


@lru_cache(maxsize=4096)
def _words(name: str) -> str:
    return " ".join(re.findall(_WORD, name)).upper()


@lru_cache(maxsize=4096)
def _has_secret_word(name: str) -> bool:
    words = _words(name)
    return bool(re.search(_SECRET_WORD, words)) and not re.search(_HARMLESS_ENDING, words)


@lru_cache(maxsize=4096)
def _has_ambiguous_word(name: str) -> bool:
    words = _words(name)
    if not re.search(_AMBIGUOUS_WORD, words):
        return False
    return not (re.search(_HARMLESS_ENDING, words) or re.search(_HARMLESS_WORD, words))


def _is_wholly_secret(name: str, value: Any, listed: Collection[str]) -> bool:
    if _is_listed(name, listed):
        return True
    if not is_secret(name):
        return False
    text = str(value)
    if re.fullmatch(_HARMLESS_VALUE, text):
        return False
    if _has_secret_word(name) or not re.fullmatch(r"-?\d{1,9}(\.\d+)?(e-?\d+)?", text):
        return True
    # No list has every number such as TOKEN_WINDOW or image_token. MY_TOKEN is still a secret.
    return name.isupper() and re.search(f"({_AMBIGUOUS_WORD})$", _words(name)) is not None


def _spans_in_value(name: str, value: str, listed: Collection[str]) -> Iterator[Span]:
    yield from text_spans(value, listed)
    yield from address_spans(_words(name), value)


def _assigned_secrets(text: str, listed: Collection[str]) -> Iterator[Span]:
    """Find assignments to secret names, as in `HF_TOKEN=abc` or `"password": "a"`."""
    end = 0
    for assignment in re.finditer(_ASSIGNED_NAME, text):
        if assignment.start() < end:
            continue  # it is part of the last secret
        name = assignment["name"]
        is_token = name.lower() == "token"
        if not (is_token or is_secret_label(name, listed)):
            continue
        # Its start is enough to judge it by, and a line may have thousands of assignments.
        pattern = re.compile(_ASSIGNED_VALUE)
        head = text[assignment.end() : assignment.end() + 64].lstrip("$'\"")
        word = pattern.match(head)
        if _may_be_prose(assignment) and not (word and looks_random(word[0])):
            continue
        value = pattern.match(text, assignment.end())
        if value and _is_wholly_secret(name, value[0].strip("'\""), listed):
            start, end = value.span()
            if value[0].startswith(("'", '"')) and value[0][0] == value[0][-1]:
                yield start + 1, end - 1
            else:
                yield start, end


def _may_be_prose(assignment: re.Match[str]) -> bool:
    """Whether a log may have these words with no secret, as in `password: wrong` or `PASS=8`."""
    name, sign = assignment["name"], assignment["sign"]
    if assignment["dashes"]:
        return False
    if sign in (":", " = ") or name.upper() in ("PASS", "KEY") or name in ("token", "Token"):
        return True
    return sign.startswith(":") and name.isalpha() and not name.isupper()


@lru_cache(maxsize=1024)
def _spellings(value: str) -> re.Pattern[str]:
    """Matches the value as it is, and as JSON, YAML, Python, a shell or a URL would write it."""
    pattern = "".join(map(_character_spellings, value))
    if is_ordinary(value):
        # Not inside a longer word or number.
        pattern = rf"(?<![^\W_])(?<!\d\.){pattern}(?![^\W_]|\.\d)"
    return re.compile(pattern)


def _character_spellings(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    utf8 = character.encode(errors="surrogateescape")
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,2}}x{byte:02x}" for byte in utf8),
        "".join(rf"\\{{1,2}}u{unit}" for unit in utf16),
        rf"\\x{code:02x}|\\U{code:08x}",
    ]
    special = {"'": "'\"'\"'|'\\\\''|''", " ": r"\+", "\n": r"\r\n|\\+n", "\t": r"\\+t"}
    if character in special:
        escapes.append(special[character])
    return rf"(?:(?i:{'|'.join(dict.fromkeys(escapes))})|\\{{0,3}}{re.escape(character)})"
