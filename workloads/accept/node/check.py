"""Tests each node by itself, for `llmb-run accept`."""

from llmb_run.checks import Check, main


class Node(Check):
    """Inventory, health, devices and storage."""

    def run(self) -> None:
        # Only now, so that a node that hangs while it loads torch is on record as having begun.
        from llmb_run.checks.node.check import NodeCheck

        NodeCheck(self.session).run()


if __name__ == "__main__":
    main(Node)
