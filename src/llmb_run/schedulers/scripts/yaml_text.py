"""Writing readable YAML that Go programs parse the same way as PyYAML does."""

import re

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if text.count("\n") > 3:
            style = "|"
        elif re.fullmatch(r"[A-Za-z/][\w./:-]+", text):
            style = None
        else:
            # Go's YAML parser reads more words as numbers and booleans than PyYAML does.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def yaml_text(*documents: object) -> str:
    """Return the documents as YAML that Kubernetes reads as PyYAML does."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)
