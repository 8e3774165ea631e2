"""Reading a file for Prometheus, and a real Prometheus that scrapes one through node-exporter."""

import contextlib
import json
import socket
import subprocess
import urllib.parse
import urllib.request

import yaml
from prometheus_client.parser import text_string_to_metric_families

from support import ROOT, eventually

EXAMPLES = ROOT / "examples/monitoring"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Metrics:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]
        self.series = {(item.name, frozenset(item.labels.items())) for item in self.samples}
        assert len(self.series) == len(self.samples), "two series have the same labels"

    def named(self, name, /, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == f"llmb_{name}" and labels.items() <= sample.labels.items()
        ]

    def value(self, name, /, **labels):
        """That of the one such series, or None if there is none."""
        found = self.named(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name, /, **labels):
        """The values other than 0, by one label."""
        found = self.named(name, **labels)
        return {sample.labels.get(label, ""): sample.value for sample in found if sample.value}


class Prometheus:
    def __init__(self, address):
        self._address = address

    def query(self, expression):
        return self._get("query", query=expression)["result"]

    def firing(self):
        """The summaries of the firing alerts, by rule. A rule fires once for each series."""
        summaries = {}
        for alert in self._get("alerts")["alerts"]:
            if alert["state"] == "firing":
                of_rule = summaries.setdefault(alert["labels"]["alertname"], set())
                of_rule.add(alert["annotations"]["summary"])
        return summaries

    def await_file(self, path):
        """Wait until the rules have been evaluated on this very file."""
        written = Metrics(path.read_text()).value("export_timestamp_seconds")

        def is_scraped():
            with contextlib.suppress(OSError):  # it is still starting
                return self.query(f"llmb_export_timestamp_seconds == {written!r}")

        eventually(is_scraped, 60)
        for _ in range(2):  # one evaluation may have begun before the scrape
            before = self._evaluated_at()
            eventually(lambda before=before: self._evaluated_at() != before, 60)

    def _evaluated_at(self):
        return self._get("rules")["groups"][0]["lastEvaluation"]

    def _get(self, path, **query):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with _DIRECT.open(url, timeout=30) as answer:
            return json.load(answer)["data"]


@contextlib.contextmanager
def scraping(textfiles, scratch, exporter_user=None):
    """Both programs on loopback, with the example's rules."""
    exporter_address, address = _free_addresses(2)
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(EXAMPLES / "alerts.yml")],
        "scrape_configs": [
            {"job_name": "node", "static_configs": [{"targets": [exporter_address]}]}
        ],
    }
    (scratch / "prometheus.yml").write_text(yaml.safe_dump(config))
    exporter = [
        "prometheus-node-exporter",
        f"--web.listen-address={exporter_address}",
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={textfiles}",
    ]
    server = [
        "prometheus",
        f"--web.listen-address={address}",
        f"--config.file={scratch / 'prometheus.yml'}",
        f"--storage.tsdb.path={scratch / 'tsdb'}",
    ]
    with contextlib.ExitStack() as stack:
        for command, user in ((exporter, exporter_user), (server, None)):
            process = stack.enter_context(subprocess.Popen(command, user=user))
            stack.callback(process.kill)
        yield Prometheus(address)


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [f"127.0.0.1:{stack.enter_context(item).getsockname()[1]}" for item in servers]
