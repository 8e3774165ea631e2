"""Secrets with a known format: in URLs, headers and command lines, and well-known tokens.

The patterns are compiled when first used, and each is tried only on text that has its keyword.
"""

import base64
import re
from collections.abc import Iterable, Iterator

MASK = "***"

Span = tuple[int, int]

# People leave `@` and `/` unquoted in a password. But `host:443/` is a port, and `@sha256:` is an
# image's digest.
_USER_AND_PASSWORD = (
    r"(?P<user>[^\s/:,\"\[]{0,256}):(?!\d+[/,;\"'])"
    r"(?P<password>(?:(?!://)[^\s@]){0,2048}(?:@[^\s/@,\"]{0,256}(?=@)){0,8})@(?!sha256:)"
)
# A long user name with no password is a token.
_URL_TOKEN = r"https?://([\w.~%+=-]{12,})(?::|:x-oauth-basic)?@(?![^\s/@,]*@)"
_URL_QUERY = r"(?i)[?&](?:token|key|auth|sig|[\w-]*signature|[\w-]+[_-]token)=([^\s&\"'#]+)"
_URL_PATH = r"([\w.~%@:+=/-]+)"
# Whoever knows the path of such a URL can post to it.
_WEBHOOK = (
    r"(?i)https?://(?:(?:[\w.-]{0,80}[.-])?(?:(?:web)?hooks?|hc-ping)\.[\w.:-]{1,80}"
    r"(?:/services|/workflows|/triggers)?/"
    r"|[\w.:-]{1,160}(?:/[\w.-]{1,40}){0,5}?/(?:(?:incoming)?(?:web)?hooks?|services(?=/T\w+/B))/"
    rf"|events\.[\w.]{{1,80}}/integration/){_URL_PATH}"
)
# These also match shorter strings than real tokens, so a match must look random too.
_TOKEN_PREFIXES = (
    *("hf_", "api_org_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "npm_", "gsk_", "dckr_pat_"),
    *("sk_live_", "sk_test_", "rk_live_", "dop_v1_"),
)
_PREFIXES_OF_TOKENS_WITH_DASHES = (
    *("github_pat_", "glpat-", "glrt-", "gldt-", "glptt-", "glcbt-", "glsa_", "nvapi-", "sk-"),
    *("xoxb-", "xoxp-", "xoxa-", "xoxr-", "xoxs-", "xapp-", "wandb_v1_", "pypi-AgE", "AIza"),
    *("ya29.", "hvs.", "GOCSPX-", "tskey-"),
)
TOKEN_PREFIXES = (*_TOKEN_PREFIXES, *_PREFIXES_OF_TOKENS_WITH_DASHES, "AKIA", "ASIA", "eyJ")
# A token may also follow a colour's code, or a character that is escaped.
_TOKEN_START = r"(?:(?<![A-Za-z0-9])|(?<=[\d\[]m)|(?<=\\[nt])|(?<=%[0-9A-F]{2}))"
_BASE64_BREAK = r"(?:\s|\\{1,2}[nr]){1,80}"
_PRIVATE_KEY = (
    rf"-----BEGIN [A-Z ]{{0,20}}PRIVATE KEY-----{_BASE64_BREAK}"
    rf"((?:[\w+/=]{{16,}}{_BASE64_BREAK})*(?:[\w+/=]{{16,}}|[\w+/=]+(?={_BASE64_BREAK}-----END)))"
)

# MASK counts as a scheme, so that the token of a partly masked header is still found.
_SCHEME = r"(?:bearer|basic|token|apikey|api-key|key|bot|oauth|negotiate|ntlm|splunk|ssws|\*{3})"
_CREDENTIAL = r"[\w.~+/%:|-][\w.~+/%:|=-]*"
_AUTHORIZATION = (
    r"(?i)authorization(?:\\?[\"'])?(?:[ \t]?[:=]|%3D|%3A|(?<=[\"']),)[ \t]*(?:b?\\?[\"'])?"
    rf"((?:({_SCHEME}|[a-z]{{2,12}}(?= \S*\d))(?:\\? +|%20|\+))?({_CREDENTIAL}))"
)
_BEARER = rf"(?i)(?<![a-z])bearer(?:\\? +|%20)({_CREDENTIAL})"
_BASIC = r"(?i)(?<![a-z])basic(?:\\? +|%20)([A-Za-z0-9+/]{8,})=*"
_COOKIE = r"(?i)(?<![a-z])cookie[\"']?: *[\"']?([\w.-]+=[^\s\"';]+(?:; ?[\w.-]+=[^\s\"';]+)*)"
_ARGUMENT = r"[\"']?([^\s\"'$<-][^\s\"']*)"
_LOGIN_COMMAND = (
    r"\b(?:(?:docker|podman|oras|registry|az) login|sshpass|mysql)\b"
    rf"[^\n|;&]{{0,200}}? -p ?{_ARGUMENT}"
    rf"|\bwandb login (?:--[\w-]+ )*{_ARGUMENT}|\blogin \S{{1,100}} password {_ARGUMENT}"
)
_USER_OPTION = (
    r"(?<![^\s\"'=])(?:-[a-zA-Z]{0,5}[uU]|--(?:proxy-)?user)(?:[\"'], |[ =]+)?(?P<quote>[\"'])?"
    r"(?P<user>[\w$][\w.@+$\\-]{0,100}):(?P<password>(?(quote)[^\"'\n]+|[^\s\"']+))"
)
# For these programs, `-u a:b` is a user and a group, or an option and an argument.
_OTHER_PROGRAMS = r"\b(docker|podman|nerdctl|chroot|sudo|rsync|python[\d.]*|date|git|sort)\b"
_NAMES_A_THING = "IMAGE|MODEL|MODULE|CLASS|TAG|TOKENIZER|DATASET|BACKEND"
_GROUP = r"\d{1,5}|root|users|staff|wheel|nobody|nogroup|docker|video|render"
_LOGIN_AT_HOST = r"(?<![^\s\"'=,])(?!mailto:)[\w.-]{1,100}:([^\s:/@]{4,200})@[\w-]+(?:\.\w|:\d)"


def is_ordinary(value: str) -> bool:
    """Whether a secret is just a number or a word, which other data may match by chance."""
    return re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?|[A-Z]?[a-z]{1,15}|[A-Z]{1,15}", value) is not None


def looks_random(text: str, length: int = 8) -> bool:
    """Whether it has a run of this many letters and digits that is not a word or a number."""
    runs = re.findall(rf"[A-Za-z0-9]{{{length},}}", text)
    return any(not is_ordinary(run) for run in runs)


def without_secret_forms(text: str) -> str:
    """Mask these secrets in the text. It ignores variable names, so it is safe for prose."""
    return hidden(text, form_spans(text))


def form_spans(text: str) -> Iterator[Span]:
    """Return the spans of these secrets in the text. The spans may overlap."""
    lower = text.lower()
    if "://" in text:
        yield from _url_spans(text, lower)
    if "authorization" in lower:
        for found in re.finditer(_AUTHORIZATION, text):
            if found[2] == MASK and (is_ordinary(found[3]) or re.search(r"^-|://|=[^=]", found[3])):
                continue  # it is masked already, and this is the next argument
            has_scheme = found[2] and re.fullmatch(_SCHEME, found[2].lower())
            if (has_scheme and not _is_prose(found[3])) or looks_random(found[3]):
                yield from (found.span(1), found.span(3))
        signatures = re.finditer(r"Signature=(\w{12,})", text)
        yield from (found.span(1) for found in signatures)
    if "bearer" in lower:
        for found in re.finditer(_BEARER, text):
            if len(found[1]) >= 8 and not re.fullmatch(r"[A-Za-z][a-z]{0,15}[.:]?", found[1]):
                yield found.span(1)
    if "basic" in lower:
        for found in re.finditer(_BASIC, text):
            if _is_encoded_login(found[1]):
                yield found.start(1), found.end()
    if "cookie" in lower:
        yield from (found.span(1) for found in re.finditer(_COOKIE, text))
    if "PRIVATE KEY-----" in text:
        yield from (found.span(1) for found in re.finditer(_PRIVATE_KEY, text))
    if "login " in text or "sshpass" in text or "mysql " in text:
        for found in re.finditer(_LOGIN_COMMAND, text):
            if not is_ordinary(found[found.lastindex or 0].strip(".,`")) or " -p" in found[0]:
                yield found.span(found.lastindex or 0)
    yield from _token_spans(text)
    if ":" in text:
        yield from _login_spans(text)


def address_spans(name_words: str, value: str) -> Iterator[Span]:
    """Return the secrets in a variable's value that can only be recognised by its name."""
    # The addresses of proxies and images need no scheme.
    is_address = name_words.endswith(("PROXY", "IMAGE", "IMAGES", "URL"))
    if is_address and "://" not in value and (found := re.match(_USER_AND_PASSWORD, value)):
        yield found.span("password")
    if found := re.fullmatch(r"([\w.@+-]+):(\S+)", value):
        user, password = found.groups()
        if re.search(r"\b(LOGIN|USER|USERPWD|USERINFO|BASIC)$", name_words):
            if _is_password(user, password):
                yield found.span(2)
        elif _is_strong(password) and not re.search(_NAMES_A_THING, f"{name_words} {user.upper()}"):
            yield found.span(2)
    if re.search(r"SLACK|DISCORD|TEAMS|MATTERMOST|HOOK|NOTIFY|ALERT", name_words):
        found = re.match(rf"https?://[^/\s]+/{_URL_PATH}", value)
        if found and looks_random(found[1], 12) and not re.match(_WEBHOOK, value):
            yield found.span(1)
    if re.search(r"\bHEADERS?\b", name_words):
        for found in re.finditer(r"[\w-]+(?:=|: ?)([\w+=-]{12,})(?![^\s,;\"'])", value):
            if looks_random(found[1], 12):
                yield found.span(1)


def hidden(text: str, spans: Iterable[Span]) -> str:
    """Replace each span, or each group of overlapping spans, with one MASK."""
    pieces = []
    position = 0
    for start, end in merged(spans):
        pieces += [text[position:start], MASK]
        position = end
    return "".join([*pieces, text[position:]])


def merged(spans: Iterable[Span]) -> list[Span]:
    """Return the non-empty spans in order, with overlapping ones merged."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif start < end:
            joined.append((start, end))
    return joined


def _url_spans(text: str, lower: str) -> Iterator[Span]:
    for found in re.finditer(f"://{_USER_AND_PASSWORD}", text):
        if found["password"] not in ("", "x-oauth-basic"):
            yield found.span("password")
    for pattern in (_URL_TOKEN, _URL_QUERY):
        yield from (found.span(1) for found in re.finditer(pattern, text))
    if any(word in lower for word in ("hook", "hc-ping", "/services/t", "/integration/")):
        for found in re.finditer(_WEBHOOK, text):
            if looks_random(found[1]) or re.search(r"[\w-]{20}(?![\w.-])", found[1]):
                yield found.span(1)
    yield from (found.span(1) for found in re.finditer(r"/bot(\d{5,}:[\w-]{12,})", text))


def _token_spans(text: str) -> Iterator[Span]:
    for prefix in TOKEN_PREFIXES:
        if prefix not in text:
            continue
        token = re.compile(_TOKEN_START + re.escape(prefix) + f"({_token_body(prefix)})")
        start = text.find(prefix)
        while start >= 0:
            found = token.match(text, start)
            start = text.find(prefix, found.end() if found else start + 1)
            if found and (len(found[1]) >= 30 or _stands_alone(text, *found.span())):
                has_full_length = re.search(r"[A-Za-z0-9]{30}", found[1])
                if has_full_length or prefix.isupper() or _has_token_letters(found[1]):
                    yield found.span()


def _token_body(prefix: str) -> str:
    if prefix == "eyJ":  # a JSON web token
        return r"[\w-]{8,4096}\.[\w-]{8,}\.[\w-]{4,}"
    if prefix.isupper():  # the id of an AWS key
        return r"[A-Z0-9]{16}\b"
    return r"[A-Za-z0-9]{12,}" if prefix in _TOKEN_PREFIXES else r"[\w-]{12,}(?:\.[\w-]{8,})*"


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether the match is not part of a path or of a longer name."""
    is_continued = re.match(r"[/_(-]|\.\w", text[end : end + 2])
    return not is_continued and text[start - 1 : start] not in ("/", "_", "-", ".")


def _has_token_letters(body: str) -> bool:
    """Names such as `hf_tokenizer_config` and `sk-learn-1-4-cpu` lack them."""
    return bool(re.search(r"[A-Z]|\d\w*\d\w*\d", body)) and looks_random(body, 6)


def _login_spans(text: str) -> Iterator[Span]:
    if re.search(r"-[a-zA-Z]{0,5}[uU]|-user", text):
        for found in re.finditer(_USER_OPTION, text):
            before = text[max(found.start() - 500, 0) : found.start()].rpartition("\n")[2]
            if re.search(r"\bcurl\b", before):
                is_secret = not found["password"].startswith(("$", "/"))
            else:
                is_other = re.search(_OTHER_PROGRAMS, before) and not _is_strong(found["password"])
                is_secret = not is_other and _is_password(found["user"], found["password"])
            if is_secret:
                yield found.span("password")
    if "@" in text:
        for found in re.finditer(_LOGIN_AT_HOST, text):
            if looks_random(found[1], 6):
                yield found.span(1)


def _is_password(user: str, text: str) -> bool:
    """Whether `user:text` is a login. It may also be an owner, a host and its port, or a path."""
    is_group = text == user or re.fullmatch(_GROUP, text) or (user + text).isdecimal()
    return not is_group and not text.startswith(("$", "/", "~", "%"))


def _is_encoded_login(text: str) -> bool:
    """Whether it is `user:password` in base64, as HTTP's Basic scheme has it."""
    whole_bytes = text[:-1] if len(text) % 4 == 1 else text
    return re.fullmatch(rb"[!-9;-~]+:[ -~]+", base64.b64decode(f"{whole_bytes}==")) is not None


def _is_strong(password: str) -> bool:
    """Whether the text does not look like an image tag, a port or an option's value."""
    kinds = ("[a-z]", "[A-Z]", r"\d", r"^[^\s/:,.@-]{10,}$")
    return all(re.search(kind, password) for kind in kinds)


def _is_prose(word: str) -> bool:
    return word.lower().rstrip(".:") in ("token", "is", "not", "missing", "required", "expired")
