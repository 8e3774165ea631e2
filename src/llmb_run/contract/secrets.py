"""Telling which variables and parameters hold a secret, and hiding it.

A value is secret as a whole, by its name, or has a secret inside it, as a URL may have a password.
Whatever is masked contains MASK, by which a reader knows to get the value afresh.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

MASK = "***"

# A shorter value, such as `1`, would match all over a log.
_SHORTEST_SECRET = 6
# A URL's user name that is this long and has no password is taken for a token.
_SHORTEST_TOKEN = 12

# The patterns are compiled when first used, as most commands need few of them.
# Those for names are searched in the name's words, in capitals and joined by spaces.
_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_SECRET_WORD = (
    r"(SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|PASSCODE|CREDENTIALS?)\b"
    r"|(API|ACCESS|SECRET|PRIVATE|AUTH|ACCOUNT|LICENSE|SIGNING|ENCRYPTION) ?(KEY|TOKEN)S?\b"
    r"|\b(HF|HUB|GH|GITHUB|GITLAB|NGC|WANDB|APP|SSH|MASTER|SESSION) ?(KEY|TOKEN)\b"
    r"|\b(DB|PG|SSH|USER|ADMIN|ROOT|PROXY) ?(PASS|PWD|PW)\b"
    r"|\b(PAT|JWT|CREDS|BEARER|AUTHORIZATION|WEBHOOK)\b| PWD?\b"
)
# These have other meanings too, above all around language models.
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

# People leave `@` and `/` unquoted in a password. But `host:443/` is a port, and `@sha256:` is an
# image's digest.
_USER_AND_PASSWORD = (
    r"(?P<user>[^\s/:,\"\[]{0,256}):(?!\d+[/,;\"'])"
    r"(?P<password>(?:(?!://)[^\s@]){0,2048}(?:@[^\s/@,\"]{0,256}(?=@)){0,8})@(?!sha256:)"
)
_URL_PASSWORD = rf"://{_USER_AND_PASSWORD}"
_URL_TOKEN = rf"https?://([\w.~%+=-]{{{_SHORTEST_TOKEN},}})(?::|:x-oauth-basic)?@(?![^\s/@,]*@)"
_URL_QUERY = r"(?i)[?&](?:token|key|auth|sig|[\w-]*signature|[\w-]+[_-]token)=([^\s&\"'#]+)"
_ASSIGNED_NAME = (
    r"(?<![\w-])(?P<dashes>--?)?(?P<name>[A-Za-z_][\w-]*)"
    r"(?P<sign>=|[\"']?: +|(?(dashes) (?!-)|(?!)))"
)
_ASSIGNED_VALUE = r"""(?:\$?'[^'\n]*'|"(?:\\.|[^"\\\n])*")+|(?:(?![;&][\w-]+=)[^\s,"'])+"""

_Span = tuple[int, int]


def is_secret(name: str, listed: Collection[str] = ()) -> bool:
    """Whether a name is among those `listed`, in any case, or has a word such as TOKEN in it."""
    return _is_listed(name, listed) or _has_secret_word(name) or _has_ambiguous_word(name)


def is_secret_label(name: str, listed: Collection[str] = ()) -> bool:
    """Like `is_secret`, for a name in a log or a document, where `key` or `token` is anything."""
    if name.isupper() or _words(name).endswith(" TOKEN"):
        return is_secret(name, listed)
    return name in listed or _has_secret_word(name)


def masked_value(name: str, value: Any, listed: Collection[str] = ()) -> Any:
    """The value of a variable or a parameter, with whatever is secret in it hidden."""
    if _is_wholly_secret(name, value, listed):
        return MASK
    if isinstance(value, list):
        return [masked_value(name, item, listed) for item in value]
    if isinstance(value, str):
        return _hidden(value, _spans_in_value(name, value, listed))
    return value


def holds_secret(name: str, value: Any, listed: Collection[str] = ()) -> bool:
    """Whether a variable or a parameter is secret, or has a secret inside its value."""
    return _is_wholly_secret(name, value, listed) or masked_value(name, value, listed) != value


def masked(environment: Mapping[str, Any], listed: Collection[str] = ()) -> dict[str, Any]:
    """A copy of the variables, with whatever is secret in them hidden."""
    return {name: masked_value(name, value, listed) for name, value in environment.items()}


def masked_texts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Like `masked`, for what is read from many records. Only text can be a secret in those."""
    return {
        name: _masked_text(name, value) if isinstance(value, str) else value
        for name, value in values.items()
    }


