"""Tests each node by itself, for `llmb-run accept`."""

from llmb_run.checks import Check, main


class Node(Check):
    """Inventory, health, devices and storage."""

    def run(self) -> None:
        # Import late, so that a node that hangs while loading torch is recorded as started.
        from llmb_run.checks.node.check import NodeCheck

        NodeCheck(self.session).run()


if __name__ == "__main__":
    main(Node)
