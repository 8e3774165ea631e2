"""A session that keeps what is reported to it."""

from llmb_run.contract.records.measurement import Finding, Measurement, Note, Reporter


class Kept(Reporter):
    def __init__(self, node="n1"):
        super().__init__(node, [])
        self.findings, self.measurements, self.notes = [], [], []

    def _keep(self, item):
        lists = {Finding: self.findings, Measurement: self.measurements, Note: self.notes}
        lists[type(item)].append(item)

    @property
    def flagged(self):
        return [(finding.severity, finding.check) for finding in self.findings]

    @property
    def unread(self):
        return {
            k: v for note in self.notes if note.topic == "unread" for k, v in note.facts.items()
        }