def masked_overrides(params: Mapping[str, Any], overrides: Collection[str]) -> dict[str, Any]:
    """The parameters that a user gave, masked. A workload's own defaults are nobody's secret."""
    return masked_texts({name: params[name] for name in overrides if name in params})


def secret_values(environment: Mapping[str, Any], listed: Collection[str] = ()) -> list[str]:
    """The secrets in these variables that are long enough to look for in text."""
    values = set()
    for name, value in environment.items():
        text = str(value)
        if _is_wholly_secret(name, value, listed):
            values.add(text.strip())
        for start, end in _spans_in_value(name, text, listed):
            values.add(unquote(text[start:end]))
    return sorted(value for value in values if len(value) >= _SHORTEST_SECRET)


def param_variable(name: str) -> str:
    """The variable in which a native job gets the value of a secret parameter."""
    return "LLMB_PARAM_" + re.sub(r"\W", "_", name.upper(), flags=re.ASCII)


def is_ordinary(value: str) -> bool:
    """Whether a secret is a mere number or word, which other data may equal by chance."""
    return re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|[A-Z]?[a-z]{1,15}|[A-Z]{1,15}", value) is not None


def scrubbed(text: str, values: Iterable[str] = (), listed: Collection[str] = ()) -> str:
    """The text with these values hidden, however they are escaped or quoted.

    Passwords in URLs and assignments to secret names are hidden too, as they may be unknown to us.
    """
    spans = list(_spans_in_text(text, listed))
    for value in values:
        spans += [found.span() for found in _spellings(value).finditer(text)]
    return _hidden(text, spans)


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


def _spans_in_value(name: str, value: str, listed: Collection[str]) -> Iterator[_Span]:
    yield from _spans_in_text(value, listed)
    # The addresses of proxies and images need no scheme.
    needs_no_scheme = name.lower().endswith(("proxy", "image", "images", "url"))
    if needs_no_scheme and "://" not in value and (found := re.match(_USER_AND_PASSWORD, value)):
        yield found.span("password")


def _spans_in_text(text: str, listed: Collection[str]) -> Iterator[_Span]:
    if "://" in text:
        for found in re.finditer(_URL_PASSWORD, text):
            if found["password"] not in ("", "x-oauth-basic"):
                yield found.span("password")
        for pattern in (_URL_TOKEN, _URL_QUERY):
            yield from (found.span(1) for found in re.finditer(pattern, text))
    if "=" in text or ": " in text or "--" in text:
        yield from _assigned_secrets(text, listed)


def _assigned_secrets(text: str, listed: Collection[str]) -> Iterator[_Span]:
    """Where the text gives a value to a secret name, as in `HF_TOKEN=abc` or `"password": "a"`."""
    end = 0
    for assignment in re.finditer(_ASSIGNED_NAME, text):
        if assignment.start() < end:
            continue  # it is part of the last secret
        name = assignment["name"]
        is_prose = assignment["sign"].startswith(":") and name.isalpha() and not name.isupper()
        is_token_flag = assignment["dashes"] and name == "token"
        if is_prose or not (is_token_flag or is_secret_label(name, listed)):
            continue
        value = re.compile(_ASSIGNED_VALUE).match(text, assignment.end())
        if value and _is_wholly_secret(name, value[0].strip("'\""), listed):
            start, end = value.span()
            if value[0].startswith(("'", '"')) and value[0][0] == value[0][-1]:
                yield start + 1, end - 1
            else:
                yield start, end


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


def _hidden(text: str, spans: Iterable[_Span]) -> str:
    """The text with one MASK in place of each span, or of each run of spans that overlap."""
    pieces = []
    position = 0
    for start, end in sorted(spans):
        if start == end:
            continue
        if start >= position:
            pieces += [text[position:start], MASK]
        position = max(position, end)
    return "".join([*pieces, text[position:]])
